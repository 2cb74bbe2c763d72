"""A ticket's steps from the client's request to the grant, and the message that announces the grant."""

import math
import os
from collections.abc import Sequence

from gpurun.driver import devices, masks, numbering
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import processes, system
from gpurun.ledger.tickets import LAST_ID
from gpurun.model.gpu import Gpu
from gpurun.model.plan import Grant
from gpurun.model.settings import User
from gpurun.model.ticket import RUNNING, Job, Reservation, Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.scheduler import cores
from gpurun.scheduler.activity import is_work
from gpurun.scheduler.admission import admit, may_jump, share_of
from gpurun.scheduler.pools import guest_until
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot


def new_ticket(machine: Machine, asked: LeaseRequest, start: int | None = None) -> Ticket:
    """A ticket with a provisional id. `start` is the start time of the process, if the caller has opened that."""
    process = processes.process(asked.pid, start)
    if process is None:
        raise GpurunError(f"there is no process {asked.pid}.")
    job = Job(
        boot=system.boot_id(),
        namespace=system.pid_namespace(),
        pid=asked.pid,
        start=process.start,
        session=process.session,
        mark=asked.mark,
        program=asked.program,
    )
    return Ticket(
        LAST_ID,
        machine.caller.uid,
        asked.request,
        asked.arrived,
        job=machine.confinement.new_job(job),
        keeper=os.getpid(),
        protocol=wire.VERSION,
        epoch=system.epoch(),
        renumbered=asked.fenced,
    )


def admitted(machine: Machine, ticket: Ticket, asked: LeaseRequest, snapshot: Snapshot) -> Ticket:
    """`ticket` with the GPUs that it may have, and its terms. Raises UsageError if it can never be granted.

    This is repeated in every scheduling pass, since the GPUs, the policy and an outer job can change during a wait.
    """
    older = [other for other in snapshot.scan.holders if other.id < ticket.id]
    parent = machine.confinement.enclosing_lease(asked, older)
    request = machine.confinement.restrict(ticket, asked, parent, snapshot)
    if request.mask is not None and _is_inherited(request.mask, asked, snapshot):
        request = request._replace(mask=None)
    if request.drained and parent is None and not machine.is_administrator(ticket.uid):
        raise UsageError("--drained is only for administrators.\nLeave it out.")
    user = _owner(machine, ticket, snapshot)
    ticket = ticket._replace(request=request, parent=parent.id if parent else None)
    ticket = with_reservations_and_limits(machine, ticket, snapshot)
    begun = [each for each in snapshot.reservations if each.id in ticket.reservations and each.start <= snapshot.now]
    admission = admit(request, snapshot.gpus, snapshot.policy, user, parent, begun, ticket.limits)
    has_no_own_limit = request.time is None or request.time_is_default
    if request.ids == "index":
        numbering.require_indices(admission.gpus)
    return ticket._replace(
        request=admission.request,
        eligible=tuple(gpu.uuid for gpu in admission.gpus),
        open_ended=has_no_own_limit and any(reservation.ends_jobs for reservation in snapshot.reservations),
        guest=admission.guest,
        share=share_of(user, snapshot.policy),
        may_jump=request.deadline is None or may_jump(user, snapshot.policy),
        weight=admission.weight,
    )


def with_reservations_and_limits(machine: Machine, ticket: Ticket, snapshot: Snapshot) -> Ticket:
    """`ticket` with the reservations that it may use, and the limits that apply to it, as they are now."""
    user, request = _owner(machine, ticket, snapshot), ticket.request
    own = tuple(each.id for each in snapshot.reservations if request.drained or _is_for(each, user))
    is_limited = ticket.parent is None and not request.is_exempt and request.gpus != 0
    return ticket._replace(reservations=own, limits=machine.limits_of(ticket.uid) if is_limited else None)


def _owner(machine: Machine, ticket: Ticket, snapshot: Snapshot) -> User:
    """Names and groups can be slow to look up, so that is done only if the policy or a reservation uses them."""
    if snapshot.policy.names_users or any(reservation.holder for reservation in snapshot.reservations):
        return machine.user(ticket.uid)
    return User(ticket.uid, "")


def _is_for(reservation: Reservation, user: User) -> bool:
    if reservation.holder is None:
        return reservation.uid == user.uid
    return user.is_among((reservation.holder,))


def _is_inherited(mask: str, asked: LeaseRequest, snapshot: Snapshot) -> bool:
    """Whether gpurun set this mask for an outer job. That job's lease then limits the choice, if it still exists."""
    visible = {gpu.uuid for gpu in masks.masked(mask, snapshot.gpus)}
    return bool(asked.outer_uuids) and visible == set(asked.outer_uuids)


def adoption(ticket: Ticket, snapshot: Snapshot) -> Grant | None:
    """A grant for a process that already uses its GPUs, which takes nothing from the queue. None if it uses none.

    Raises Unavailable if it cannot have them all now, because it would otherwise wait behind its own use.
    """
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.eligible]
    unused = [gpu for gpu in gpus if not _is_used_by(gpu, ticket.job.pid)]
    if unused == gpus:
        return None
    taken = [gpu for gpu in unused if gpu.fault or any(is_work(each, gpu, snapshot.policy) for each in gpu.processes)]
    if taken:
        raise Unavailable(f"the process already uses some of its GPUs, but GPU {devices.labels(taken)} is not free.")
    if ticket.parent is None:
        _refuse_conflicts(ticket, snapshot)
    return Grant(ticket.eligible, ticket.weight)


