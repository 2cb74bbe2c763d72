"""The machine as `gpuctl status --json` gives it. Every other view is drawn from this."""

from typing import Any

from gpurun.driver import devices
from gpurun.host import system, users
from gpurun.model.gpu import Gpu, Reading
from gpurun.model.plan import Plan
from gpurun.model.request import PRIORITIES
from gpurun.model.ticket import LINGERING, ORPHANED, RUNNING, WAITING, Reservation, Ticket
from gpurun.scheduler.gpu_state import GpuState, gpu_states_of_machine
from gpurun.scheduler.job_use import use_of
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted
from gpurun.units import format_duration, format_size, whole

VERSION = 1
Json = dict[str, Any]


def overview(machine: Machine, reading: Reading) -> Json:
    snapshot = machine.snapshot(reading)
    plan = snapshot.plan()
    tickets = list(snapshot.tickets.values())
    gpu_states = gpu_states_of_machine(snapshot.gpus, tickets, snapshot.policy, snapshot.now, snapshot.reservations)
    tickets.sort(
        key=lambda ticket: (ticket.state == WAITING, plan.waits[ticket.id].place if ticket.id in plan.waits else 0)
    )
    return {
        "version": VERSION,
        "driver": reading.driver,
        "cuda": reading.cuda,
        "time": round(snapshot.now + system.epoch(), 3),
        "gpus": [_gpu(gpu, gpu_states.get(gpu.uuid), snapshot, plan) for gpu in snapshot.gpus],
        "jobs": [
            *(_reservation(held, snapshot) for held in snapshot.reservations),
            *(_job(ticket, snapshot, plan) for ticket in tickets),
        ],
    }


def why(machine: Machine, number: int) -> Json | None:
    """A job's entry, with who holds the GPUs that it could use and who is ahead for them. None if it is not live."""
    snapshot = machine.snapshot(read_once(machine))
    extra: Json = {"time": _time_of_day(snapshot.now), "holders": [], "ahead": []}
    if number not in snapshot.tickets:
        return next((_reservation(held, snapshot) | extra for held in snapshot.reservations if held.id == number), None)
    ticket, plan = snapshot.tickets[number], snapshot.plan()
    if wait := plan.waits.get(number):
        extra["holders"] = explain.holders(ticket, explain.gpu_states_for(ticket, snapshot), snapshot, plan)
        for other in (snapshot.tickets[each] for each, its in plan.waits.items() if its.place < wait.place):
            if other.parent == ticket.parent and not other.paused and set(other.eligible) & set(ticket.eligible):
                extra["ahead"].append({"id": other.id, "user": users.name_of(other.uid)})
    return _job(ticket, snapshot, plan) | extra


def _gpu(gpu: Gpu, gpu_state: GpuState | None, snapshot: Snapshot, plan: Plan) -> Json:
    holders = [
        ticket
        for ticket in snapshot.tickets.values()
        if gpu.uuid in ticket.gpus and ticket.parent not in snapshot.tickets
    ]
    reason = gpu.fault
    if gpu.drained:
        state = "drained"
    elif gpu.fault or gpu_state is None:
        state, reason = "unavailable", gpu.fault or "is in MIG mode: lease its instances"
    elif holders:
        state = "exclusive" if any(ticket.request.exclusive for ticket in holders) else "shared"
    elif not gpu_state.idle:
        state = "unmanaged"
        reason = (
            None
            if gpu_state.unmanaged_processes or gpu_state.occupants
            else "is in use by something that cannot be seen"
        )
    else:
        state = "reserved" if any(held.start <= snapshot.now for held in gpu_state.reservations) else "idle"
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
        "unmanaged": [
            {
                "pid": process.pid,
                "user": None if process.uid is None else users.name_of(process.uid),
                "name": process.name or None,
                "memory": process.memory,
            }
            for process in (gpu_state.unmanaged_processes if gpu_state else ())
        ],
    }


