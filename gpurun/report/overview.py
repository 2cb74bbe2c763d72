"""Building the status document, from which `gpuctl status`, `top`, `why` and `metrics` are all drawn."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpurun import __version__
from gpurun.driver import devices, wording
from gpurun.host import system, users
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.listing import CANCEL, HELD, Listing
from gpurun.model.plan import Plan, Wait
from gpurun.model.request import EXCLUSIVE
from gpurun.model.settings import JOB_START
from gpurun.model.ticket import (
    LINGERING,
    ORPHANED,
    RUNNING,
    SAVING,
    SUSPENDED,
    WAITING,
    Job,
    Reservation,
    Ticket,
    queues_again,
)
from gpurun.report import double_bookings, limits, records
from gpurun.report.documents import VERSION, GpuStatus, JobAhead, JobStatus, Status, UnmanagedProcess, Why
from gpurun.report.observer import Observation
from gpurun.report.options import PRIORITY_NAMES
from gpurun.scheduler.gpu_state import GpuState, gpu_states_of_machine
from gpurun.scheduler.job_use import Use, loads_of, use_of
from gpurun.state import bookings, cutoffs, explain, listings
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, gpu_range
from gpurun.units import format_duration, format_size, whole

LeftOut = Counter[tuple[str, str]]  # How many jobs a listing leaves out, by user and state.
_KEEPER_ERROR = "its keeper hit an internal error: see gpuctl doctor --log"


def overview(machine: Machine, observation: Observation, *, limits_of: int | None = None) -> Status:
    """The status of the machine's GPUs, jobs and reservations, with the limits of this uid, or else the caller's."""
    return _status(machine, observation, machine.backlog.all(), limits_of)


def brief(
    machine: Machine, observation: Observation, limit: int, *, limits_of: int | None = None
) -> tuple[Status, LeftOut]:
    """The same with only each user's next `limit` background jobs, which is quick however long the queue is."""
    scan = observation.snapshot.scan
    tickets = (*scan.live.values(), *scan.dead, *scan.unrecorded)
    related = {job_id for ticket in tickets for job_id in (ticket.id, ticket.origin)}
    listed, counts = machine.backlog.first(limit, related)
    left_out = {(users.name_of(uid), HELD if is_held else WAITING): count for (uid, is_held), count in counts.items()}
    return _status(machine, observation, listed, limits_of), Counter(left_out)


def _status(machine: Machine, observation: Observation, backlog: Iterable[Listing], limits_of: int | None) -> Status:
    reading, snapshot = observation
    plan = snapshot.plan()
    tickets = list(snapshot.tickets.values())
    gpu_states = gpu_states_of_machine(snapshot.gpus, tickets, snapshot.policy, snapshot.now, snapshot.reservations)

    def listing_order(ticket: Ticket) -> tuple[bool, int]:
        wait = plan.waits.get(ticket.id)
        return not ticket.has_started and ticket.state == WAITING, wait.place if wait else 0

    jobs = [_reservation(reservation, snapshot) for reservation in snapshot.reservations]
    listed = {each.id: each for each in backlog}
    ticketed = [_job(ticket, snapshot, plan) for ticket in sorted(tickets, key=listing_order)]
    ticketed = [job for job in ticketed if job["state"] != WAITING or not _is_held(listed.get(job["id"]))]
    unticketed = _unticketed(listed, {job["id"] for job in ticketed}, snapshot, first_place=len(plan.waits) + 1)
    jobs += sorted((*ticketed, *unticketed), key=lambda job: {WAITING: 1, HELD: 2}.get(job["state"], 0))
    return {
        "version": VERSION,
        "gpurun": __version__,
        "driver": reading.driver,
        "cuda": reading.cuda,
        "time": _unix_time(snapshot.now),
        "gpus": [_gpu(gpu, gpu_states.get(gpu.uuid), snapshot, plan, machine) for gpu in snapshot.gpus],
        "jobs": jobs,
        "double_bookings": double_bookings.confirmed(machine, observation),
        "limits": limits.status_of(machine.caller.uid if limits_of is None else limits_of, machine, snapshot),
    }


