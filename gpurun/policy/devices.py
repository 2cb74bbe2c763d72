"""The two languages for naming GPUs: gpurun's lists, and CUDA's mask."""

import math
import re
from collections.abc import Iterable, Sequence

from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Allocation
from gpurun.text import printable
from gpurun.units import GIB

# Cards of these sizes, in GiB, can keep a sixteenth of their memory for ECC, and a little more for the driver.
_SIZES_WITH_INLINE_ECC = (8, 12, 16, 20, 24, 32, 48)
_LEAST_REPORTED = 0.92


def named(words: Iterable[str], gpus: Sequence[Gpu], *, strict: bool = True) -> list[Gpu]:
    """The GPUs named by indices, ranges, MIG labels, UUIDs or unique prefixes, in order and without repeats.

    A GPU in MIG mode brings its instances with it. Words that name nothing are refused if `strict`, else skipped.
    """
    found: dict[str, Gpu] = {}
    for word in (each for typed in words for each in _spelled_out(typed)):
        try:
            found.update((gpu.uuid, gpu) for gpu in _named(word, gpus))
        except UsageError:
            if strict:
                raise
    return list(found.values())


def _spelled_out(word: str) -> list[str]:
    span = re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", word)
    if span is None:
        return [word]
    first, last = sorted(map(int, span.groups()))
    return list(map(str, range(first, last + 1)))


def _named(word: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    if re.fullmatch(r"[0-9]{1,4}", word):
        matches = [gpu for gpu in gpus if gpu.index == int(word)]
    else:
        prefix = word.lower()
        matches = [gpu for gpu in gpus if gpu.label == word] or [
            gpu for gpu in gpus if gpu.identified and any(gpu.uuid[at:].lower().startswith(prefix) for at in (0, 4))
        ]
        if len(matches) > 1:
            raise UsageError(f"{printable(word)} begins the UUIDs of GPUs {labels(matches)}. Give more of it.")
        matches = _with_instances(matches, gpus)
    if not matches:
        raise UsageError(f"there is no GPU {printable(word)} here. The GPUs are {labels(gpus)}: see gpuctl status.")
    return matches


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
    return _with_instances(found, gpus)


def allocated(allocation: Allocation, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Where a device cgroup shows only as many GPUs as were given, those are they, renumbered from 0."""
    cards = {gpu.index for gpu in gpus}
    if len(cards) == len(allocation.gpus) and all(word.isdigit() for word in allocation.gpus):
        return list(gpus)
    try:
        return named(allocation.gpus, gpus)
    except UsageError:
        given = printable(",".join(allocation.gpus))
        raise UsageError(
            f"{allocation.system} gave this job GPU {given}, but the driver shows GPU {labels(gpus)}.\n"
            "Ask the administrator to compare the two: gpuctl status --json."
        ) from None


def of_model(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs named by `text` as whole words, so that A10 is no A100. Looser matches count only if there are none."""
    text = text.lower()

    def has_whole(words: str, gpu: Gpu) -> bool:
        return re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", gpu.name.lower()) is not None

    return (
        [gpu for gpu in gpus if has_whole(text, gpu)]
        or [gpu for gpu in gpus if text in gpu.name.lower()]
        or [gpu for gpu in gpus if text.split() and all(has_whole(word, gpu) for word in text.split())]
    )


def advertised_memory(gpu: Gpu) -> int:
    """The size that the card is sold as. An 80 GB H100 reports 79.6 GiB, and a 24 GB A10 reports 22.5."""
    reported = gpu.capacity / GIB
    sizes = (size for size in _SIZES_WITH_INLINE_ECC if size * _LEAST_REPORTED <= reported <= size)
    return next(sizes, math.ceil(reported)) * GIB


def _with_instances(found: Sequence[Gpu], gpus: Sequence[Gpu]) -> list[Gpu]:
    parents = {gpu.index for gpu in found if gpu.partitioned}
    return [*found, *(gpu for gpu in gpus if gpu.instance is not None and gpu.index in parents and gpu not in found)]


def labels(gpus: Iterable[Gpu]) -> str:
    return ",".join(gpu.label for gpu in gpus)
