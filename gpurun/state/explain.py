"""Plain words for who holds a GPU, why a request waits, and how a job ended."""

import signal
from collections.abc import Sequence

from gpurun.host import users
from gpurun.model import plan as why
from gpurun.model import ticket as cause
from gpurun.model.gpu import GpuProcess
from gpurun.model.plan import Plan, Wait
from gpurun.model.ticket import LINGERING, ORPHANED, Record, Reservation, Ticket
from gpurun.scheduler.gpu_state import GpuState, gpu_states_of_machine, gpu_states_within_job
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, gpu_range, printable, shorten
from gpurun.units import format_duration, format_size

_SHOWN_PER_GPU = 3
IGNORE_HINT = "If a program does no real GPU work, the administrator can list it under ignore_processes."


def job(ticket: Ticket) -> str:
    name = shorten(printable(ticket.request.name), 30)
    return f"job {ticket.id} ({users.name_of(ticket.uid)}" + (f', "{name}")' if name else ")")


def holder_of(held: Reservation) -> str:
    return printable(held.holder or users.name_of(held.uid))


def gpu_states_for(ticket: Ticket, snapshot: Snapshot) -> list[GpuState]:
    """The GPUs that `ticket` could use, as it finds them."""
    everyone = list(snapshot.tickets.values())
    gpu_states = gpu_states_of_machine(snapshot.gpus, everyone, snapshot.policy, snapshot.now, snapshot.reservations)
    if ticket.parent in snapshot.tickets:
        siblings = [other for other in everyone if other.parent == ticket.parent]
        gpu_states = gpu_states_within_job(
            snapshot.tickets[ticket.parent], gpu_states, siblings, snapshot.policy, snapshot.now
        )
    return [gpu_state for uuid, gpu_state in gpu_states.items() if uuid in ticket.eligible]


def holders(ticket: Ticket, gpu_states: Sequence[GpuState], snapshot: Snapshot, plan: Plan) -> tuple[str, ...]:
    """A line for each GPU, or for several that are alike."""
    alike: dict[str, list[str]] = {}
    for gpu_state in gpu_states:
        parts = [_occupant(snapshot.tickets[occupant.id], gpu_state, snapshot) for occupant in gpu_state.occupants]
        parts += map(unmanaged_process, gpu_state.unmanaged_processes)
        if gpu_state.unmanaged and not gpu_state.unmanaged_processes:
            amount = format_size(gpu_state.foreign) if gpu_state.foreign else f"{gpu_state.gpu.utilization}%"
            parts.append(f"{amount} in use by something that cannot be seen from here")
        if len(parts) > _SHOWN_PER_GPU:
            parts[_SHOWN_PER_GPU - 1 :] = [f"and {len(parts) - _SHOWN_PER_GPU + 1} more"]
        if gpu_state.gpu.fault:
            parts.insert(0, printable(gpu_state.gpu.fault))
        parts += [
            reservation(held, snapshot.now) for held in gpu_state.reservations[:1] if held.id not in ticket.reservations
        ]
        claimant = plan.claimed.get(gpu_state.gpu.uuid, (ticket.id,))[0]
        kept = claimant != ticket.id and claimant in snapshot.tickets
        idle = f"idle, kept for {job(snapshot.tickets[claimant])}" if kept else "idle"
        alike.setdefault("; ".join(parts) or idle, []).append(gpu_state.gpu.label)
    lines = [f"GPU {gpu_range(labels)}: {text}" for text, labels in alike.items()]
    if any(process.name for gpu_state in gpu_states for process in gpu_state.unmanaged_processes):
        lines.append(IGNORE_HINT)
    if any(gpu_state.gpu.unfit and gpu_state.gpu.fault for gpu_state in gpu_states):
        lines.append("A faulty GPU gets no jobs until it is repaired. To see how: gpuctl doctor")
    return tuple(lines)


def unmanaged_process(process: GpuProcess) -> str:
    """`pid 9120 (guest2, python), started without gpurun, using 18G`."""
    user = "" if process.uid is None else users.name_of(process.uid)
    who = ", ".join(filter(None, (user, printable(process.name))))
    using = f", using {format_size(process.memory)}" if process.memory else ""
    return f"pid {process.pid}{f' ({who})' if who else ''}, started without gpurun{using}"


def summary(gpu_states: Sequence[GpuState], snapshot: Snapshot) -> str:
    """`lab1 on GPU 0,1; unmanaged work on GPU 2`."""
    where: dict[str, dict[str, None]] = {}
    for gpu_state in gpu_states:
        names = [users.name_of(snapshot.tickets[occupant.id].uid) for occupant in gpu_state.occupants]
        for name in names + ["unmanaged work"] * gpu_state.unmanaged:
            where.setdefault(name, {})[gpu_state.gpu.label] = None
    return "; ".join(f"{name} on GPU {gpu_range(list(labels))}" for name, labels in where.items())