def _job(ticket: Ticket, snapshot: Snapshot, plan: Plan) -> Json:
    request, now = ticket.request, snapshot.now
    wait = plan.waits.get(ticket.id)
    use = use_of(ticket, snapshot.gpus, snapshot.tickets.values()) if ticket.gpus else None
    state = LINGERING if ticket.state == RUNNING and ticket.id in snapshot.scan.closing else ticket.state
    limited = ticket.started is not None and request.time is not None and state != ORPHANED
    finish = (ticket.started or (wait and wait.start) or now) + (request.time or 0)
    late = request.deadline is not None and (finish if state == WAITING else now) > request.deadline

    notes = {
        "cannot be read by this version": ticket.opaque,
        "its keeper was killed: no time limit, ends with its processes": state == ORPHANED and not ticket.opaque,
        "the command has ended, but other processes remain": state == LINGERING,
        f"being ended: {(ticket.ending or '').replace('-', ' ')}": ticket.ending,
        f"idle for {format_duration(now - (ticket.idle_since or now))}": ticket.idle_since is not None,
        f"uses {format_size((use and use.memory) or 0)}, booked {format_size((use and use.booked) or 0)}": use
        and use.outgrown,
        f"strayed onto GPU {devices.labels(use.strayed if use else ())}": use and use.strayed,
        "late": late,
    }
    reason = "; ".join(note for note, applies in notes.items() if applies) or None
    if state == WAITING:
        reason = (explain.reason(ticket, wait, snapshot) if wait else "about to start") + "; late" * late
    return _entry(ticket.id, ticket.uid, state, ticket.gpus, ticket.labels, snapshot) | {
        "name": request.name or request.command,
        "command": request.command,
        "pid": None if ticket.opaque or ticket.job.namespace != system.pid_namespace() else ticket.job.pid,
        "reason": reason,
        "wants": _wants(ticket),
        "gpu_count": len(ticket.gpus) or request.gpus,
        "mode": request.mode,
        "pool": request.pool,
        "priority": next((name for name, level in PRIORITIES.items() if level == request.priority), None),
        "preemptible": request.preemptible,
        "parent": ticket.parent,
        "sweep": request.sweep,
        "place": wait.place if wait else None,
        "submitted": None if ticket.opaque else _time_of_day(ticket.arrived),
        "started": _time_of_day(ticket.started),
        "time_limit": request.time,
        "ends": _time_of_day(finish if limited else None),
        "estimated_start": _time_of_day(wait.start if wait else None),
        "fits_within": wait.fits_within if wait else None,
        "deadline": _time_of_day(request.deadline),
        "late": late,
        "memory_booked": use.booked if use else request.memory,
        "memory_used": use.memory if use else None,
        "outgrown": bool(use and use.outgrown),
        "strayed": [gpu.index for gpu in use.strayed] if use else [],
        "idle": ticket.idle_since is not None,
    }


def _reservation(held: Reservation, snapshot: Snapshot) -> Json:
    return _entry(held.id, held.uid, "reserved", held.gpus, held.labels, snapshot) | {
        "name": held.name,
        "reason": explain.reserved(held, snapshot.now),
        "holder": held.holder or users.name_of(held.uid),
        "gpu_count": len(held.gpus),
        "started": _time_of_day(held.start),
        "ends": _time_of_day(held.end),
    }


def _entry(
    number: int, uid: int, state: str, uuids: tuple[str, ...], then: tuple[str, ...], snapshot: Snapshot
) -> Json:
    """The keys of every job, whatever its kind. A GPU that we cannot see goes by its label at the grant."""
    known = dict(zip(uuids, then, strict=False)) | {gpu.uuid: gpu.label for gpu in snapshot.gpus}
    labels = [known.get(uuid, "?") for uuid in uuids]
    indices = [label.partition(":")[0] for label in labels]
    return {
        "id": number,
        "user": users.name_of(uid),
        "uid": uid,
        "name": "",
        "pid": None,
        "state": state,
        "gpus": [whole(index) for index in indices],
        "labels": labels,
        "uuids": list(uuids),
        "reason": None,
    } | dict.fromkeys(_OPTIONAL)


_OPTIONAL = (
    *("command", "wants", "gpu_count", "mode", "pool", "priority", "preemptible", "parent", "sweep", "holder", "place"),
    *("submitted", "started", "time_limit", "ends", "estimated_start", "fits_within", "deadline", "late"),
    *("memory_booked", "memory_used", "outgrown", "strayed", "idle"),
)


def _wants(ticket: Ticket) -> str:
    request = ticket.request
    count = request.gpus or 0
    if request.exclusive:
        return counted(count, "GPU") if count else "sweep"
    part = explain.booking(ticket) if request.booked else "shared"
    return part if count == 1 else f"{count} x {part}"


def _time_of_day(moment: float | None) -> float | None:
    return None if moment is None else round(moment + system.epoch(), 3)
