"""What everybody may know of a background job or a sweep. The rest is in its owner's spool."""

from typing import NamedTuple

from gpurun.model.request import Request
from gpurun.model.ticket import Job, Progress

HELD = "held"  # The state that observers show for a job that is held.

# Why a job is held.
BY_OWNER = "owner"
BY_OPERATOR = "operator"
REBOOT = "reboot"
FAILURES = "failures"  # A sweep has reached --max-failures.
REFUSED = "refused"  # A sweep's request can no longer be granted, or the administrator's hook has failed.
RENUMBERED = "renumbered"  # Its id was issued again after the ledger was deleted.
STRANDED = "stranded"  # Its dispatcher has died, and no other may run it unasked.

# What an operator has ordered for another user's job.
CANCEL = "cancel"
HOLD = "hold"


class Listing(NamedTuple):
    """A job in the backlog. It is there from its submission to its end, whether or not it has a ticket."""

    id: int
    uid: int
    request: Request = Request()  # Only the fields that listings show.
    submitted: float = 0.0  # In seconds since the epoch, as are `begins` and `started`.
    spool: str = ""  # Tells apart the spools of a user who has several.
    boot: str = ""
    held: str | None = None
    reason: str = ""  # Why it waits, if not for its turn. For a sweep that has started, its progress.
    begins: float | None = None
    is_sweep: bool = False
    started: float | None = None  # Only a sweep has this, because the ticket tells it for any other job.
    process: Job | None = None  # That of a sweep in the foreground.
    order: str | None = None
    ordered_by: int = 0
    order_reason: str = ""
    progress: Progress | None = None  # Only a sweep has this.


class Outcome(NamedTuple):
    """How a listed job has ended, where no keeper has seen that."""

    id: int
    cause: str  # Empty for a job that was refused at its submission, which gets no record.
    status: int | None = None
    detail: str = ""
    progress: Progress | None = None


def public_options(request: Request) -> Request:
    """The options of a request that listings and the history show."""
    fields = ("gpus", "mode", "fraction", "memory", "pool", "time", "priority", "preemptible", "suspendable", "no_gpu")
    request = request._replace(gpus=request.gpus or len(request.devices) or request.gpus)
    return Request(**{name: getattr(request, name) for name in fields})


def public(request: Request) -> Request:
    """The part of a request that goes into a listing."""
    fields = ("deadline", "promoted", "name", "command", "log")
    return public_options(request)._replace(**{name: getattr(request, name) for name in fields})
