"""How Slurm's configuration names NVIDIA GPUs, their device files and their driver."""

import re
from collections.abc import Sequence

from gpurun.errors import DriverError
from gpurun.model.gpu import Gpu, Reading


def gres_type(gpu: Gpu) -> str:
    """The GPU's model or MIG profile as a GRES type, such as `a100-sxm4-80gb` or `1g.10gb`."""
    name = gpu.name.rpartition(" MIG ")[2].lower().removeprefix("nvidia ")
    return re.sub(r"[^a-z0-9.-]+", "_", name).strip("_") or "unknown"


def device_lines(host: str, gpus: Sequence[Gpu]) -> list[str]:
    """The lines of gres.conf for these GPUs."""
    unknown = [gpu.label for gpu in gpus if not gpu.capacity or (gpu.minor is None and gpu.instance is None)]
    if unknown:
        raise DriverError(
            f"the driver does not report the device file of GPU {','.join(unknown)}.\nTo see why: gpuctl doctor"
        )
    if any(gpu.instance is not None for gpu in gpus):
        return [
            "# Only Slurm's own NVML plugin can find the device files of MIG instances.",
            f"NodeName={host} AutoDetect=nvml",
        ]
    return [f"NodeName={host} Name=gpu Type={gres_type(gpu)} File=/dev/nvidia{gpu.minor}" for gpu in gpus]


def version_features(reading: Reading) -> list[str]:
    """Node features by which a job can ask for this version of the driver or of CUDA."""
    return [f"driver_{reading.driver}", f"cuda_{reading.cuda}"]
