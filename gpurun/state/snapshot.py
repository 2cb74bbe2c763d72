"""The machine at one moment, as the scheduler plans on it."""

from typing import NamedTuple

from gpurun.model.gpu import Gpu
from gpurun.model.plan import Grant, Plan
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler.plan import grant_to_first, plan


class TicketScan(NamedTuple):
    """The ledger's tickets, sorted by whether their jobs and keepers are alive."""

    live: dict[int, Ticket]
    closing: set[int]  # Live jobs whose command has ended.
    keeperless: set[int]  # Live jobs whose keeper is dead.
    dead: list[Ticket]  # Both the job and its keeper are gone.
    unrecorded: list[Ticket]  # The job has ended, but its keeper has yet to add it to its owner's usage.

    @property
    def holders(self) -> list[Ticket]:
        """The live, readable tickets that hold GPUs, oldest first. A nested job comes after the job around it."""
        return [ticket for ticket in self.live.values() if ticket.gpus and not ticket.opaque]


class Week(NamedTuple):
    """The week that budgets are counted in. Times are on the boot clock."""

    start: float
    end: float
    used: dict[int, float]  # By uid, the GPU-seconds in this week of the jobs that have ended.


class Snapshot(NamedTuple):
    """The GPUs, tickets, usage and reservations at one moment. Times are on the boot clock."""

    now: float
    policy: Policy
    gpus: list[Gpu]
    scan: TicketScan
    usage: dict[int, float]
    reservations: list[Reservation]  # Of one that repeats, the occurrence that is under way, or else the next.
    released: dict[str, float]  # When each GPU was last released.
    week: Week | None = None  # None if nobody has a budget.

    @property
    def tickets(self) -> dict[int, Ticket]:
        return self.scan.live

    def plan(self, *changed: Ticket) -> Plan:
        """The scheduler's plan, with these tickets added or replaced."""
        everyone = self.tickets | {ticket.id: ticket for ticket in changed}
        return plan(self.gpus, everyone.values(), self.usage, self.policy, self.now, self.reservations)

    def grant_to_first(self) -> tuple[Ticket, Grant] | None:
        """The first waiter in the queue and its grant, if it can start now."""
        return grant_to_first(self.gpus, self.tickets.values(), self.usage, self.policy, self.now, self.reservations)
