"""Enforced mode: what a user may ask of root besides a lease, and the answers. `admin/desk.py` serves them."""

from typing import NamedTuple

from gpurun.ledger.tickets import Entry
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation, Ticket


class Count(NamedTuple):
    """For a census, which takes the locks that only root can test."""

    uuids: tuple[str, ...] = ()


class Counted(NamedTuple):
    live: tuple[Ticket, ...]
    closing: tuple[int, ...]
    unkept: tuple[int, ...]
    dead: tuple[Ticket, ...]


class Find(NamedTuple):
    id: int


class Found(NamedTuple):
    entry: Entry | None


class Inspect(NamedTuple):
    pid: int


class Inspected(NamedTuple):
    standing: bool
    can_exempt: bool = False
    fenced: bool = False


class Cancel(NamedTuple):
    id: int


class Extend(NamedTuple):
    id: int
    seconds: float


class Reserve(NamedTuple):
    request: Request
    at: float | None
    holder: str | None


class Reserved(NamedTuple):
    reservation: Reservation
    warnings: tuple[str, ...]


class Unreserve(NamedTuple):
    ids: tuple[int, ...]


class SetDrained(NamedTuple):
    words: tuple[str, ...]
    drained: bool
    reason: str


class Drained(NamedTuple):
    labels: tuple[str, ...]


class Join(NamedTuple):
    """Put a process of the caller's into a job of the caller's, as the guard does for a program's workers."""

    id: int
    pid: int


class StepOut(NamedTuple):
    """Take a process of the caller's out of the job that it is in, as --detach does."""

    pid: int
