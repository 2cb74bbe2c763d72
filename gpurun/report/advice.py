"""What to change before a job that has failed is run again."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gpurun.host import users
from gpurun.model.failure import GPU_MEMORY, HOST_MEMORY, Failure
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import BUDGET, OVER_BOOKING, TIME_LIMIT, Record
from gpurun.scheduler import limits
from gpurun.text import printable
from gpurun.units import GIB, format_duration, format_size

_HEADROOM = 1.1  # Samples can miss a peak, and a failed allocation is seldom a job's last.
_MAX_BOOKED = 0.9  # A job that needs more than this part of a GPU had better have all of it.


class Change(NamedTuple):
    """The options that a job needs more of."""

    booking: int | None = None
    exclusive: bool = False
    min_gpu_memory: int | None = None
    time: float | None = None

    def as_options(self) -> list[str]:
        words = ["-x"] if self.exclusive else []
        if self.booking and not self.exclusive:
            words += ["-m", format_size(self.booking)]
        if self.min_gpu_memory:
            words += ["--min-gpu-memory", format_size(self.min_gpu_memory)]
        if self.time:
            words += ["-t", format_duration(math.ceil(self.time))]
        return words


class Advice(NamedTuple):
    """Sentences about a failure, and the change that may avoid it."""

    sentences: tuple[str, ...] = ()
    change: Change = Change()


def for_job(record: Record, policy: Policy) -> Advice:
    failure, request = record.failure or Failure(), record.request or Request()
    if record.cause == TIME_LIMIT and request.time:
        return _more_time(request.time, request.pool, policy, record.uid)
    if record.cause == OVER_BOOKING:
        return Advice(change=Change(suggested_booking(record)))
    if record.cause == BUDGET:
        return Advice(("Until next Monday it can run only with --preemptible. To see the budget: gpuctl status",))
    if failure.kind == HOST_MEMORY:
        return Advice(("The machine ran out of RAM. Use fewer data-loader workers, or run fewer jobs at once.",))
    advice = _more_gpu_memory(failure, request) if failure.kind == GPU_MEMORY else Advice()
    if failure.neighbour:
        return advice._replace(sentences=(f"At the time, {printable(failure.neighbour)}.", *advice.sentences))
    return advice


def combined(changes: Iterable[Change]) -> Change:
    """The least change that includes all of these."""
    columns = zip(*changes, Change(), strict=True)
    return Change._make(max(column, key=lambda value: value or 0) for column in columns)


def suggested_booking(record: Record) -> int | None:
    """A little more than the job has used, or has failed to get, in whole GiB."""
    failure = record.failure or Failure()
    size = failure.needed if failure.kind == GPU_MEMORY else record.peak_memory
    return _with_headroom(size) if size else None


def _with_headroom(size: float) -> int:
    return math.ceil(size * _HEADROOM / GIB) * GIB


def _more_time(limit: float, pool_name: str | None, policy: Policy, uid: int) -> Advice:
    own = limits.of_user(users.with_all_groups(users.current(), uid), policy) if policy.limits else None
    bounds = [
        policy.max_time,
        own.max_time if own else None,
        *(pool.max_time for pool in policy.pools if pool.name == pool_name),
    ]
    longer = min([2 * limit, *filter(None, bounds)])
    if longer <= limit:
        return Advice(("That is the longest that a job may run here. Have it save checkpoints, and go on from them.",))
    return Advice(change=Change(time=longer))


def _more_gpu_memory(failure: Failure, request: Request) -> Advice:
    needed, capacity, largest = failure.needed, failure.capacity or 0, failure.largest or 0
    booked = capacity if request.exclusive else request.booking(capacity) or 0
    facts = _describe_need(failure, booked)
    if needed and needed > largest > 0:
        return Advice((*facts, f"No GPU here has more than {format_size(largest)}, so try a smaller batch size."))
    if failure.neighbour and (needed or 0) <= booked:
        return Advice((*facts, "It may have failed only for that reason, so it can run again as it is."))
    if request.exclusive:
        if largest > capacity + GIB:
            return Advice(facts, Change(min_gpu_memory=_larger_gpu(needed, capacity, largest)))
        return Advice((*facts, "It had the GPU to itself, so try a smaller batch size."))
    booking = _with_headroom(needed if needed and needed > booked else 2 * max(booked, failure.in_use or 0))
    if booking and booking <= largest * _MAX_BOOKED:
        return Advice(facts, Change(booking))
    wants_larger = largest > capacity + GIB and booking > capacity
    return Advice(facts, Change(None, True, _larger_gpu(needed, capacity, largest) if wants_larger else None))


def _describe_need(failure: Failure, booked: int) -> tuple[str, ...]:
    if not failure.needed:
        return ()
    size = format_size(failure.needed)
    if failure.in_use or failure.needed > booked:
        return (f"It needed at least {size} of GPU memory.",)
    return (f"It failed to get {size} more of GPU memory. How much it had by then is unknown.",)


def _larger_gpu(needed: int | None, capacity: int, largest: int) -> int:
    """A size that rules out the GPU that was too small, and that some GPU has."""
    return min(_with_headroom(max(needed or 0, capacity)), largest // GIB * GIB)
