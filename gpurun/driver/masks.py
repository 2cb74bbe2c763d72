"""CUDA_VISIBLE_DEVICES, the mask that limits which GPUs a process sees."""

import re
from collections.abc import Sequence

from gpurun.driver.devices import with_instances
from gpurun.model.gpu import Gpu

_UUID_ENTRY = r"((?:GPU|MIG)-.*?)\s*$"
_INDEX_ENTRY = r"\s*\+?0*([0-9]{1,9})(?![0-9])"  # CUDA reads a number as strtoul does, and ignores what follows it.


def is_by_uuid(mask: str) -> bool:
    """Whether CUDA reads `mask` as a list of UUIDs rather than of indices. The first entry decides."""
    return mask.startswith(("GPU-", "MIG-"))


def entries(mask: str) -> list[str]:
    """The entries of `mask` that CUDA reads, which are those before the first malformed one."""
    pattern = _UUID_ENTRY if is_by_uuid(mask) else _INDEX_ENTRY
    valid: list[str] = []
    for entry in mask.split(","):
        match = re.match(pattern, entry)
        if match is None:
            break
        valid.append(match[1])
    return valid


def masked(mask: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that CUDA shows under `mask`, taking indices in nvidia-smi's order."""
    visible: list[Gpu] = []
    for entry in entries(mask):
        matches = [gpu for gpu in gpus if gpu.label == entry or (not entry.isdigit() and gpu.uuid.startswith(entry))]
        if len(matches) != 1:  # CUDA stops at an entry that is unknown or ambiguous.
            break
        if matches[0] in visible:  # CUDA shows no GPU at all if one is named twice.
            return []
        visible.append(matches[0])
    return with_instances(visible, gpus)
