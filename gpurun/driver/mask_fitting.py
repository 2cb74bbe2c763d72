"""Fitting the mask that a program has set for itself into the GPUs of its lease."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.driver import masks
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.model.ticket import Ticket
from gpurun.text import counted, printable

MONITORS = ("nvidia-smi",)  # These may start CUDA but only look at the GPUs, so they need no lease.


class FittedMask(NamedTuple):
    """A mask that names only GPUs of a lease, with a notice if the user may have meant other GPUs."""

    mask: str
    notice: str | None = None


def hides_all(mask: str) -> bool:
    """Whether CUDA shows no GPU under `mask` on any machine, because it has no valid entry or repeats one."""
    entries = masks.entries(mask)
    return not entries or len(set(entries)) < len(entries)


def overlaps(mask: str, lease: Ticket) -> bool:
    """Whether `mask` names any GPU of `lease`, by UUID or by nvidia-smi's index."""
    return any(_position(entry, lease.labels, lease.gpus) is not None for entry in masks.entries(mask))


def fit(mask: str | None, lease: Ticket) -> FittedMask:
    """The mask for a process in `lease` whose own mask is `mask`. Raises UsageError if that does not fit.

    The entries are read as the job's own indices or as UUIDs. If that fails they are read as nvidia-smi's indices,
    which differ behind the fence, and if that fails too, as positions among the job's GPUs.
    """
    names = lease.gpus if lease.by_uuid else lease.ordinals
    if mask is None:
        return FittedMask(",".join(names))
    entries = masks.entries(mask)
    setting, labels = f"{MASK}={printable(mask)}", ",".join(lease.labels)
    positions = _positions(entries, lease.ordinals, lease.gpus) or _positions(entries, lease.labels, lease.gpus)
    notice = None
    if positions is None:
        job_has = f"job {lease.id} has {counted(len(lease.gpus), 'GPU')} ({labels})"
        if not all(_could_be_position(entry, lease) for entry in entries):
            raise UsageError(
                f"the program set {setting}, but {job_has}.\n"
                "Remove that setting, count from 0 within the job, or ask for more with -g."
            )
        positions = [int(entry) for entry in entries]
        notice = f"{job_has}, so {setting} is read as positions among them."
    elif _is_ambiguous(entries, positions, lease):
        notice = (
            f"{setting} is read as nvidia-smi's index, not as a position among job {lease.id}'s GPUs ({labels}). "
            "To divide them, nest gpurun calls."
        )
    return FittedMask(",".join(names[position] for position in positions), notice)


def _position(entry: str, indices: Sequence[str], uuids: Sequence[str]) -> int | None:
    """The position of the GPU that `entry` names by its index or by the start of its UUID, or None."""
    for position, (index, uuid) in enumerate(zip(indices, uuids, strict=False)):
        if entry == index or uuid.startswith(entry):
            return position
    return None


def _positions(entries: Sequence[str], indices: Sequence[str], uuids: Sequence[str]) -> list[int] | None:
    """The position of each entry's GPU, or None if an entry names none of these GPUs."""
    positions = []
    for entry in entries:
        position = _position(entry, indices, uuids)
        if position is None:
            return None
        positions.append(position)
    return positions


def _could_be_position(entry: str, lease: Ticket) -> bool:
    return entry.isdigit() and int(entry) < len(lease.gpus)


def _is_ambiguous(entries: Sequence[str], positions: Sequence[int], lease: Ticket) -> bool:
    """Whether the entries pick a part of the lease, and would pick differently if they were read as positions."""
    if len(entries) >= len(lease.gpus):
        return False
    pairs = zip(entries, positions, strict=True)
    return any(_could_be_position(entry, lease) and int(entry) != position for entry, position in pairs)
