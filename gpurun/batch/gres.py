"""The lines of gres.conf and slurm.conf that describe this machine, for adding it to a Slurm cluster."""

import os
from collections import Counter

from gpurun.driver import gres_names
from gpurun.host import system
from gpurun.model.gpu import Reading
from gpurun.units import MIB

_MEMORY_PERCENT = 95  # The rest is left to the operating system.


def lines(reading: Reading) -> list[str]:
    """The lines for both files, each part under a comment that names its file."""
    host = os.uname().nodename.partition(".")[0]
    gpus = [gpu for gpu in reading.gpus if not gpu.partitioned]
    devices = gres_names.device_lines(host, gpus)
    counts = Counter(map(gres_names.gres_type, gpus))
    resources = ",".join(f"gpu:{gres_type}:{count}" for gres_type, count in counts.items())
    features = ",".join([*counts, *gres_names.version_features(reading)])
    megabytes = system.memory() * _MEMORY_PERCENT // 100 // MIB
    node = f"NodeName={host} CPUs={os.cpu_count()} RealMemory={megabytes} Gres={resources} Features={features}"
    return ["# gres.conf", *devices, "", "# slurm.conf", "GresTypes=gpu", node]
