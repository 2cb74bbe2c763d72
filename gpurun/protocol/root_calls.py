"""Enforced mode: the calls that a user can make to root, other than asking for a lease, and their answers."""

from typing import NamedTuple

from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request
from gpurun.model.ticket import Entry, Reservation, Ticket
from gpurun.protocol.wire import message


@message("Count")
class Scan(NamedTuple):
    """Asks which tickets are live. Only root can test their locks."""

    uuids: tuple[str, ...] = ()


@message("Counted")
class Scanned(NamedTuple):
    """The answer to Scan. See TicketScan for the fields."""

    live: tuple[Ticket, ...]
    closing: tuple[int, ...]
    unkept: tuple[int, ...]
    dead: tuple[Ticket, ...]


@message("Find")
class Find(NamedTuple):
    """Asks for one ticket."""

    id: int


@message("Found")
class Found(NamedTuple):
    """The answer to Find."""

    entry: Entry | None


@message("Inspect")
class Inspect(NamedTuple):
    """Asks about the fence, and whether it applies to a process of the caller's."""

    pid: int


@message("Inspected")
class Inspected(NamedTuple):
    """The answer to Inspect."""

    standing: bool  # The fence is attached.
    can_exempt: bool = False
    fenced: bool = False


@message("Cancel")
class Cancel(NamedTuple):
    """Cancels a job."""

    id: int
    reason: str = ""


@message("Extend")
class Extend(NamedTuple):
    """Adds to a job's time limit."""

    id: int
    seconds: float
    reason: str = ""


@message("Suspend")
class Suspend(NamedTuple):
    """Suspends a job and holds it, or releases it."""

    id: int
    suspended: bool
    reason: str = ""


@message("AddListing")
class AddListing(NamedTuple):
    """Lists a new background job. The answer has its id."""

    listing: Listing


@message("UpdateListings")
class UpdateListings(NamedTuple):
    """Brings listings up to date. The answer has the ids that have become other jobs'."""

    listings: tuple[Listing, ...] = ()
    ended: tuple[Outcome, ...] = ()


@message("Ids")
class Ids(NamedTuple):
    """The answer to AddListing and UpdateListings."""

    ids: tuple[int, ...]


@message("Order")
class Order(NamedTuple):
    """Gives an operator's order for listed jobs."""

    ids: tuple[int, ...]
    what: str | None
    reason: str = ""


@message("RecordOwn")
class RecordOwn(NamedTuple):
    """Adds to the audit trail that the caller cancels, holds or releases background jobs of their own."""

    ids: tuple[int, ...]
    what: str | None
    reason: str = ""


@message("Reserve")
class Reserve(NamedTuple):
    """Makes a reservation. The other fields are those of `ReservationOptions`."""

    request: Request
    at: float | None
    holder: str | None
    every: float | None = None
    until: float | None = None
    ends_jobs: bool = False
    reason: str = ""


@message("Reserved")
class Reserved(NamedTuple):
    """The answer to Reserve."""

    reservation: Reservation
    warnings: tuple[str, ...]


@message("Unreserve")
class Unreserve(NamedTuple):
    """Releases reservations."""

    ids: tuple[int, ...]
    reason: str = ""


@message("SetDrained")
class SetDrained(NamedTuple):
    """Drains or resumes the GPUs that `words` name."""

    words: tuple[str, ...]
    drained: bool
    reason: str


@message("Drained")
class Drained(NamedTuple):
    """The answer to SetDrained."""

    labels: tuple[str, ...]


@message("Join")
class Join(NamedTuple):
    """Puts a process of the caller's into a job of the caller's, as the guard does for a program's workers."""

    id: int
    pid: int


@message("StepOut")
class Leave(NamedTuple):
    """Takes a process of the caller's out of the job that it is in, as --detach does."""

    pid: int
