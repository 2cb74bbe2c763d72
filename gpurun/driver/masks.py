"""CUDA_VISIBLE_DEVICES, the mask that limits which GPUs a process sees."""

import re
from collections.abc import Sequence

from gpurun.driver.devices import with_instances
from gpurun.model.gpu import Gpu


def entries(mask: str) -> list[str]:
    """The part of a CUDA_VISIBLE_DEVICES that CUDA reads. The first entry decides between indices and UUIDs."""
    by_uuid = mask.startswith(("GPU-", "MIG-"))
    found: list[str] = []
    for entry in mask.split(","):
        # CUDA reads a number as strtoul does, and ignores what follows it.
        match = re.match(r"((?:GPU|MIG)-.*?)\s*$" if by_uuid else r"\s*\+?0*([0-9]{1,9})(?![0-9])", entry)
        if match is None:  # A bad entry ends the list.
            break
        found.append(match[1])
    return found


def masked(mask: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that CUDA shows for this CUDA_VISIBLE_DEVICES, taking indices in nvidia-smi's order."""
    found: list[Gpu] = []
    for entry in entries(mask):
        matches = [gpu for gpu in gpus if gpu.label == entry or (not entry.isdigit() and gpu.uuid.startswith(entry))]
        if len(matches) != 1:
            break
        if matches[0] in found:  # A repeat empties the list.
            return []
        found += matches
    return with_instances(found, gpus)