def _is_used_by(gpu: Gpu, pid: int) -> bool:
    return any(pid in processes.ancestry(process.pid) for process in gpu.processes)


def _refuse_conflicts(ticket: Ticket, snapshot: Snapshot) -> None:
    for other in snapshot.tickets.values():
        if set(other.gpus) & set(ticket.eligible) and (other.request.exclusive or ticket.request.exclusive):
            raise Unavailable(f"the process is on a GPU that {explain.job(other)} holds, and they cannot both have it.")


def granted(machine: Machine, ticket: Ticket, grant: Grant, snapshot: Snapshot) -> Ticket:
    """`ticket` as a running job."""
    request = ticket.request
    labels = {gpu.uuid: gpu.label for gpu in snapshot.gpus}
    process = processes.process(ticket.job.pid)
    session = process.session if process else ticket.job.session  # A detached job starts its own while it waits.
    by_uuid = request.ids == "uuid" if request.ids else _index_risk(machine, ticket, snapshot) is not None
    until = guest_until(grant.gpus, ticket, snapshot.reservations, snapshot.now) if ticket.guest else None
    if until is not None:
        request = request._replace(time=min(request.time or math.inf, math.ceil(until - snapshot.now)))
    ends = None
    if request.time is not None:
        ends = snapshot.now + request.time + snapshot.policy.grace
    return ticket._replace(
        request=request,
        state=RUNNING,
        guest=until is not None,
        job=ticket.job._replace(since=processes.ticks(), session=session),
        epoch=system.epoch(),
        eligible=(),
        claim=None,
        gpus=grant.gpus,
        labels=tuple(labels[uuid] for uuid in grant.gpus),
        by_uuid=by_uuid,
        cpus=_cpus(ticket, grant, snapshot) if request.bind_cpus and grant.gpus else (),
        weight=grant.weight,
        started=snapshot.now,
        urgent=grant.urgent,
        protected=grant.protected,
        ends=ends,
    )


def _cpus(ticket: Ticket, grant: Grant, snapshot: Snapshot) -> tuple[int, ...]:
    """The job's share of the caller's CPUs, for --bind-cpus."""
    request, peers = ticket.request, snapshot.gpus
    if ticket.parent in snapshot.tickets:
        peers = [gpu for gpu in peers if gpu.uuid in snapshot.tickets[ticket.parent].gpus]
    elif request.allocation:
        peers = devices.allocated(request.allocation, peers)
    gpus = [gpu for gpu in peers if gpu.uuid in grant.gpus]
    taken = [cpu for other in snapshot.tickets.values() if other.parent == ticket.parent for cpu in other.cpus]
    part = grant.weight / len(grant.gpus) if request.booked else 1.0
    allowed = system.cpus_by_core(ticket.job.pid)
    return tuple(cores.share(gpus, part, [gpu for gpu in peers if not gpu.partitioned], allowed, taken))


def announcement(machine: Machine, ticket: Ticket, asked: LeaseRequest, snapshot: Snapshot) -> Granted:
    """The message that tells the client of its grant."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus and gpu.capacity]
    return Granted(
        ticket.id,
        uuids=ticket.gpus,
        labels=ticket.labels,
        models=tuple(gpu.name for gpu in gpus),
        index_risk=_index_risk(machine, ticket, snapshot),
        memory_fraction=_memory_fraction(ticket, gpus, snapshot),
        time=ticket.request.time,
        notes=_notes(ticket, asked, gpus, snapshot),
        cpus=ticket.cpus,
        ordinals=ticket.ordinals,
    )


def _memory_fraction(ticket: Ticket, gpus: Sequence[Gpu], snapshot: Snapshot) -> float | None:
    """The booked part of the job's largest GPU, since one fraction must serve for all of them."""
    if not gpus:
        return None
    while not ticket.request.booked and ticket.parent in snapshot.tickets:  # A nested job has its parent's booking.
        ticket = snapshot.tickets[ticket.parent]
    largest = max(gpu.capacity for gpu in gpus)
    booking = ticket.request.booking(largest)
    while ticket.parent in snapshot.tickets:
        ticket = snapshot.tickets[ticket.parent]
    total = max(ticket.memory_limits, default=largest)  # Under a hard limit, CUDA gives that as the GPU's size.
    return None if booking is None else round(booking / total, 9)


def _notes(ticket: Ticket, asked: LeaseRequest, gpus: Sequence[Gpu], snapshot: Snapshot) -> tuple[str, ...]:
    notes = []
    out_of_service = [gpu for gpu in snapshot.gpus if gpu.fault]
    if asked.request.gpus is None and not (ticket.request.devices or ticket.request.drained) and out_of_service:
        notes.append(f"GPU {devices.labels(out_of_service)} is out of service, so -g all leaves it out.")
    if ticket.guest:
        notes.append(
            f"pool {ticket.request.pool} is open to you only while it is reserved, so the job must end by then."
        )
    if note := numbering.order_note(ticket.request.mask, snapshot.gpus):
        notes.append(note)
    notes += [f"GPU {gpu.label} {problem}." for gpu in gpus for problem in gpu.health]
    return tuple(notes)


def _index_risk(machine: Machine, ticket: Ticket, snapshot: Snapshot) -> str | None:
    return machine.confinement.index_risk(ticket) or numbering.index_risk(snapshot.gpus)
