"""Keeping GPUs from the queue: reserving and releasing, draining and resuming."""

import os
import time
from collections.abc import Sequence

from gpurun.client.root_queue import Visitor
from gpurun.errors import Unavailable, UsageError
from gpurun.host import system, users
from gpurun.keeper import transitions
from gpurun.ledger import drains, locks, reservations
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation, Ticket
from gpurun.protocol import root_calls
from gpurun.protocol.messages import LeaseRequest
from gpurun.scheduler.admission import admit
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, gpu_states_of_machine
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, printable
from gpurun.units import format_duration


def request_for(
    gpus: int | None, length: float, named: tuple[str, ...], pool: str | None, model: str | None, name: str
) -> Request:
    return Request(gpus, mode_chosen=True, devices=named, pool=pool, model=model, time=length, name=name)


def reserve(machine: Machine, request: Request, at: float | None, holder: str | None) -> tuple[Reservation, list[str]]:
    """The reservation, and warnings about what may still be on its GPUs when it begins."""
    if isinstance(machine, Visitor):
        reserved = machine.ask(root_calls.Reserve(request, at, holder), root_calls.Reserved)
        return reserved.reservation, list(reserved.warnings)
    uid, length = users.caller(), request.time or 0.0
    if at is not None or holder is not None:
        _check_administrator(machine, "reserve with --at or --for")
    if length > machine.policy.max_reservation and not machine.is_administrator(uid):
        longest = format_duration(machine.policy.max_reservation)
        raise UsageError(f"a reservation may last at most {longest} here (max_reservation). Use -t {longest}.")
    if holder is not None and not users.exists(holder):
        raise UsageError(
            f"--for {printable(holder)}: there is no such {'group' if holder[:1] == '@' else 'user'} here."
        )
    reading = read_once(machine)
    with locks.mutex(machine.folder):
        snapshot = machine.snapshot(reading)
        accounting.reap(machine, snapshot.scan)
        start = time.time() if at is None else at
        warnings: list[str] = []
        if at is None and holder is None:
            gpus = _as_a_job(request, snapshot)
        else:
            gpus, warnings = _by_order(request, snapshot, start - system.epoch())
        uuids, labels = tuple(gpu.uuid for gpu in gpus), tuple(gpu.label for gpu in gpus)
        held = Reservation(machine.accounts.next_id(), uid, uuids, start, start + length, holder, request.name, labels)
        reservations.write(machine.folder, held)
    return held, warnings


def _as_a_job(request: Request, snapshot: Snapshot) -> list[Gpu]:
    """What a job that will not wait would get, so that reserving never jumps the queue, a quota or a pool's rules."""
    ask = LeaseRequest(request, os.getpid(), 0, snapshot.now)
    others = snapshot._replace(reservations=[])  # Our own reservations are as closed to a new one as anybody's.
    ticket = transitions.admitted(transitions.new_ticket(ask), ask, others)
    plan = snapshot.plan(ticket)
    if grant := plan.grants.get(ticket.id):
        return [gpu for gpu in snapshot.gpus if gpu.uuid in grant.gpus]
    lines = explain.holders(ticket, explain.gpu_states_for(ticket, snapshot), snapshot, plan)
    raise Unavailable("\n  ".join((f"{explain.reason(ticket, plan.waits[ticket.id], snapshot)}.", *lines)))


def _by_order(request: Request, snapshot: Snapshot, start: float) -> tuple[list[Gpu], list[str]]:
    """The administrator's reservation takes the GPUs that will be free soonest, and ends no job."""
    pools = tuple(pool._replace(allow=None, mode=None, max_time=None) for pool in snapshot.policy.pools)
    policy = snapshot.policy._replace(pools=pools if request.pool else (), max_gpus_per_user=None)
    admission = admit(request, snapshot.gpus, policy, users.user(users.caller()))
    gpu_states = gpu_states_of_machine(
        admission.gpus, list(snapshot.tickets.values()), policy, snapshot.now, snapshot.reservations
    )
    end, count = start + (request.time or 0), admission.request.gpus or 0
    unreserved = [
        gpu_state
        for gpu_state in gpu_states.values()
        if not any(h.start < end and start < h.end for h in gpu_state.reservations)
    ]
    if len(unreserved) < count:
        raise Unavailable(
            f"only {counted(len(unreserved), 'GPU')} of those can be reserved for that time: the rest already are.\n"
            "To see the reservations: gpuctl status"
        )

    def free_at(gpu_state: GpuState) -> float:
        return UNKNOWN if gpu_state.unmanaged else max([start, *(occupant.end for occupant in gpu_state.occupants)])

    chosen = sorted(unreserved, key=lambda gpu_state: (bool(gpu_state.gpu.fault), free_at(gpu_state)))[:count]
    warnings = [
        f"GPU {gpu_state.gpu.label} {printable(gpu_state.gpu.fault)}." for gpu_state in chosen if gpu_state.gpu.fault
    ]
    for gpu_state in chosen:
        staying: list[Ticket] = [snapshot.tickets[t.id] for t in gpu_state.occupants if t.end > start and not t.yields]
        users_there = [explain.job(ticket) for ticket in staying] + ["unmanaged work"] * gpu_state.unmanaged
        if users_there:
            warnings.append(f"GPU {gpu_state.gpu.label} may still be in use then, by {', '.join(users_there)}.")
    return [gpu_state.gpu for gpu_state in gpu_states.values() if gpu_state in chosen], warnings


def own_reservations(machine: Machine) -> list[Reservation]:
    return [held for held in machine.snapshot(None).reservations if held.uid == users.caller() and not held.holder]


def release(machine: Machine, numbers: Sequence[int]) -> None:
    """Jobs that run on the GPUs go on as ordinary leases."""
    if isinstance(machine, Visitor):
        machine.ask(root_calls.Unreserve(tuple(numbers)))
        return
    with locks.mutex(machine.folder):
        stored = {held.id: held for held in reservations.load(machine.folder, machine.folder.names())}
        for number in numbers:
            if number not in stored:
                raise UsageError(f"there is no reservation {number}.\nTo see them: gpuctl status")
            if stored[number].uid != users.caller():
                _check_administrator(machine, f"release {users.name_of(stored[number].uid)}'s reservation")
        for held in map(stored.__getitem__, dict.fromkeys(numbers)):
            if machine.folder.writes_for(held.uid):
                accounting.end_reservation(machine, held, min(time.time(), held.end))
            else:
                drains.save_overrides(machine.folder, released=[(held.id, time.time())])


def _check_administrator(machine: Machine, action: str) -> None:
    if not machine.is_administrator(users.caller()):
        owner = os.fstat(machine.folder.fd).st_uid
        names = [
            "root",
            *machine.policy.operators,
            *[users.name_of(owner)] * (owner != 0 and machine.is_administrator(owner)),
        ]
        raise UsageError(f"only an administrator may {action}.\nHere that is: {', '.join(names)}.")
