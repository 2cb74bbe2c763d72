"""Keeping GPUs from the queue: reserving and releasing, draining and resuming."""

import os
import re
import time
from collections.abc import Sequence

from gpurun.admin.overview import read_once
from gpurun.errors import Unavailable, UsageError
from gpurun.host import system, users
from gpurun.keeper import books, drafting, errands, explain
from gpurun.keeper.lookout import Lookout
from gpurun.keeper.machine import Machine, Survey
from gpurun.keeper.protocol import Ask
from gpurun.keeper.visitor import Visitor
from gpurun.ledger import holds, locks
from gpurun.ledger.holds import Drain
from gpurun.model.gpu import Gpu, Reading
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation, Ticket
from gpurun.policy import devices
from gpurun.policy.admission import admit
from gpurun.policy.seats import UNKNOWN, Seat, seat_all
from gpurun.text import counted, printable
from gpurun.units import format_duration

_FULL_UUID = r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def request_for(
    gpus: int | None, length: float, named: tuple[str, ...], pool: str | None, model: str | None, name: str
) -> Request:
    return Request(gpus, mode_chosen=True, devices=named, pool=pool, model=model, time=length, name=name)


def reserve(machine: Machine, request: Request, at: float | None, holder: str | None) -> tuple[Reservation, list[str]]:
    """The reservation, and warnings about what may still be on its GPUs when it begins."""
    if isinstance(machine, Visitor):
        reserved = machine.ask(errands.Reserve(request, at, holder), errands.Reserved)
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
        survey = machine.survey(reading)
        books.tidy(machine, survey.census)
        start = time.time() if at is None else at
        warnings: list[str] = []
        if at is None and holder is None:
            gpus = _as_a_job(request, survey)
        else:
            gpus, warnings = _by_order(request, survey, start - system.epoch())
        uuids, labels = tuple(gpu.uuid for gpu in gpus), tuple(gpu.label for gpu in gpus)
        held = Reservation(machine.accounts.next_id(), uid, uuids, start, start + length, holder, request.name, labels)
        holds.reserve(machine.folder, held)
    return held, warnings


def _as_a_job(request: Request, survey: Survey) -> list[Gpu]:
    """What a job that will not wait would get, so that reserving never jumps the queue, a quota or a pool's rules."""
    ask = Ask(request, os.getpid(), 0, survey.now)
    others = survey._replace(reservations=[])  # Our own reservations are as closed to a new one as anybody's.
    ticket = drafting.admitted(drafting.first_draft(ask), ask, others)
    plan = survey.plan(ticket)
    if grant := plan.grants.get(ticket.id):
        return [gpu for gpu in survey.gpus if gpu.uuid in grant.gpus]
    lines = explain.holders(ticket, explain.seats_for(ticket, survey), survey, plan)
    raise Unavailable("\n  ".join((f"{explain.reason(ticket, plan.waits[ticket.id], survey)}.", *lines)))


def _by_order(request: Request, survey: Survey, start: float) -> tuple[list[Gpu], list[str]]:
    """The administrator's reservation takes the GPUs that will be free soonest, and ends no job."""
    pools = tuple(pool._replace(allow=None, mode=None, max_time=None) for pool in survey.policy.pools)
    policy = survey.policy._replace(pools=pools if request.pool else (), max_gpus_per_user=None)
    admission = admit(request, survey.gpus, policy, users.user(users.caller()))
    seats = seat_all(admission.gpus, list(survey.tickets.values()), policy, survey.now, survey.reservations)
    end, count = start + (request.time or 0), admission.request.gpus or 0
    unreserved = [
        seat for seat in seats.values() if not any(h.start < end and start < h.end for h in seat.reservations)
    ]
    if len(unreserved) < count:
        raise Unavailable(
            f"only {counted(len(unreserved), 'GPU')} of those can be reserved for that time: the rest already are.\n"
            "To see the reservations: gpuctl status"
        )

    def free_at(seat: Seat) -> float:
        return UNKNOWN if seat.unmanaged else max([start, *(tenant.end for tenant in seat.tenants)])

    chosen = sorted(unreserved, key=lambda seat: (bool(seat.gpu.fault), free_at(seat)))[:count]
    warnings = [f"GPU {seat.gpu.label} {printable(seat.gpu.fault)}." for seat in chosen if seat.gpu.fault]
    for seat in chosen:
        staying: list[Ticket] = [survey.tickets[t.id] for t in seat.tenants if t.end > start and not t.yields]
        users_there = [explain.job(ticket) for ticket in staying] + ["unmanaged work"] * seat.unmanaged
        if users_there:
            warnings.append(f"GPU {seat.gpu.label} may still be in use then, by {', '.join(users_there)}.")
    return [seat.gpu for seat in seats.values() if seat in chosen], warnings


