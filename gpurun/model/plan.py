"""What the scheduler decides."""

from typing import NamedTuple

from gpurun.model.ticket import Claim

# Why a request waits.
BUSY = "busy"  # Too few of its GPUs have room.
CLAIMED = "claimed"  # There is room, but the waiter `behind` has claimed it.
RESERVED = "reserved"  # There is room, but the reservation `behind` has it, or soon will.
EVICTING = "evicting"  # Jobs are being ended or suspended to make room for it.
RESTING = "resting"  # It claims nothing for now, because GPUs would stand idle too long behind long-running jobs.
OUT_OF_REACH = "out-of-reach"  # Too many of its GPUs are unmanaged or unavailable, so it would not fit if jobs ended.
GPU_QUOTA = "gpu-quota"
JOB_QUOTA = "job-quota"
GROUP_QUOTA = "group-quota"
PAUSED = "paused"  # It is passed over, for the reason in `Ticket.paused`.


class Grant(NamedTuple):
    """The GPUs on which a waiter may start now."""

    gpus: tuple[str, ...]
    weight: float  # How many GPUs the job is accounted as.
    urgent: bool = False  # It went ahead of others for its deadline.
    protected: bool = False  # See `Ticket.protected`.


class Eviction(NamedTuple):
    """An order to end or suspend a running job, so that the waiter `for_job` can start."""

    cause: str
    for_job: int


class Wait(NamedTuple):
    """Why a request does not start yet, and where it is in the queue."""

    cause: str
    place: int = 0  # Counted from 1.
    behind: int | None = None  # The id of the waiter or the reservation that is in its way.
    fits_within: float | None = None  # The longest time limit with which it would start now.
    start: float | None = None  # An estimate of when it will start.
    ahead: int | None = None  # The waiter just before it.
    front: bool = False  # It is first in line for some GPU, so its keeper must watch the running jobs.


class Plan(NamedTuple):
    """The decisions of one scheduling pass, by job id. Every waiter is in either `grants` or `waits`."""

    grants: dict[int, Grant]
    evictions: dict[int, Eviction]
    waits: dict[int, Wait]
    claims: dict[int, Claim | None]  # The claim that each waiter's ticket should record.
    claimed: dict[str, tuple[int, float]]  # By GPU UUID: the waiter that has claimed it, and when the waiter can start.
