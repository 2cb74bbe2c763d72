"""The two languages for naming GPUs: gpurun's lists, and CUDA's mask."""

import re
from collections.abc import Iterable, Sequence

from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Allocation
from gpurun.text import printable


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
        matches = with_instances(matches, gpus)
    if not matches:
        raise UsageError(f"there is no GPU {printable(word)} here. The GPUs are {labels(gpus)}: see gpuctl status.")
    return matches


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


def with_instances(found: Sequence[Gpu], gpus: Sequence[Gpu]) -> list[Gpu]:
    parents = {gpu.index for gpu in found if gpu.partitioned}
    return [*found, *(gpu for gpu in gpus if gpu.instance is not None and gpu.index in parents and gpu not in found)]


def labels(gpus: Iterable[Gpu]) -> str:
    return ",".join(gpu.label for gpu in gpus)
