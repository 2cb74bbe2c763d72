"""Turning what a client asked into a ticket for the machine as it is now, and a grant into its answer."""

import os
from collections.abc import Iterable

from gpurun.driver import devices, masks
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import cgroups, processes, system, users
from gpurun.ledger.tickets import LAST_ID
from gpurun.model.plan import Grant
from gpurun.model.request import Request
from gpurun.model.settings import User
from gpurun.model.ticket import RUNNING, Job, Ticket
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.scheduler import cores
from gpurun.scheduler.activity import is_work
from gpurun.scheduler.admission import admit, share_of
from gpurun.state import explain
from gpurun.state.snapshot import Snapshot
from gpurun.text import printable


def new_ticket(ask: LeaseRequest, start: int | None = None) -> Ticket:
    """It has a provisional id until it enters the ledger. `start` is that of the process, if it has been pinned."""
    client = processes.process(ask.pid, start)
    if client is None:
        raise GpurunError(f"there is no process {ask.pid}.")
    job = Job(
        system.boot_id(), system.pid_namespace(), ask.pid, client.start, client.session, ask.mark, program=ask.program
    )
    job = job._replace(cgroup="") if users.is_serving() else job
    ticket = Ticket(LAST_ID, users.caller(), ask.request, ask.arrived, job=job, keeper=os.getpid())
    return ticket._replace(epoch=system.epoch(), renumbered=ask.fenced)


def enclosing_lease(ask: LeaseRequest, tickets: Iterable[Ticket]) -> Ticket | None:
    """The lease that the client is in: by its cgroup, its mark or, where `su` has erased that, its environment."""
    holders = [ticket for ticket in tickets if ticket.gpus and not ticket.opaque]
    by_mark = [ticket for ticket in holders if ticket.job.mark == ask.outer_mark]
    if any(ticket.job.cgroup for ticket in holders):
        cgroup = cgroups.of(ask.pid)
        found = [ticket for ticket in reversed(holders) if cgroups.is_within(cgroup, ticket.job.cgroup)]
        # A process that has given up its lease may go back into it, while its workers keep that alive.
        left = [
            ticket for ticket in by_mark if ticket.job.pid == ask.pid and processes.process(ask.pid, ticket.job.start)
        ]
        return next(iter(found + left), None)
    by_id = [ticket for ticket in holders if ticket.id == ask.outer_job and ticket.gpus == ask.outer_uuids]
    return next(iter(by_mark + by_id), None)


def admitted(ticket: Ticket, ask: LeaseRequest, snapshot: Snapshot) -> Ticket:
    """Done again at every look, since GPUs, the policy and the job around this one can all change during a wait."""
    request, policy = ask.request, snapshot.policy
    parent = enclosing_lease(ask, (other for other in snapshot.tickets.values() if other.id < ticket.id))
    if ticket.job.cgroup is not None:
        request = _enforceable(ticket, ask, parent, snapshot)
    if request.mask is not None and _is_inherited(request.mask, ask, snapshot):
        request = request._replace(mask=None)
    named = policy.names_users or any(held.holder for held in snapshot.reservations)
    user = users.user(ticket.uid) if named else User(ticket.uid, "")
    mine = [
        held
        for held in snapshot.reservations
        if (held.uid == user.uid if held.holder is None else user.is_among((held.holder,)))
    ]
    admission = admit(
        request, snapshot.gpus, policy, user, parent, [held for held in mine if held.start <= snapshot.now]
    )
    if request.ids == "index" and (gpus := [gpu for gpu in admission.gpus if gpu.instance is not None]):
        raise UsageError(f"MIG instances ({devices.labels(gpus)}) have no index for CUDA. Leave out --ids index.")
    return ticket._replace(
        request=admission.request,
        parent=parent.id if parent else None,
        eligible=tuple(gpu.uuid for gpu in admission.gpus),
        reservations=tuple(held.id for held in mine),
        share=share_of(user, policy),
        weight=admission.weight,
    )


def _enforceable(ticket: Ticket, ask: LeaseRequest, parent: Ticket | None, snapshot: Snapshot) -> Request:
    """The request, less what it would gain by the client's word alone."""
    request, others = ask.request, (other for other in snapshot.tickets.values() if other.id != ticket.id)
    if (around := enclosing_lease(ask, others)) and around != parent:
        raise UsageError(f"process {ask.pid} has become a part of job {around.id} while it waited.")
    if request.sweep in snapshot.tickets and snapshot.tickets[request.sweep or 0].uid != ticket.uid:
        raise UsageError(f"job {request.sweep} is not yours.")
    if not ask.fenced:
        return request
    if ask.adopt and parent is None:
        raise UsageError(
            "in enforced mode, a process cannot be adopted: that would skip the queue.\nRestart it with gpurun."
        )
    if request.allocation:  # Anybody can set a batch system's variables, so they narrow the choice and waive nothing.
        given = devices.allocated(request.allocation, snapshot.gpus)
        among = [gpu.uuid for gpu in devices.named(request.among, snapshot.gpus) or given if gpu in given]
        if not among:
            raise UsageError(f"{printable(request.allocation.system)} gave this job only GPU {devices.labels(given)}.")
        request = request._replace(allocation=None, among=tuple(among))
    outer = [gpu for gpu in snapshot.gpus if gpu.uuid in (parent.gpus if parent else ask.outer_uuids)]
    if request.mask is not None and outer and not request.mask.startswith(("GPU-", "MIG-")):
        as_seen = [gpu._replace(index=at) for at, gpu in enumerate(outer)]  # Behind the fence, CUDA counts from 0.
        if shown := masks.masked(request.mask, as_seen):
            return request._replace(mask=",".join(gpu.uuid for gpu in shown))
    return request


