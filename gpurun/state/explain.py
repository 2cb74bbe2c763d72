"""Sentences that say who holds a GPU, and why a request waits."""

import time
from collections.abc import Sequence

from gpurun.driver.variables import MASK
from gpurun.host import processes, users
from gpurun.model import plan as why
from gpurun.model import ticket as causes
from gpurun.model.gpu import GpuProcess
from gpurun.model.plan import Plan, Wait
from gpurun.model.settings import Limits, Policy
from gpurun.model.ticket import LINGERING, ORPHANED, Reservation, Ticket
from gpurun.scheduler import limits
from gpurun.scheduler.gpu_state import GpuState, Occupant, gpu_states_of_machine, gpu_states_within_job, max_hold_time
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, gpu_range, printable, shorten
from gpurun.units import format_duration, format_size

IGNORE_HINT = "If a program does no real GPU work, the administrator can list it under ignore_processes."
_SHOWN_PER_GPU = 3
ABOUT_TO_START = "about to start"
_STOPPED = "it is stopped, and others go past until it is resumed"
_SHORTAGE_DETAILS = {
    why.RESTING: ", and other jobs may start first while long-running jobs hold the rest",
    why.OUT_OF_REACH: ", as some are out of service, reserved or used outside gpurun",
}


def job(ticket: Ticket) -> str:
    """For example: `job 41 (lab1, "resnet")`."""
    name, user = shorten(printable(ticket.request.name), 30), users.name_of(ticket.uid)
    return f'job {ticket.id} ({user}, "{name}")' if name else f"job {ticket.id} ({user})"


def holder_of(reservation: Reservation) -> str:
    return printable(reservation.holder or users.name_of(reservation.uid))


def reserved(reservation: Reservation, now: float) -> str:
    """For example: `reserved for lab1 for another 2h`."""
    if reservation.start > now:
        return f"reserved for {holder_of(reservation)} in {format_duration(reservation.start - now)}"
    return f"reserved for {holder_of(reservation)} for another {format_duration(reservation.end - now)}"


def reservation_terms(reservation: Reservation) -> list[str]:
    """For example: `repeats every 7d, 12 more times` and `ends other jobs when it begins`."""
    notes = []
    if reservation.every is not None and reservation.occurrences != 1:
        more = "" if reservation.occurrences is None else f", {counted(reservation.occurrences - 1, 'more time')}"
        notes.append(f"repeats every {format_duration(reservation.every)}{more}")
    if reservation.ends_jobs:
        notes.append("ends other jobs when it begins")
    return notes


def budget(ticket: Ticket) -> str:
    """For example: `ann's budget of 20 GPU-hours a week`."""
    hours = (ticket.limits or Limits()).gpu_hours_per_week or 0
    return f"{users.name_of(ticket.uid)}'s budget of {hours:g} GPU-hour{'' if hours == 1 else 's'} a week"


def unmanaged_process(process: GpuProcess) -> str:
    """For example: `pid 9120 (guest2, python), started without gpurun, using 18G`."""
    user = "" if process.uid is None else users.name_of(process.uid)
    details = ", ".join(part for part in (user, printable(process.name)) if part)
    text = f"pid {process.pid} ({details})" if details else f"pid {process.pid}"
    text += ", started without gpurun"
    if process.memory:
        text += f", using {format_size(process.memory)}"
    return text


def gpu_states_for(ticket: Ticket, snapshot: Snapshot) -> list[GpuState]:
    """The state of each GPU that `ticket` could use. For a nested job, that is the state within the outer job."""
    everyone = list(snapshot.tickets.values())
    states = gpu_states_of_machine(snapshot.gpus, everyone, snapshot.policy, snapshot.now, snapshot.reservations)
    if ticket.parent in snapshot.tickets:
        siblings = [other for other in everyone if other.parent == ticket.parent]
        states = gpu_states_within_job(snapshot.tickets[ticket.parent], states, siblings, snapshot.policy, snapshot.now)
    return [state for uuid, state in states.items() if uuid in ticket.eligible]


def holders(ticket: Ticket, states: Sequence[GpuState], snapshot: Snapshot, plan: Plan) -> tuple[str, ...]:
    """Lines that say what is on each GPU. GPUs with the same description share a line."""
    labels_by_text: dict[str, list[str]] = {}
    for state in states:
        text = _describe_use(ticket, state, snapshot) or _describe_idle(ticket, state, snapshot, plan)
        labels_by_text.setdefault(text, []).append(state.gpu.label)
    lines = [f"GPU {gpu_range(labels)}: {text}" for text, labels in labels_by_text.items()]
    if any(process.name for state in states for process in state.unmanaged_processes):
        lines.append(IGNORE_HINT)
    if any(state.gpu.unfit and state.gpu.fault for state in states):
        lines.append("A faulty GPU gets no jobs until it is repaired. To see how: gpuctl doctor")
    return tuple(lines)