def own_reservations(machine: Machine) -> list[Reservation]:
    return [held for held in machine.survey(None).reservations if held.uid == users.caller() and not held.holder]


def release(machine: Machine, numbers: Sequence[int]) -> None:
    """Jobs that run on the GPUs go on as ordinary leases."""
    if isinstance(machine, Visitor):
        machine.ask(errands.Unreserve(tuple(numbers)))
        return
    with locks.mutex(machine.folder):
        stored = {held.id: held for held in holds.reservations(machine.folder, machine.folder.names())}
        for number in numbers:
            if number not in stored:
                raise UsageError(f"there is no reservation {number}.\nTo see them: gpuctl status")
            if stored[number].uid != users.caller():
                _check_administrator(machine, f"release {users.name_of(stored[number].uid)}'s reservation")
        for held in map(stored.__getitem__, dict.fromkeys(numbers)):
            if machine.folder.writes_for(held.uid):
                books.end_reservation(machine, held, min(time.time(), held.end))
            else:
                holds.give_orders(machine.folder, released=[(held.id, time.time())])


def set_drained(machine: Machine, words: Sequence[str], drained: bool, reason: str = "") -> list[str]:
    """Returns the labels of the GPUs. A full UUID need not be of a GPU that is there now."""
    if isinstance(machine, Visitor):
        return list(machine.ask(errands.SetDrained(tuple(words), drained, reason), errands.Drained).labels)
    _check_administrator(machine, "drain and resume GPUs")
    reading = read_once(machine)
    everything = list(words) == ["all"]
    known = {gpu.uuid: gpu.label for gpu in reading.gpus}
    absent = [word for word in words if re.fullmatch(_FULL_UUID, word) and word not in known]
    gpus = reading.gpus if everything else devices.named([word for word in words if word not in absent], reading.gpus)
    if drained and (nameless := [gpu for gpu in gpus if not gpu.identified]) and not everything:
        raise UsageError(
            f"GPU {devices.labels(nameless)} does not tell its UUID, and indices can change at a reboot.\n"
            "Give its full UUID: see gpuctl history --json, or /proc/driver/nvidia/gpus/*/information."
        )
    with locks.mutex(machine.folder):
        standing = holds.orders(machine.folder, machine.folder.names(), machine.is_administrator).drains
        uuids = [gpu.uuid for gpu in gpus if gpu.identified] + absent
        uuids += [
            uuid
            for uuid, drain in standing.items()
            if everything and drain.drained and not drained and uuid not in uuids
        ]
        serial = max((drain.serial for drain in standing.values()), default=0) + 1
        holds.give_orders(machine.folder, [Drain(uuid, serial, drained, reason) for uuid in uuids])
    wake_queue(machine, reading)
    return [known.get(uuid, uuid) for uuid in uuids]


def wake_queue(machine: Machine, reading: Reading) -> None:
    survey = machine.survey(reading)
    Lookout(machine).wake_others(survey, survey.plan(), 0)


def _check_administrator(machine: Machine, action: str) -> None:
    if not machine.is_administrator(users.caller()):
        owner = os.fstat(machine.folder.fd).st_uid
        names = [
            "root",
            *machine.policy.operators,
            *[users.name_of(owner)] * (owner != 0 and machine.is_administrator(owner)),
        ]
        raise UsageError(f"only an administrator may {action}.\nHere that is: {', '.join(names)}.")