def why(machine: Machine, snapshot: Snapshot, job_id: int) -> Why | None:
    """A job's status, with who holds the GPUs that it could use and who is ahead of it. None if it has ended."""
    # A background job stays in the backlog until its end is recorded, and would seem to wait there.
    if any(each.id == job_id and _is_last_run(each) for each in snapshot.scan.unrecorded):
        return None
    now = _unix_time(snapshot.now)
    ticket = snapshot.tickets.get(job_id)
    if ticket is None:
        for reservation in snapshot.reservations:
            if reservation.id == job_id:
                return {**_reservation(reservation, snapshot), "time": now, "holders": [], "ahead": []}
        listing = machine.backlog.find(job_id)
        return _why_listed(machine, snapshot, listing) if listing else None
    plan = snapshot.plan()
    answer: Why = {**_job(ticket, snapshot, plan), "time": now, "holders": [], "ahead": []}
    if job_id in plan.waits:
        answer["holders"] = list(explain.holders(ticket, explain.gpu_states_for(ticket, snapshot), snapshot, plan))
        answer["ahead"] = _jobs_ahead(ticket, snapshot, plan)
    return answer


def _why_listed(machine: Machine, snapshot: Snapshot, listing: Listing) -> Why:
    """A sweep that has not started has the reason, place and estimate of its first line."""
    answer: Why = {**_listed(listing, snapshot), "time": _unix_time(snapshot.now), "holders": [], "ahead": []}
    lines = [each for each in snapshot.tickets.values() if (each.uid, each.request.sweep) == (listing.uid, listing.id)]
    first = min(lines, key=lambda ticket: ticket.id, default=None)
    if answer["state"] == WAITING and first and first.state == WAITING and (line := why(machine, snapshot, first.id)):
        answer["reason"], answer["place"] = line["reason"], line["place"]
        answer["estimated_start"] = line["estimated_start"]
        answer["holders"], answer["ahead"] = line["holders"], line["ahead"]
    return answer


def _jobs_ahead(ticket: Ticket, snapshot: Snapshot, plan: Plan) -> list[JobAhead]:
    """The waiters that come before `ticket`, and compete with it for a GPU."""
    ahead: list[JobAhead] = []
    for other_id, wait in plan.waits.items():
        if wait.place >= plan.waits[ticket.id].place:
            continue
        other = snapshot.tickets[other_id]
        if other.parent == ticket.parent and not other.paused and set(other.eligible) & set(ticket.eligible):
            ahead.append({"id": other.id, "user": users.name_of(other.uid)})
    return ahead


def _gpu(gpu: Gpu, gpu_state: GpuState | None, snapshot: Snapshot, plan: Plan, machine: Machine) -> GpuStatus:
    outer_jobs = (ticket for ticket in snapshot.tickets.values() if ticket.parent not in snapshot.tickets)
    holders = [ticket for ticket in outer_jobs if gpu.uuid in ticket.gpus]
    state, reason = _gpu_state_and_reason(gpu, gpu_state, holders, snapshot.now)
    unmanaged = gpu_state.unmanaged_processes if gpu_state else ()
    return {
        "index": gpu.index,
        "instance": gpu.instance,
        "label": gpu.label,
        "uuid": gpu.uuid if gpu.identified else None,
        "name": gpu.name or None,
        "state": state,
        "reason": reason,
        "health": list(gpu.health),
        "memory_total": gpu.memory_total,
        "memory_used": gpu.memory_used,
        "memory_booked": sum(ticket.request.booking(gpu.capacity) or 0 for ticket in holders),
        "utilization": gpu.utilization,
        "temperature": gpu.temperature,
        "power": gpu.power,
        "jobs": [ticket.id for ticket in holders],
        "kept_for": plan.claimed[gpu.uuid][0] if gpu.uuid in plan.claimed else None,
        "unmanaged": [_unmanaged_process(process) for process in unmanaged],
        "booking_rule": bookings.rule_on(gpu, snapshot.policy, enforced=machine.folder.root_only),
    }


