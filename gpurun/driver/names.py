"""Recognizing the names that users and batch systems give to NVIDIA GPUs."""

import re
from collections.abc import Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu

BATCH_NAMING_ADVICE = "The administrator can name them gpu0, gpu1 and so on, in nvidia-smi's order."


def has_uuid_prefix(word: str) -> bool:
    """Whether `word` starts like the UUID of a GPU or a MIG instance, so that it was probably meant as one."""
    return re.fullmatch(r"(GPU|MIG)-\S+", word) is not None


def from_batch_system(word: str) -> str | None:
    """The index or UUID that a batch system means by a name such as `gpu0`, `CUDA1` or `/dev/nvidia2`, or None."""
    if re.fullmatch(r"(GPU|MIG)-[0-9a-fA-F]{4}[0-9a-fA-F-]*", word):  # HTCondor shortens UUIDs.
        return word
    if match := re.fullmatch(r"(?:gpu|cuda|(?:/dev/)?nvidia)?_?([0-9]{1,3})", word, re.IGNORECASE):
        return str(int(match[1]))
    return None


def is_gpu_resource(name: str) -> bool:
    """Whether a batch system's resource of this name, which each site chooses, stands for GPUs."""
    return "gpu" in name.lower() or "cuda" in name.lower()


def require_uuids(gpus: Sequence[Gpu]) -> None:
    """Raise UsageError unless the driver reports each GPU's UUID, which is the only name that lasts across reboots."""
    if unidentified := [gpu for gpu in gpus if not gpu.identified]:
        raise UsageError(
            f"GPU {devices.labels(unidentified)} does not tell its UUID, and indices can change at a reboot.\n"
            "Give its full UUID: see gpuctl history --json, or /proc/driver/nvidia/gpus/*/information."
        )
