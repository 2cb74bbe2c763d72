"""Which jobs `gpuctl suspend` and `gpuctl release` are about."""

from gpurun.control import jobs, selecting
from gpurun.control.selecting import Selection
from gpurun.model.listing import Listing
from gpurun.model.ticket import Ticket
from gpurun.state.machine import Machine


def to_suspend(machine: Machine, selection: Selection) -> list[Ticket]:
    """The selected suspendable jobs that have started. Raises UsageError for an id that is not such a job."""
    for job in selecting.live(machine, Selection(selection.uid, selection.ids)):
        if not (isinstance(job, Listing) and job.is_sweep):
            jobs.require_suspendable(machine, job)
    return [ticket for ticket in _tickets(machine, selection) if ticket.request.suspendable and ticket.has_started]


def suspended(machine: Machine, selection: Selection) -> list[Ticket]:
    """The selected jobs that are suspended, or are being suspended or resumed."""
    if not any(ticket.suspension for ticket in machine.scan().live.values()):  # The ids may be known only to a spool.
        return []
    return [ticket for ticket in _tickets(machine, selection) if ticket.suspension]


def _tickets(machine: Machine, selection: Selection) -> list[Ticket]:
    """The tickets of the selected jobs, and of the selected sweeps' lines."""
    chosen = {(job.uid, job.id) for job in selecting.live(machine, selection)}
    tickets = machine.scan().live.values()
    return [ticket for ticket in tickets if {(ticket.uid, ticket.id), (ticket.uid, ticket.origin)} & chosen]
