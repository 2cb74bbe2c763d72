"""Turning what a client asked into a ticket for the machine as it is now, and a grant into its answer."""

import os

from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import processes, system, users
from gpurun.keeper import explain
from gpurun.keeper.machine import Survey
from gpurun.keeper.protocol import Ask, Granted
from gpurun.ledger.tickets import LAST_ID
from gpurun.model.plan import Grant
from gpurun.model.settings import User
from gpurun.model.ticket import RUNNING, Job, Ticket
from gpurun.policy import cores, devices
from gpurun.policy.admission import admit, share_of
from gpurun.policy.seats import is_work


def first_draft(ask: Ask) -> Ticket:
    """It has a provisional id until it enters the ledger."""
    client = processes.process(ask.pid)
    if client is None:
        raise GpurunError(f"there is no process {ask.pid}.")
    job = Job(
        system.boot_id(), system.pid_namespace(), ask.pid, client.start, client.session, ask.mark, program=ask.program
    )
    return Ticket(LAST_ID, os.geteuid(), ask.request, ask.arrived, job=job, keeper=os.getpid(), epoch=system.epoch())


def admitted(ticket: Ticket, ask: Ask, survey: Survey) -> Ticket:
    """Done again at every look, since GPUs, the policy and the job around this one can all change during a wait."""
    request, policy = ask.request, survey.policy
    parent = ask.surrounding(other for other in survey.tickets.values() if other.id < ticket.id)
    if request.mask is not None and _is_inherited(request.mask, ask, survey):
        request = request._replace(mask=None)
    named = policy.names_users or any(held.holder for held in survey.reservations)
    user = users.user(ticket.uid) if named else User(ticket.uid, "")
    mine = [
        held
        for held in survey.reservations
        if (held.uid == user.uid if held.holder is None else user.is_among((held.holder,)))
    ]
    admission = admit(request, survey.gpus, policy, user, parent, [held for held in mine if held.start <= survey.now])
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


def _is_inherited(mask: str, ask: Ask, survey: Survey) -> bool:
    """Whether gpurun set this mask. Its lease then says what is allowed, and nothing does once that has ended."""
    return bool(ask.outer_uuids) and {gpu.uuid for gpu in devices.masked(mask, survey.gpus)} == set(ask.outer_uuids)


def adoption(ticket: Ticket, survey: Survey) -> Grant | None:
    """A process that is on its GPUs already takes nothing from the queue, so it skips it. Not so another's lease."""
    gpus = [gpu for gpu in survey.gpus if gpu.uuid in ticket.eligible]
    not_yet = [gpu for gpu in gpus if not any(ticket.job.pid in processes.ancestry(p.pid) for p in gpu.processes)]
    if not_yet == gpus:
        return None
    # It would otherwise wait behind itself, so it is now or never for the rest too.
    if taken := [gpu for gpu in not_yet if gpu.fault or any(is_work(each, survey.policy) for each in gpu.processes)]:
        raise Unavailable(f"the process already uses some of its GPUs, but GPU {devices.labels(taken)} is not free.")
    for other in survey.tickets.values() if ticket.parent is None else ():
        if set(other.gpus) & set(ticket.eligible) and (other.request.exclusive or ticket.request.exclusive):
            raise Unavailable(f"the process is on a GPU that {explain.job(other)} holds, and they cannot both have it.")
    return Grant(ticket.eligible, ticket.weight)


def granted(ticket: Ticket, grant: Grant, survey: Survey) -> Ticket:
    labels = {gpu.uuid: gpu.label for gpu in survey.gpus}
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
        by_uuid=ticket.request.ids == "uuid" or (ticket.request.ids is None and _index_risk(survey) is not None),
        cpus=_cpus(ticket, grant, survey) if ticket.request.bind_cpus and grant.gpus else (),
        weight=grant.weight,
        started=survey.now,
        urgent=grant.urgent,
        ends=None if time is None or not grant.gpus else survey.now + time + survey.policy.grace,
    )


def _cpus(ticket: Ticket, grant: Grant, survey: Survey) -> tuple[int, ...]:
    request, peers = ticket.request, survey.gpus
    if ticket.parent in survey.tickets:
        peers = [gpu for gpu in peers if gpu.uuid in survey.tickets[ticket.parent].gpus]
    elif request.allocation:
        peers = devices.allocated(request.allocation, peers)
    gpus = [gpu for gpu in peers if gpu.uuid in grant.gpus]
    taken = (cpu for other in survey.tickets.values() if other.parent == ticket.parent for cpu in other.cpus)
    part = grant.weight / len(grant.gpus) if request.booked else 1.0
    allowed = system.cpus_by_core(0)  # The caller's, which we have inherited.
    return tuple(cores.share(gpus, part, [gpu for gpu in peers if not gpu.partitioned], allowed, taken))


def announcement(ticket: Ticket, ask: Ask, survey: Survey) -> Granted:
    request = ticket.request
    gpus = [gpu for gpu in survey.gpus if gpu.uuid in ticket.gpus and gpu.capacity]
    largest = max((gpu.capacity for gpu in gpus), default=0)  # One fraction must do for every GPU of the job.
    booker = ticket
    while not booker.request.booked and booker.parent in survey.tickets:  # A nested call is within its parent's.
        booker = survey.tickets[booker.parent]
    booking = booker.request.booking(largest) if largest else None
    notes = []
    if ask.request.gpus is None and not request.devices and (out := [gpu for gpu in survey.gpus if gpu.fault]):
        notes.append(f"GPU {devices.labels(out)} is out of service, so -g all leaves it out.")
    if request.mask and request.mask[0].isdigit() and len({gpu.name for gpu in survey.gpus if gpu.name}) > 1:
        notes.append("your CUDA_VISIBLE_DEVICES is read in nvidia-smi's order, which may not be CUDA's default one.")
    return Granted(
        ticket.id,
        ticket.gpus,
        ticket.labels,
        tuple(gpu.name for gpu in gpus),
        _index_risk(survey),
        None if booking is None else round(booking / largest, 9),
        request.time,
        tuple(notes),
        ticket.cpus,
    )


def _index_risk(survey: Survey) -> str | None:
    if any(gpu.partitioned for gpu in survey.gpus):
        return "a GPU is in MIG mode"
    if any(not gpu.capacity for gpu in survey.gpus):
        return "a GPU cannot be read"
    if any(process.name == "nvidia-cuda-mps-server" for gpu in survey.gpus for process in gpu.processes):
        return "MPS is running"
    return None
