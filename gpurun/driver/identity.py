"""Naming a GPU in a way that lasts across reboots."""

from collections.abc import Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu


def require_uuids(gpus: Sequence[Gpu]) -> None:
    """Raise UsageError if the driver does not report the UUID of one of these GPUs."""
    if unidentified := [gpu for gpu in gpus if not gpu.identified]:
        raise UsageError(
            f"GPU {devices.labels(unidentified)} does not tell its UUID, and indices can change at a reboot.\n"
            "Give its full UUID: see gpuctl history --json, or /proc/driver/nvidia/gpus/*/information."
        )