def _gpu_state_and_reason(
    gpu: Gpu, gpu_state: GpuState | None, holders: list[Ticket], now: float
) -> tuple[str, str | None]:
    if gpu.drained:
        return "drained", gpu.fault
    if gpu.fault or gpu_state is None:
        return "unavailable", gpu.fault or wording.PARTITIONED_REASON
    if any(ticket.request.exclusive for ticket in holders):
        return "exclusive", None
    if holders:
        return "shared", None
    if not gpu_state.idle:
        if gpu_state.unmanaged_processes or gpu_state.occupants:
            return "unmanaged", None
        return "unmanaged", "is in use by something that cannot be seen"
    if any(reservation.start <= now for reservation in gpu_state.reservations):
        return "reserved", None
    return "idle", None


def _unmanaged_process(process: GpuProcess) -> UnmanagedProcess:
    return {
        "pid": process.pid,
        "user": None if process.uid is None else users.name_of(process.uid),
        "name": process.name or None,
        "memory": process.memory,
    }


def _job(ticket: Ticket, snapshot: Snapshot, plan: Plan) -> JobStatus:
    state = SUSPENDED if ticket.is_suspended else ticket.state
    if state == RUNNING and ticket.id in snapshot.scan.closing:
        state = LINGERING
    wait = plan.waits.get(ticket.id)
    use = use_of(ticket, snapshot.gpus, snapshot.tickets.values()) if ticket.gpus else None

    uuids = ticket.eligible if ticket.is_suspended else ticket.gpus
    job = _blank_job(ticket.id, ticket.uid, state, uuids, ticket.labels, snapshot)
    _add_request(job, ticket)
    _add_times(job, ticket, wait, snapshot.now)
    _add_use(job, ticket, use)
    job["booking_rule"] = bookings.rule_for(ticket, snapshot.policy)
    if ticket.gpus:
        loads = loads_of(ticket, snapshot.gpus, snapshot.tickets.values(), snapshot.policy)
        job["utilization"] = [load.utilization for load in loads]

    if state == WAITING:
        notes = [explain.reason(ticket, wait, snapshot) if wait else explain.why_not_started(ticket)]
        if ticket.keeper_failed:
            notes.append(_KEEPER_ERROR)
    elif state == SUSPENDED:
        notes = [explain.suspension(ticket, wait, snapshot)]
    else:
        notes = _state_notes(ticket, state) + _use_notes(ticket, use, snapshot.now)
        if state != ORPHANED and (cutoff := cutoffs.first(ticket, snapshot)):
            notes.append(cutoff.notice(snapshot.now))
    if job["late"]:
        notes.append("late")
    job["reason"] = "; ".join(notes) or None
    return job


def _is_last_run(ticket: Ticket) -> bool:
    """Whether the job has started, and will be neither retried nor requeued."""
    request = ticket.request
    return ticket.has_started and not request.will_retry and not queues_again(request, ticket.ending)


def _is_held(listing: Listing | None) -> bool:
    return listing is not None and listings.hold_of(listing) is not None


def _unticketed(
    listed: Mapping[int, Listing], shown: set[int], snapshot: Snapshot, first_place: int
) -> list[JobStatus]:
    """The background jobs and sweeps that have no live ticket, in the order in which their owners will offer them."""
    ended = (*snapshot.scan.dead, *snapshot.scan.unrecorded)
    over = {ticket.id for ticket in ended if _is_last_run(ticket)}
    left = [each for each in listed.values() if each.id not in shown and each.id not in over and each.order != CANCEL]
    jobs = [_listed(each, snapshot) for each in sorted(left, key=lambda each: (-each.request.promoted, each.id))]
    in_line = (job for job in jobs if job["state"] == WAITING and not listed[job["id"]].is_sweep)
    for place, job in enumerate(in_line, first_place):
        job["place"] = place
    return jobs


