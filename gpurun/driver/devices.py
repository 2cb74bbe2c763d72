"""The names of GPUs in gpurun's options and settings: indices, ranges, MIG labels and UUIDs."""

import re
from collections.abc import Iterable, Sequence

from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Allocation
from gpurun.text import printable

_GPU_NAME = r"[0-9]{1,3}([-:][0-9]{1,3})?|(GPU|MIG)-[0-9a-fA-F-]+"
_FULL_UUID = r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def is_gpu_name(word: str) -> bool:
    """Whether `word` has the form of an index, a range, a MIG label, or a UUID or the start of one."""
    return re.fullmatch(_GPU_NAME, word) is not None


def is_full_uuid(word: str) -> bool:
    """Whether `word` is a complete UUID, spelled as the driver spells it."""
    return re.fullmatch(_FULL_UUID, word) is not None


def bare_uuid(uuid: str) -> str:
    """`uuid` without its `GPU-` or `MIG-` prefix, which is how CUDA reports it."""
    return uuid[4:]


def labels(gpus: Iterable[Gpu]) -> str:
    """The labels of `gpus` as a user would type them, such as `0,1,2:0`."""
    return ",".join(gpu.label for gpu in gpus)


def named(words: Iterable[str], gpus: Sequence[Gpu], *, strict: bool = True) -> list[Gpu]:
    """The GPUs named by indices, ranges, MIG labels, UUIDs or unique prefixes, in order and without repeats.

    A GPU in MIG mode brings its instances with it. A word that names nothing, or is ambiguous, raises UsageError if
    `strict`, and is skipped otherwise.
    """
    by_uuid: dict[str, Gpu] = {}
    for word in _expand_ranges(words):
        try:
            by_uuid.update((gpu.uuid, gpu) for gpu in _look_up(word, gpus))
        except UsageError:
            if strict:
                raise
    return list(by_uuid.values())


def allocated(allocation: Allocation, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that a batch system has given the caller.

    A device cgroup hides the other GPUs and renumbers the rest from 0. So if exactly as many cards are visible as
    the allocation has indices, the visible cards are the allocation, whatever their indices are.
    """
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


def with_instances(chosen: Sequence[Gpu], gpus: Sequence[Gpu]) -> list[Gpu]:
    """`chosen`, followed by the instances of the chosen GPUs that are in MIG mode."""
    parents = {gpu.index for gpu in chosen if gpu.partitioned}
    instances = [gpu for gpu in gpus if gpu.instance is not None and gpu.index in parents and gpu not in chosen]
    return [*chosen, *instances]


def _expand_ranges(words: Iterable[str]) -> list[str]:
    """`words`, with each range such as `0-2` replaced by its indices."""
    expanded: list[str] = []
    for word in words:
        if match := re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", word):
            first, last = sorted(map(int, match.groups()))
            expanded.extend(str(index) for index in range(first, last + 1))
        else:
            expanded.append(word)
    return expanded


def _look_up(word: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPU that one index, label or UUID names, with its instances."""
    if re.fullmatch(r"[0-9]{1,4}", word):
        matches = [gpu for gpu in gpus if gpu.index == int(word)]
    else:
        matches = [gpu for gpu in gpus if gpu.label == word]
        if not matches:
            matches = [gpu for gpu in gpus if _uuid_starts_with(gpu, word)]
        if len(matches) > 1:
            raise UsageError(
                f"{printable(word)} is the start of more than one UUID (GPUs {labels(matches)}). Give more of it."
            )
        matches = with_instances(matches, gpus)
    if not matches:
        raise UsageError(f"there is no GPU {printable(word)} here. The GPUs are {labels(gpus)}: see gpuctl status.")
    return matches


def _uuid_starts_with(gpu: Gpu, word: str) -> bool:
    """Whether `word` is the start of the GPU's UUID, in either case, and with or without the UUID's prefix."""
    uuid, start = gpu.uuid.lower(), word.lower()
    return gpu.identified and (uuid.startswith(start) or bare_uuid(uuid).startswith(start))
