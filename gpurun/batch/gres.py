"""This machine in Slurm's words, for the day that it joins a cluster."""

import os
import re
from collections import Counter

from gpurun.errors import DriverError
from gpurun.host import system
from gpurun.model.gpu import Gpu, Reading


def lines(reading: Reading) -> list[str]:
    host = os.uname().nodename.partition(".")[0]
    gpus = [gpu for gpu in reading.gpus if not gpu.partitioned]
    if unknown := [gpu.label for gpu in gpus if not gpu.capacity or (gpu.minor is None and gpu.instance is None)]:
        raise DriverError(f"GPU {','.join(unknown)} does not tell its device file.\nSee gpuctl doctor.")
    if any(gpu.instance is not None for gpu in gpus):
        devices = [
            "# Only Slurm's own NVML plugin can find the device files of MIG instances.",
            f"NodeName={host} AutoDetect=nvml",
        ]
    else:
        devices = [f"NodeName={host} Name=gpu Type={_type(gpu)} File=/dev/nvidia{gpu.minor}" for gpu in gpus]
    counts = Counter(map(_type, gpus))
    features = [*counts, f"driver_{reading.driver}", f"cuda_{reading.cuda}"]
    node = (
        f"NodeName={host} CPUs={os.cpu_count()} RealMemory={system.memory() * 95 // 100 >> 20} "
        f"Gres={','.join(f'gpu:{kind}:{count}' for kind, count in counts.items())} Features={','.join(features)}"
    )
    return ["# gres.conf", *devices, "", "# slurm.conf", "GresTypes=gpu", node]


def _type(gpu: Gpu) -> str:
    name = gpu.name.rpartition(" MIG ")[2].lower().removeprefix("nvidia ")
    return re.sub(r"[^a-z0-9.-]+", "_", name).strip("_") or "unknown"