def _listed(listing: Listing, snapshot: Snapshot) -> JobStatus:
    state = HELD if _is_held(listing) else RUNNING if listing.started else WAITING
    request = listing.request._replace(gpus=0, mode=EXCLUSIVE, no_gpu=False) if listing.is_sweep else listing.request
    job = _blank_job(listing.id, listing.uid, state, (), (), snapshot)
    ticket = Ticket(listing.id, listing.uid, request, job=listing.process or Job())
    _add_request(job, ticket)
    _add_use(job, ticket, None)
    job["submitted"], job["started"], job["reason"] = listing.submitted, listing.started, listings.reason(listing)
    job["background"], job["lines"], job["hold"] = True, records.lines_of(listing.progress), listings.hold_of(listing)
    job["time_limit"], job["late"] = None if listing.is_sweep else request.time, False
    if request.deadline is not None and listing.boot == system.boot_id():
        job["deadline"], job["late"] = (
            _unix_time(request.deadline),
            snapshot.now + (request.time or 0) > request.deadline,
        )
    return job


def _add_request(job: JobStatus, ticket: Ticket) -> None:
    """Fill in what the job is, and what it asks for."""
    request = ticket.request
    job["name"] = request.name or request.command
    job["command"] = request.command
    if not ticket.opaque and ticket.job.namespace == system.pid_namespace():
        job["pid"] = ticket.job.pid
    job["wants"] = _wants(ticket)
    job["gpu_count"] = len(ticket.gpus) or request.gpus
    job["mode"] = request.mode
    job["pool"] = request.pool
    job["priority"] = PRIORITY_NAMES.get(request.priority)
    job["preemptible"], job["suspendable"] = request.preemptible, request.suspendable
    job["parent"] = ticket.parent
    job["sweep"], job["line"] = request.sweep, request.line
    job["background"] = request.log is not None


def _add_times(job: JobStatus, ticket: Ticket, wait: Wait | None, now: float) -> None:
    """Fill in the job's place in the queue, and when it arrived, starts and ends."""
    request = ticket.request
    if not ticket.opaque:
        job["submitted"] = _unix_time(ticket.submitted)
    if wait:
        job["place"] = wait.place
        job["fits_within"] = wait.fits_within
        if wait.start is not None:
            job["estimated_start"] = _unix_time(wait.start)
    job["time_limit"], job["ran_before"] = request.time, round(ticket.ran_before, 3)
    if ticket.started is not None:
        job["started"] = _unix_time(ticket.started)
        if request.time is not None and job["state"] != ORPHANED:
            job["ends"] = _unix_time(_expected_end(ticket, wait, now))
    job["late"] = False
    if request.deadline is not None:
        job["deadline"] = _unix_time(request.deadline)
        if job["state"] == WAITING:
            job["late"] = _expected_end(ticket, wait, now) > request.deadline
        else:
            job["late"] = now > request.deadline


def _expected_end(ticket: Ticket, wait: Wait | None, now: float) -> float:
    """When the job's time limit runs out. A waiter with no estimated start is taken to start now."""
    estimated_start = wait.start if wait else None
    start = ticket.started or estimated_start or now
    return start + max((ticket.request.time or 0) - ticket.ran_before, 0)


def _add_use(job: JobStatus, ticket: Ticket, use: Use | None) -> None:
    """Fill in what the job has booked, and what it really uses."""
    job["idle"] = ticket.idle_since is not None
    job["busy"], job["gpu_busy"], job["unused"] = ticket.busy, records.busy_by_gpu(ticket), list(ticket.unused)
    if use is None:
        job["memory_booked"] = ticket.request.memory
        job["outgrown"] = False
        job["strayed"] = []
    else:
        job["memory_booked"] = use.booked
        job["memory_used"] = use.memory
        job["outgrown"] = use.outgrown
        job["strayed"] = [gpu.index for gpu in use.strayed]


def _state_notes(ticket: Ticket, state: str) -> list[str]:
    """Notes about the keeper and the ending of a job that has started."""
    notes = []
    if ticket.opaque:
        notes.append("its ticket is deleted, or cannot be read by this version")
    elif state == ORPHANED:
        cause = "failed (see gpuctl doctor --log)" if ticket.keeper_failed else "was killed"
        notes.append(f"its keeper {cause}: no time limit until its owner next runs gpurun")
    elif ticket.keeper_failed:
        notes.append(_KEEPER_ERROR)
    if ticket.hook == JOB_START or ticket.ended:
        notes.append(f"its GPUs are held for the administrator's {ticket.hook} hook")
    elif state == LINGERING:
        notes.append("the command has ended, but other processes remain")
    if ticket.suspension:
        notes.append("being suspended" if ticket.suspension.step == SAVING else "being resumed")
        notes += [ticket.suspension.problem] if ticket.suspension.problem else []
    elif ticket.cannot_suspend:
        notes.append(f"cannot be suspended, because {ticket.cannot_suspend}")
    if ticket.ending:
        notes.append(f"being ended: {ticket.ending.replace('-', ' ')}")
    elif ticket.signalled:
        notes.append("told to save its work")
    return notes