def _describe_use(ticket: Ticket, state: GpuState, snapshot: Snapshot) -> str:
    parts = [_describe_occupant(occupant, state, snapshot) for occupant in state.occupants]
    parts += map(unmanaged_process, state.unmanaged_processes)
    if state.unmanaged and not state.unmanaged_processes:
        amount = format_size(state.unmanaged_memory) if state.unmanaged_memory else f"{state.gpu.utilization}%"
        parts.append(f"{amount} in use by something that cannot be seen from here")
    if len(parts) > _SHOWN_PER_GPU:
        shown = _SHOWN_PER_GPU - 1
        parts = [*parts[:shown], f"and {len(parts) - shown} more"]
    if state.gpu.fault:
        parts.insert(0, printable(state.gpu.fault))
    if state.reservations and state.reservations[0].id not in ticket.reservations:
        parts.append(reserved(state.reservations[0], snapshot.now))
    return "; ".join(parts)


def _describe_idle(ticket: Ticket, state: GpuState, snapshot: Snapshot, plan: Plan) -> str:
    if state.gpu.uuid in plan.claimed:
        claimant, _ = plan.claimed[state.gpu.uuid]
        if claimant != ticket.id and claimant in snapshot.tickets:
            return f"idle, kept for {job(snapshot.tickets[claimant])}"
    for job_id, grant in plan.grants.items():
        if state.gpu.uuid in grant.gpus and job_id != ticket.id and job_id in snapshot.tickets:
            return f"about to go to {job(snapshot.tickets[job_id])}"
    return "idle"


def _describe_occupant(occupant: Occupant, state: GpuState, snapshot: Snapshot) -> str:
    ticket = snapshot.tickets[occupant.id]
    notes = [job(ticket)]
    if state.gpu.uuid not in ticket.gpus:
        notes.append("outside its lease")
    elif (booked := ticket.request.booking(state.gpu.capacity)) is not None:
        overrun = f" but uses {format_size(occupant.size)}" if occupant.size > booked else ""
        notes.append(f"booked {format_size(booked)}{overrun}")
    elif not occupant.exclusive and occupant.size > state.size_of(ticket.request):
        notes.append(f"uses {format_size(occupant.size)}")
    if ticket.state in (LINGERING, ORPHANED):
        notes.append(ticket.state)
    if ticket.cannot_suspend:
        notes.append(f"not suspended because {printable(ticket.cannot_suspend)}")
    if ticket.ends is not None and ticket.state != ORPHANED:
        notes.append(f"ends within {format_duration(ticket.ends - snapshot.now)}")
    return ", ".join(notes)


def summary(states: Sequence[GpuState], snapshot: Snapshot) -> str:
    """For example: `lab1 on GPU 0,1; unmanaged work on GPU 2`."""
    labels_by_user: dict[str, list[str]] = {}
    for state in states:
        names = [users.name_of(snapshot.tickets[occupant.id].uid) for occupant in state.occupants]
        if state.unmanaged:
            names.append("unmanaged work")
        for name in dict.fromkeys(names):
            labels_by_user.setdefault(name, []).append(state.gpu.label)
    return "; ".join(f"{name} on GPU {gpu_range(labels)}" for name, labels in labels_by_user.items())


def reason(ticket: Ticket, wait: Wait, snapshot: Snapshot) -> str:
    """Why a request waits, worded to follow "because"."""
    text = _cause(ticket, wait, snapshot)
    return text if ticket.may_jump else f"{text} (its deadline moves it up only for users listed under deadlines)"


def _cause(ticket: Ticket, wait: Wait, snapshot: Snapshot) -> str:
    match wait.cause:
        case why.PAUSED:
            return _why_paused(ticket, snapshot)
        case why.JOB_QUOTA | why.GPU_QUOTA | why.GROUP_QUOTA:
            return _over_quota(ticket, wait, snapshot.policy)
        case why.EVICTING:
            return "jobs that give way to it are being ended or suspended"
        case why.CLAIMED:
            claimant = snapshot.tickets.get(wait.behind or 0)
            holder = job(claimant) if claimant else "another job"
            return f"the free capacity is kept for {holder}, which is ahead in line"
        case why.RESERVED:
            reservation = next(each for each in snapshot.reservations if each.id == wait.behind)
            text = f"the free capacity is {reserved(reservation, snapshot.now)}"
            if reservation.next_gap(ticket, max_hold_time(ticket.request, snapshot.policy)) > reservation.end:
                return f"{text}, and the job is too long to fit between that reservation's occurrences"
            return text
    return _shortage(ticket) + _SHORTAGE_DETAILS.get(wait.cause, "")


