"""What the scheduler answers."""

from typing import NamedTuple

from gpurun.model.ticket import Claim

# Why a request waits.
BUSY = "busy"
CLAIMED = "claimed"  # There is room, but it is draining for the waiter `behind`.
RESERVED = "reserved"  # There is room, but the reservation `behind` has it, or soon will.
EVICTING = "evicting"
RESTING = "resting"
OUT_OF_REACH = "out-of-reach"  # Too many of its GPUs are unmanaged or unavailable for waiting on jobs to be enough.
GPU_QUOTA = "gpu-quota"
JOB_QUOTA = "job-quota"
PAUSED = "paused"


class Grant(NamedTuple):
    gpus: tuple[str, ...]
    weight: float
    urgent: bool = False


class Eviction(NamedTuple):
    cause: str
    for_job: int


class Wait(NamedTuple):
    cause: str
    place: int = 0
    behind: int | None = None
    fits_within: float | None = None  # The longest time limit with which it would start now.
    start: float | None = None  # An estimate.
    ahead: int | None = None  # The waiter just before it.
    front: bool = False  # First in line for some GPU, so its keeper must watch the holders.


class Plan(NamedTuple):
    """By ticket id. Every waiter is in either `grants` or `waits`."""

    grants: dict[int, Grant]
    evictions: dict[int, Eviction]
    waits: dict[int, Wait]
    claims: dict[int, Claim | None]  # What each waiter's ticket should say.
    claimed: dict[str, tuple[int, float]]  # By GPU: the waiter that it is kept for, and when that can start.