def _is_inherited(mask: str, ask: LeaseRequest, snapshot: Snapshot) -> bool:
    """Whether gpurun set this mask. Its lease then says what is allowed, and nothing does once that has ended."""
    return bool(ask.outer_uuids) and {gpu.uuid for gpu in masks.masked(mask, snapshot.gpus)} == set(ask.outer_uuids)


def adoption(ticket: Ticket, snapshot: Snapshot) -> Grant | None:
    """A process that is on its GPUs already takes nothing from the queue, so it skips it. Not so another's lease."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.eligible]
    not_yet = [gpu for gpu in gpus if not any(ticket.job.pid in processes.ancestry(p.pid) for p in gpu.processes)]
    if not_yet == gpus:
        return None
    # It would otherwise wait behind itself, so it is now or never for the rest too.
    taken = [gpu for gpu in not_yet if gpu.fault or any(is_work(each, gpu, snapshot.policy) for each in gpu.processes)]
    if taken:
        raise Unavailable(f"the process already uses some of its GPUs, but GPU {devices.labels(taken)} is not free.")
    for other in snapshot.tickets.values() if ticket.parent is None else ():
        if set(other.gpus) & set(ticket.eligible) and (other.request.exclusive or ticket.request.exclusive):
            raise Unavailable(f"the process is on a GPU that {explain.job(other)} holds, and they cannot both have it.")
    return Grant(ticket.eligible, ticket.weight)


def granted(ticket: Ticket, grant: Grant, snapshot: Snapshot) -> Ticket:
    labels = {gpu.uuid: gpu.label for gpu in snapshot.gpus}
    time = ticket.request.time
    session = (processes.process(ticket.job.pid) or ticket.job).session  # A detached job makes its own as it waits.
    return ticket._replace(
        state=RUNNING,
        job=ticket.job._replace(since=processes.ticks(), session=session),
        epoch=system.epoch(),
        eligible=(),
        claim=None,
        gpus=grant.gpus,
        labels=tuple(labels[uuid] for uuid in grant.gpus),
        minors=tuple(
            g.minor
            for g in snapshot.gpus
            if g.uuid in grant.gpus and g.minor is not None and ticket.job.cgroup is not None
        ),
        by_uuid=ticket.request.ids == "uuid"
        or (ticket.request.ids is None and _index_risk(ticket, snapshot) is not None),
        cpus=_cpus(ticket, grant, snapshot) if ticket.request.bind_cpus and grant.gpus else (),
        weight=grant.weight,
        started=snapshot.now,
        urgent=grant.urgent,
        ends=None if time is None or not grant.gpus else snapshot.now + time + snapshot.policy.grace,
    )


def _cpus(ticket: Ticket, grant: Grant, snapshot: Snapshot) -> tuple[int, ...]:
    request, peers = ticket.request, snapshot.gpus
    if ticket.parent in snapshot.tickets:
        peers = [gpu for gpu in peers if gpu.uuid in snapshot.tickets[ticket.parent].gpus]
    elif request.allocation:
        peers = devices.allocated(request.allocation, peers)
    gpus = [gpu for gpu in peers if gpu.uuid in grant.gpus]
    taken = (cpu for other in snapshot.tickets.values() if other.parent == ticket.parent for cpu in other.cpus)
    part = grant.weight / len(grant.gpus) if request.booked else 1.0
    allowed = system.cpus_by_core(ticket.job.pid)
    return tuple(cores.share(gpus, part, [gpu for gpu in peers if not gpu.partitioned], allowed, taken))


def announcement(ticket: Ticket, ask: LeaseRequest, snapshot: Snapshot) -> Granted:
    request = ticket.request
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus and gpu.capacity]
    largest = max((gpu.capacity for gpu in gpus), default=0)  # One fraction must do for every GPU of the job.
    booker = ticket
    while not booker.request.booked and booker.parent in snapshot.tickets:  # A nested call is within its parent's.
        booker = snapshot.tickets[booker.parent]
    booking = booker.request.booking(largest) if largest else None
    notes = []
    if ask.request.gpus is None and not request.devices and (out := [gpu for gpu in snapshot.gpus if gpu.fault]):
        notes.append(f"GPU {devices.labels(out)} is out of service, so -g all leaves it out.")
    if request.mask and request.mask[0].isdigit() and len({gpu.name for gpu in snapshot.gpus if gpu.name}) > 1:
        notes.append("your CUDA_VISIBLE_DEVICES is read in nvidia-smi's order, which may not be CUDA's default one.")
    notes += [f"GPU {gpu.label} {problem}." for gpu in gpus for problem in gpu.health]
    return Granted(
        ticket.id,
        ticket.gpus,
        ticket.labels,
        tuple(gpu.name for gpu in gpus),
        _index_risk(ticket, snapshot),
        None if booking is None else round(booking / largest, 9),
        request.time,
        tuple(notes),
        ticket.cpus,
        ticket.ordinals,
    )


def _index_risk(ticket: Ticket, snapshot: Snapshot) -> str | None:
    if ticket.job.cgroup is not None and ticket.request.allocation:  # Root's keeper may see more GPUs than the job.
        return "a batch system may renumber the GPUs"
    if any(gpu.partitioned for gpu in snapshot.gpus):
        return "a GPU is in MIG mode"
    if any(not gpu.capacity for gpu in snapshot.gpus):
        return "a GPU cannot be read"
    if any(process.name == "nvidia-cuda-mps-server" for gpu in snapshot.gpus for process in gpu.processes):
        return "MPS is running"
    return None