def _use_notes(ticket: Ticket, use: Use | None, now: float) -> list[str]:
    """Notes about a job that is idle, or uses more than it was granted."""
    notes = []
    if ticket.idle_since is not None:
        notes.append(f"idle for {format_duration(now - (ticket.idle_since or now))}")
    if ticket.unused:
        notes.append(f"does not use GPU {gpu_range(list(ticket.unused))}")
    if use and use.outgrown:
        notes.append(f"uses {format_size(use.memory or 0)}, booked {format_size(use.booked or 0)}")
    if use and use.strayed:
        notes.append(f"strayed onto GPU {devices.labels(use.strayed)}")
    return notes


def _wants(ticket: Ticket) -> str:
    request = ticket.request
    if request.no_gpu or request.gpus is None:
        return "no GPU" if request.no_gpu else "all GPUs"
    count = request.gpus
    if request.exclusive:
        return counted(count, "GPU") if count else "sweep"
    part = explain.booking(ticket) if request.booked else "shared"
    return part if count == 1 else f"{count} x {part}"


def _reservation(reservation: Reservation, snapshot: Snapshot) -> JobStatus:
    job = _blank_job(reservation.id, reservation.uid, "reserved", reservation.gpus, reservation.labels, snapshot)
    job["name"] = reservation.name
    job["reason"] = "; ".join((explain.reserved(reservation, snapshot.now), *explain.reservation_terms(reservation)))
    job["every"] = reservation.every
    job["holder"] = reservation.holder or users.name_of(reservation.uid)
    job["gpu_count"] = len(reservation.gpus)
    job["started"] = _unix_time(reservation.start)
    job["ends"] = _unix_time(reservation.end)
    return job


def _blank_job(
    job_id: int, uid: int, state: str, uuids: tuple[str, ...], stored_labels: tuple[str, ...], snapshot: Snapshot
) -> JobStatus:
    """An entry with every key in its printed order, and with only the values that jobs and reservations share."""
    # A GPU that cannot be seen from here keeps the label that it had when it was granted.
    label_of = dict(zip(uuids, stored_labels, strict=False))
    label_of.update((gpu.uuid, gpu.label) for gpu in snapshot.gpus if uuids)
    labels = [label_of.get(uuid, "?") for uuid in uuids]
    return {
        "id": job_id,
        "user": users.name_of(uid),
        "uid": uid,
        "name": "",
        "pid": None,
        "state": state,
        "gpus": [whole(label.partition(":")[0]) for label in labels],
        "labels": labels,
        "uuids": list(uuids),
        "reason": None,
        "command": None,
        "wants": None,
        "gpu_count": None,
        "mode": None,
        "pool": None,
        "priority": None,
        "preemptible": None,
        "parent": None,
        "sweep": None,
        "holder": None,
        "place": None,
        "submitted": None,
        "started": None,
        "time_limit": None,
        "ends": None,
        "estimated_start": None,
        "fits_within": None,
        "deadline": None,
        "late": None,
        "memory_booked": None,
        "memory_used": None,
        "outgrown": None,
        "strayed": None,
        "idle": None,
        "utilization": [],
        "busy": None,
        "gpu_busy": [],
        "unused": [],
        "background": None,
        "line": None,
        "lines": None,
        "hold": None,
        "every": None,
        "booking_rule": None,
        "suspendable": None,
        "ran_before": None,
    }


def _unix_time(boot_time: float) -> float:
    """Convert a time on the boot clock to seconds since the Unix epoch."""
    return round(boot_time + system.epoch(), 3)
