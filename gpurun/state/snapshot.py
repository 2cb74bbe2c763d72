"""The machine at one moment, as the scheduler plans on it."""

from typing import NamedTuple

from gpurun.model.gpu import Gpu
from gpurun.model.plan import Plan
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler.plan import plan


class TicketScan(NamedTuple):
    live: dict[int, Ticket]
    closing: set[int]  # Live, but its command has ended.
    keeperless: set[int]  # Live, but its keeper is dead.
    dead: list[Ticket]
    unrecorded: list[Ticket]  # Over, but its keeper has yet to add it to its owner's usage.


class Snapshot(NamedTuple):
    """The machine at one moment. Times are on the boot clock."""

    now: float
    policy: Policy
    gpus: list[Gpu]
    scan: TicketScan
    usage: dict[int, float]
    reservations: list[Reservation]
    released: dict[str, float]  # When each GPU was last released.

    @property
    def tickets(self) -> dict[int, Ticket]:
        return self.scan.live

    def plan(self, *changed: Ticket) -> Plan:
        """The plan with these tickets added or replaced."""
        everyone = self.tickets | {ticket.id: ticket for ticket in changed}
        return plan(self.gpus, everyone.values(), self.usage, self.policy, self.now, self.reservations)
