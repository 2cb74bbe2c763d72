"""Making and releasing reservations."""

import os
import time
from collections.abc import Iterator, Sequence

from gpurun.control.permissions import require_administrator
from gpurun.errors import Unavailable, UsageError
from gpurun.host import system, users
from gpurun.keeper import transitions
from gpurun.ledger import drains, locks, reservations
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation
from gpurun.protocol.messages import LeaseRequest
from gpurun.scheduler.admission import admit
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, gpu_states_of_machine
from gpurun.scheduler.pools import pools_holding
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, printable
from gpurun.units import format_duration


def request_for(
    gpus: int | None, length: float, devices: tuple[str, ...], pool: str | None, model: str | None, name: str
) -> Request:
    return Request(gpus, mode_chosen=True, devices=devices, pool=pool, model=model, time=length, name=name)


def reserve(machine: Machine, request: Request, at: float | None, holder: str | None) -> tuple[Reservation, list[str]]:
    """The reservation, and warnings about what may still be on its GPUs when it begins."""
    length = request.time or 0.0
    _check_allowed(machine, length, at, holder)
    reading = read_once(machine)
    with locks.mutex(machine.folder) as mutex:
        snapshot = machine.snapshot(reading)
        accounting.reap(mutex, machine, snapshot.scan)
        start = time.time() if at is None else at
        warnings: list[str] = []
        if at is None and holder is None:
            gpus = _choose_as_for_a_job(machine, request, snapshot)
        else:
            gpus, warnings = _choose_as_administrator(machine, request, snapshot, start - system.epoch())
        reservation = Reservation(
            id=machine.accounts.next_id(mutex),
            uid=machine.caller.uid,
            gpus=tuple(gpu.uuid for gpu in gpus),
            start=start,
            end=start + length,
            holder=holder,
            name=request.name,
            labels=tuple(gpu.label for gpu in gpus),
        )
        reservations.write(mutex, machine.folder, reservation)
    return reservation, warnings


def _check_allowed(machine: Machine, length: float, at: float | None, holder: str | None) -> None:
    if at is not None or holder is not None:
        require_administrator(machine, "reserve with --at or --for")
    if length > machine.policy.max_reservation and not machine.is_administrator(machine.caller.uid):
        longest = format_duration(machine.policy.max_reservation)
        raise UsageError(f"a reservation may last at most {longest} here (max_reservation). Use -t {longest}.")
    if holder is not None and not users.exists(holder):
        kind = "group" if holder.startswith("@") else "user"
        raise UsageError(f"--for {printable(holder)}: there is no such {kind} here.")


def _choose_as_for_a_job(machine: Machine, request: Request, snapshot: Snapshot) -> list[Gpu]:
    """The GPUs that a job would get now, so that a reservation never passes the queue, a quota or a pool's rules."""
    asked = LeaseRequest(request, os.getpid(), mark=0, arrived=snapshot.now)
    # Unlike a job, it may not use the caller's other reservations, and max_reservation replaces the machine's max_time.
    terms = snapshot._replace(reservations=[], policy=snapshot.policy._replace(max_time=None))
    ticket = transitions.admitted(machine, transitions.new_ticket(machine, asked), asked, terms)
    plan = snapshot.plan(ticket)
    if grant := plan.grants.get(ticket.id):
        return [gpu for gpu in snapshot.gpus if gpu.uuid in grant.gpus]
    reason = explain.reason(ticket, plan.waits[ticket.id], snapshot)
    holders = explain.holders(ticket, explain.gpu_states_for(ticket, snapshot), snapshot, plan)
    raise Unavailable("\n  ".join((f"{reason}.", *holders)))


def _choose_as_administrator(
    machine: Machine, request: Request, snapshot: Snapshot, start: float
) -> tuple[list[Gpu], list[str]]:
    """The GPUs that will be free soonest, whatever the pools' rules and quotas, and warnings. No job is ended."""
    open_pools = tuple(pool._replace(allow=None, mode=None, max_time=None) for pool in snapshot.policy.pools)
    policy = snapshot.policy._replace(pools=open_pools if request.pool else (), max_gpus_per_user=None, max_time=None)
    admission = admit(request, snapshot.gpus, policy, machine.user(machine.caller.uid))
    tickets = list(snapshot.tickets.values())
    states = gpu_states_of_machine(admission.gpus, tickets, policy, snapshot.now, snapshot.reservations).values()
    end, count = start + (request.time or 0), admission.request.gpus or 0
    unreserved = [state for state in states if not _is_reserved(state, start, end)]
    if len(unreserved) < count:
        raise Unavailable(
            f"only {counted(len(unreserved), 'GPU')} of those can be reserved for that time: the rest already are.\n"
            "To see the reservations: gpuctl status"
        )
    chosen = sorted(unreserved, key=lambda state: (bool(state.gpu.fault), _free_at(state, start)))[:count]
    return [state.gpu for state in states if state in chosen], list(_warnings(chosen, snapshot, start))


def _is_reserved(state: GpuState, start: float, end: float) -> bool:
    return any(reservation.start < end and start < reservation.end for reservation in state.reservations)


def _free_at(state: GpuState, start: float) -> float:
    return UNKNOWN if state.unmanaged else max([start, *(occupant.end for occupant in state.occupants)])


def _warnings(chosen: Sequence[GpuState], snapshot: Snapshot, start: float) -> Iterator[str]:
    for state in chosen:
        if state.gpu.fault:
            yield f"GPU {state.gpu.label} {printable(state.gpu.fault)}."
    uuids = [state.gpu.uuid for state in chosen]
    pools = [pool.name for pool in pools_holding(uuids, snapshot.gpus, snapshot.policy)]
    if len(pools) > 1:
        yield f"these GPUs are in the pools {', '.join(pools)}. A job stays within one, and can name it with --pool."
    for state in chosen:
        staying = [occupant for occupant in state.occupants if occupant.end > start and not occupant.yields]
        names = [explain.job(snapshot.tickets[occupant.id]) for occupant in staying]
        if state.unmanaged:
            names.append("unmanaged work")
        if names:
            yield f"GPU {state.gpu.label} may still be in use then, by {', '.join(names)}."


def own_reservations(machine: Machine) -> list[Reservation]:
    """Those that the caller has made for their own use."""
    return [each for each in machine.snapshot(None).reservations if each.uid == machine.caller.uid and not each.holder]


def release(machine: Machine, reservation_ids: Sequence[int]) -> None:
    """End all of these reservations or, if the caller may not end one of them, none."""
    with locks.mutex(machine.folder) as mutex:
        stored = {each.id: each for each in reservations.load(machine.folder, machine.folder.names())}
        for reservation_id in reservation_ids:
            if reservation_id not in stored:
                raise UsageError(f"there is no reservation {reservation_id}.\nTo see them: gpuctl status")
            owner = stored[reservation_id].uid
            if owner != machine.caller.uid:
                require_administrator(machine, f"release {users.name_of(owner)}'s reservation")
        for reservation_id in dict.fromkeys(reservation_ids):
            reservation = stored[reservation_id]
            if machine.folder.writes_for(reservation.uid):
                accounting.end_reservation(mutex, machine, reservation, min(time.time(), reservation.end))
            else:
                drains.save_overrides(mutex, machine.folder, released=[(reservation_id, time.time())])