def reservation(held: Reservation, now: float) -> str:
    if held.start > now:
        return f"reserved for {holder_of(held)} in {format_duration(held.start - now)}"
    return f"reserved for {holder_of(held)} for another {format_duration(held.end - now)}"


def _occupant(ticket: Ticket, gpu_state: GpuState, snapshot: Snapshot) -> str:
    notes = [job(ticket)]
    if gpu_state.gpu.uuid not in ticket.gpus:
        notes.append("outside its lease")
    elif (booking := ticket.request.booking(gpu_state.gpu.capacity)) is not None:
        notes.append(f"booked {format_size(booking)}")
    if ticket.state in (LINGERING, ORPHANED):
        notes.append(ticket.state)
    if ticket.ends is not None and ticket.state != ORPHANED:
        notes.append(f"ends within {format_duration(ticket.ends - snapshot.now)}")
    return ", ".join(notes)


def reason(ticket: Ticket, wait: Wait, snapshot: Snapshot) -> str:
    request, policy = ticket.request, snapshot.policy
    if wait.cause == why.PAUSED:
        if ticket.paused == cause.AFTER:
            return f"job {', '.join(map(str, request.after))} must succeed first"
        if ticket.paused == cause.STOPPED:
            return "it is stopped, and others go past until it is resumed"
        return "it cannot read the driver or write the ledger just now"
    if wait.cause == why.JOB_QUOTA:
        return f"each user may run {counted(policy.max_jobs_per_user or 0, 'job')} at once"
    if wait.cause == why.GPU_QUOTA:
        kept = f", and job {wait.behind} has waited long for them" if wait.behind else ""
        return f"each user may hold {counted(policy.max_gpus_per_user or 0, 'GPU')} at once{kept}"
    if wait.cause == why.EVICTING:
        return "jobs that give way to it are being ended"
    if wait.cause == why.CLAIMED:
        first = snapshot.tickets.get(wait.behind or 0)
        return f"the free room is kept for {job(first) if first else 'another job'}, which is ahead in line"
    if wait.cause == why.RESERVED:
        held = next(held for held in snapshot.reservations if held.id == wait.behind)
        return f"the free room is {reservation(held, snapshot.now)}"
    why_not = {
        why.RESTING: ", and others go past while jobs with no end in sight hold the rest",
        why.OUT_OF_REACH: ", as some are out of service, reserved or used outside gpurun",
    }
    return _shortage(ticket) + why_not.get(wait.cause, "")


def _shortage(ticket: Ticket) -> str:
    request = ticket.request
    scope = ""
    if request.devices or request.among:
        scope = f" among {shorten(printable(','.join(request.devices or request.among)), 30)}"
    elif request.allocation and not ticket.parent:
        scope = f" of this {request.allocation.system} job"
    elif request.mask is not None:
        scope = f" within CUDA_VISIBLE_DEVICES={shorten(printable(request.mask), 30)}"
    elif ticket.parent:
        scope = f" of job {ticket.parent}"
    elif request.pool:
        scope = f" in pool {printable(request.pool)}"
    elif request.model or request.min_memory:
        scope = " of that kind"
    one = request.gpus == 1
    subject = f"no GPU{scope}" if one else f"fewer than {request.gpus} GPUs{scope}"
    if request.exclusive:
        return f"{subject} {'is' if one else 'are'} free"
    return f"{subject} {'has' if one else 'have'} room" + (f" for {booking(ticket)}" if request.booked else "")


def booking(ticket: Ticket) -> str:
    fraction = ticket.request.fraction
    return f"{fraction[0]}/{fraction[1]}" if fraction else format_size(ticket.request.memory or 0)


def outcome(record: Record) -> str:
    """`exit 0`, `killed by SIGKILL`, `ended by gpurun: time limit of 30m`."""
    if record.cause == cause.EXITED:
        return status_words(record.status)
    words = {
        cause.LEFT: "left the queue",
        cause.WAIT_TIMEOUT: "gave up waiting",
        cause.LOST: "lost",
        cause.EXPIRED: "reservation ended",
        cause.RELEASED: "reservation released",
    }.get(record.cause, "ended by gpurun")
    return printable(f"{words}: {record.detail}" if record.detail else words) + ", queued again" * record.requeued


def status_words(status: int | None) -> str:
    if status is None:
        return "exit status unknown"
    if status >= 0:
        return f"exit {status}"
    return f"killed by {next((known.name for known in signal.Signals if known == -status), f'signal {-status}')}"
