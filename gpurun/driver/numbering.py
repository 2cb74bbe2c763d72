"""When CUDA's indices of the GPUs are not the ones that gpurun and nvidia-smi show."""

from collections.abc import Sequence

from gpurun.driver import devices
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu

MPS_SERVER = "nvidia-cuda-mps-server"


def index_risk(gpus: Sequence[Gpu]) -> str | None:
    """Why a mask of indices is unsafe on this machine, or None if it is safe."""
    if any(gpu.partitioned for gpu in gpus):
        return "a GPU is in MIG mode"
    if any(not gpu.capacity for gpu in gpus):
        return "a GPU cannot be read"
    if any(process.name == MPS_SERVER for gpu in gpus for process in gpu.processes):
        return "MPS is running"
    return None


def require_indices(gpus: Sequence[Gpu]) -> None:
    """Raise UsageError if any of these cannot be named by an index in a mask."""
    if instances := [gpu for gpu in gpus if gpu.instance is not None]:
        raise UsageError(f"MIG instances ({devices.labels(instances)}) have no index for CUDA. Leave out --ids index.")


def order_note(mask: str | None, gpus: Sequence[Gpu]) -> str | None:
    """A note for a caller whose own mask may mean other GPUs to CUDA, which by default puts the fastest first."""
    models = {gpu.name for gpu in gpus if gpu.name}
    if mask and mask[0].isdigit() and len(models) > 1:
        return f"your {MASK} is read in nvidia-smi's order, which may not be CUDA's default one."
    return None
