"""Whether a request would fit on a set of GPUs if they were all empty."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.driver import mig, variables
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.ticket import Ticket
from gpurun.text import counted
from gpurun.units import format_size


class Admission(NamedTuple):
    """The terms on which a request joins the queue."""

    request: Request  # With "all" replaced by a number, and the pool's mode and time limit applied.
    gpus: list[Gpu]  # The GPUs that it may be granted.
    weight: float  # How many GPUs it is accounted as.
    guest: bool = False  # Its pool is open to the user only through a reservation.


def fit(request: Request, offered: Sequence[Gpu], where: str, parent: Ticket | None = None) -> Admission:
    """Admit `request` to those of the `offered` GPUs that can serve it. Raises UsageError if too few can.

    `where` names the offered GPUs in messages, such as "this machine" or "pool debug".
    """
    large_enough = _large_enough(request, offered, where, parent)
    count = _gpu_count(request, large_enough)
    listed = bool(request.among or request.mask is not None or request.pool or request.allocation)
    eligible = mig.usable_for(count, large_enough, listed=listed)
    if len(eligible) < count:
        qualifier = _qualifier(request, some_too_small=len(large_enough) < len(offered))
        raise UsageError(
            f"{count} GPUs can never be granted: {where} has {len(eligible)}{qualifier}.\n"
            f"Ask for -g {max(len(eligible), 1)}, or -g all."
        )
    return Admission(request._replace(gpus=count), eligible, count * _part_of_largest(request, eligible))


def _large_enough(request: Request, offered: Sequence[Gpu], where: str, parent: Ticket | None) -> list[Gpu]:
    """The GPUs that can hold the request's booking. Raises UsageError if none can, or one under --devices cannot."""
    large_enough, too_small = [], []
    for gpu in offered:
        # An unreadable GPU has no known size. It is kept, because it may become readable again.
        if not gpu.capacity or (request.booking(gpu.capacity) or 0) <= _max_booking(gpu, parent):
            large_enough.append(gpu)
        else:
            too_small.append(gpu)
    if not large_enough or (request.devices and too_small):
        limit = format_size(max(_max_booking(gpu, parent) for gpu in too_small))
        raise UsageError(f"the booking is too large: {where} has at most {limit} on a GPU. Book less.")
    return large_enough


def _max_booking(gpu: Gpu, parent: Ticket | None) -> int:
    """The bytes that can be booked on `gpu`. A nested job cannot book more than its parent has."""
    if parent:
        return parent.request.booking(gpu.capacity) or gpu.capacity
    return gpu.capacity


def _gpu_count(request: Request, gpus: Sequence[Gpu]) -> int:
    """How many of `gpus` the request needs. "All" means the whole GPUs, without the faulty ones if any others work."""
    if request.devices:
        if request.gpus not in (None, len(gpus)):
            raise UsageError(
                f"--devices names {counted(len(gpus), 'GPU')}. To have {request.gpus} of them, use --among."
            )
        return len(gpus)
    if request.gpus is not None:
        return request.gpus
    whole = mig.whole_gpus(gpus)
    working = [gpu for gpu in whole if gpu.fault is None]
    if working:
        return len(working)
    return max(len(whole), 1)


def _qualifier(request: Request, *, some_too_small: bool) -> str:
    """The words to put after a number of GPUs in a refusal, if the number leaves some GPUs out."""
    if request.mask is not None:
        return f" within your {variables.MASK}"
    if request.among or request.model or request.min_memory or some_too_small:
        return " that fit"
    return ""


def _part_of_largest(request: Request, gpus: Sequence[Gpu]) -> float:
    """The part of the largest GPU that the request books, or 1 if it books nothing."""
    capacity = max(gpu.capacity for gpu in gpus) or 1
    booking = request.booking(capacity) or capacity
    return min(booking / capacity, 1.0)