def suspension(ticket: Ticket, wait: Wait | None, snapshot: Snapshot) -> str:
    """Why a suspended job does not resume yet."""
    assert ticket.suspension is not None
    held_by, problem = ticket.suspension.held_by, ticket.suspension.problem
    if ticket.id in snapshot.scan.keeperless:
        return "its keeper was killed: it gets another at its owner's next gpurun, or gpuctl status"
    if held_by is not None and not ticket.ending:
        return f"held by {users.name_of(held_by)}; to resume it: gpuctl release {ticket.id}"
    if ticket.paused == causes.HELD:
        return "being ended"
    if ticket.paused == causes.MAKING_WAY:
        return f"lets job {ticket.suspension.for_job} go first"
    if wait is None:
        return "about to resume"
    if ticket.paused == causes.TROUBLE and problem:
        return f"cannot resume yet, because {printable(problem)}"
    return f"waits because {_cause(ticket, wait, snapshot)}"


def _over_quota(ticket: Ticket, wait: Wait, policy: Policy) -> str:
    terms = limits.of_ticket(ticket, policy)
    who = users.name_of(ticket.uid) if ticket.limits else "each user"
    if wait.cause == why.JOB_QUOTA:
        return f"{who} may run {counted(terms.max_jobs or 0, 'job')} at once"
    text = f"{who} may hold {counted(terms.max_gpus or 0, 'GPU')} at once"
    if wait.cause == why.GROUP_QUOTA:
        text = f"{printable(terms.group or '')} together may hold {counted(terms.group_max_gpus or 0, 'GPU')} at once"
    if ticket.request.booked and not wait.behind and policy.max_shared > 1:
        return f"{text}, and a booking counts as what the job uses, and as at least 1/{policy.max_shared} GPU"
    return f"{text}, and job {wait.behind} has waited long for them" if wait.behind else text


def why_not_started(ticket: Ticket) -> str:
    """The reason of a waiter that could start now. Without a keeper, its ticket does not say that it is stopped."""
    process = None if ticket.hidden else processes.process(ticket.job.pid, ticket.job.start)
    return _STOPPED if process and process.stopped else ABOUT_TO_START


def _why_paused(ticket: Ticket, snapshot: Snapshot) -> str:
    if ticket.paused == causes.BUDGET:
        renewal = f" for the next {format_duration(snapshot.week.end - snapshot.now)}" if snapshot.week else ""
        return f"{budget(ticket)} is used up, so only jobs with --preemptible run{renewal}"
    if ticket.paused == causes.AFTER:
        return dependencies(ticket.request.after, ticket.request.after_any)
    if ticket.paused == causes.BEGIN:
        return not_before((ticket.request.begin or 0) + ticket.epoch)
    if ticket.paused == causes.STOPPED:
        return _STOPPED
    return "it cannot read the driver or write the ledger just now"


def sweep_progress(done: int, failed: int, unfinished: int) -> str:
    return f"{done} done, {failed} failed, {unfinished} left"


def dependencies(after: Sequence[int], after_any: Sequence[int]) -> str:
    """For example: `job 41 must succeed first`."""
    kinds = (("succeed", after), ("end", after_any))
    parts = [f"job {shorten(', '.join(map(str, ids)), 200)} must {verb}" for verb, ids in kinds if ids]
    return f"{' and '.join(parts)} first"


def no_such_dependency(job_id: int) -> str:
    return f"--after {job_id}: there is no such job.\nTo see the ids: gpuctl status, gpuctl history"


def not_before(begin: float) -> str:
    """`begin` is in seconds since the epoch."""
    return f"it may not begin for another {format_duration(max(begin - time.time(), 1))}"


def _shortage(ticket: Ticket) -> str:
    request = ticket.request
    if ticket.is_suspended:
        return f"GPU {gpu_range(list(ticket.labels))} is in use"
    if request.gpus == 1:
        subject, is_free, has_room = f"no GPU{_scope(ticket)}", "is free", "has room"
    else:
        subject, is_free, has_room = f"fewer than {request.gpus} GPUs{_scope(ticket)}", "are free", "have room"
    if request.exclusive:
        return f"{subject} {is_free}"
    if request.booked:
        return f"{subject} {has_room} for {booking(ticket)}"
    return f"{subject} {has_room}"


def _scope(ticket: Ticket) -> str:
    """What limits the request's choice of GPUs, worded to follow "no GPU"."""
    request = ticket.request
    if request.drained and not request.devices:
        return " among the drained ones"
    if request.devices or request.among:
        return f" among {shorten(printable(','.join(request.devices or request.among)), 30)}"
    if request.allocation and not ticket.parent:
        return f" of this {request.allocation.system} job"
    if request.mask is not None:
        return f" within {MASK}={shorten(printable(request.mask), 30)}"
    if ticket.parent:
        return f" of job {ticket.parent}"
    if request.pool:
        return f" in pool {printable(request.pool)}"
    if request.model or request.min_memory:
        return " of that kind"
    return ""


def booking(ticket: Ticket) -> str:
    """For example: `1/3` or `10G`."""
    fraction = ticket.request.fraction
    return f"{fraction[0]}/{fraction[1]}" if fraction else format_size(ticket.request.memory or 0)
