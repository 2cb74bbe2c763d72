"""Confirming double bookings, and saying what to do about them."""

from collections.abc import Sequence

from gpurun.model.ticket import Ticket
from gpurun.report.documents import DoubleBookingStatus
from gpurun.report.observer import Observation
from gpurun.scheduler import double_booking
from gpurun.scheduler.double_booking import DoubleBooking
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot
from gpurun.text import printable
from gpurun.units import format_size


def confirmed(machine: Machine, observation: Observation) -> list[DoubleBookingStatus]:
    """The double bookings in an observation that a second scan confirms.

    A scan takes no lock, so it can see a job just before its end, and then its successor. Jobs that two scans both see
    were alive at the same time, between those scans.
    """
    reading, snapshot = observation
    if not double_booking.find(snapshot.gpus, snapshot.tickets.values()):
        return []
    later = machine.snapshot(reading).tickets
    holders = [
        ticket
        for ticket in snapshot.tickets.values()
        if ticket.gpus and _is_same_run(ticket, later.get(ticket.id)) and not _may_have_ended(machine, ticket)
    ]
    return [_describe(found, snapshot) for found in double_booking.find(snapshot.gpus, holders)]


def _is_same_run(ticket: Ticket, later: Ticket | None) -> bool:
    """A job that is preempted and queued again keeps its id."""
    return later is not None and (later.started, later.gpus) == (ticket.started, ticket.gpus)


def _may_have_ended(machine: Machine, ticket: Ticket) -> bool:
    """Whether a job whose processes we cannot see may be live only because its keeper has yet to remove its ticket.

    A keeper that can see those processes does not wait for that before it takes the GPU.
    """
    if not ticket.hidden or ticket.opaque:
        return False
    entry = machine.entry(ticket.id)
    return entry is None or not (entry.job_locked or machine.confinement.is_populated(entry))


def _describe(found: DoubleBooking, snapshot: Snapshot) -> DoubleBookingStatus:
    label = _label(found, snapshot)
    place = "" if found.parent is None else f" inside job {found.parent}"
    jobs = _listed([explain.job(snapshot.tickets[job_id]) for job_id in found.jobs])
    if found.exclusive:
        ids = _listed([str(job_id) for job_id in found.exclusive])
        subject = f"job {ids} is" if len(found.exclusive) == 1 else f"jobs {ids} are"
        problem = f"it is held by {jobs}, but {subject} exclusive"
    else:
        problem = f"{format_size(found.booked)} is booked by {jobs}, but there is only {format_size(found.capacity)}"
    cancel = " ".join(map(str, found.excess))
    return {
        "label": label,
        "uuid": found.uuid,
        "jobs": list(found.jobs),
        "parent": found.parent,
        "cause": "exclusive" if found.exclusive else "memory",
        "message": f"GPU {label} is double-booked{place}: {problem}",
        "cure": f"Let the jobs finish, or have the owner or root end what started last: gpuctl cancel {cancel}",
    }


def _label(found: DoubleBooking, snapshot: Snapshot) -> str:
    """A GPU that cannot be seen from here keeps the label that it had when it was granted."""
    labels: dict[str, str] = {}
    for job_id in found.jobs:
        ticket = snapshot.tickets[job_id]
        labels.update(zip(ticket.gpus, ticket.labels, strict=False))
    labels.update((gpu.uuid, gpu.label) for gpu in snapshot.gpus)
    return printable(labels.get(found.uuid, found.uuid))


def _listed(words: Sequence[str]) -> str:
    """For example: `1, 2 and 3`."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
