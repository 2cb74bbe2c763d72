"""Making and releasing reservations."""

import time
from collections.abc import Sequence

from gpurun.control import auditing, placing_reservations
from gpurun.control.permissions import require_administrator
from gpurun.errors import UsageError
from gpurun.host import users
from gpurun.ledger import drains, locks, recurrence, reservations, sockets
from gpurun.model.request import Request, ReservationOptions
from gpurun.model.settings import Limits
from gpurun.model.ticket import Reservation
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.text import printable
from gpurun.units import format_duration


def request_for(
    gpus: int | None, length: float, devices: tuple[str, ...], pool: str | None, model: str | None, name: str
) -> Request:
    return Request(gpus, mode_chosen=True, devices=devices, pool=pool, model=model, time=length, name=name)


def reserve(machine: Machine, request: Request, options: ReservationOptions) -> tuple[Reservation, list[str]]:
    """The reservation, and warnings about what may still be on its GPUs when it begins."""
    length = request.time or 0.0
    _check_allowed(machine, length, options)
    reading = read_once(machine)
    with locks.mutex(machine.folder) as mutex:
        snapshot = machine.snapshot(reading)
        accounting.reap(mutex, machine, snapshot.scan)
        reservation = _without_gpus(machine, request, options)
        warnings: list[str] = []
        if options.needs_administrator:
            gpus, warnings = placing_reservations.as_administrator(machine, request, snapshot, reservation)
        else:
            gpus = placing_reservations.as_for_a_job(machine, request, snapshot)
        reservation = reservation._replace(
            id=machine.accounts.next_id(mutex),
            gpus=tuple(gpu.uuid for gpu in gpus),
            labels=tuple(gpu.label for gpu in gpus),
        )
        reservations.write(mutex, machine.folder, reservation)
    _record(machine, "reserve", reservation, options.reason)
    for ticket in snapshot.scan.holders:
        if reservation.ends_jobs and not set(ticket.gpus).isdisjoint(reservation.gpus):
            sockets.wake(machine.folder, ticket.id)  # Its keeper gives notice, and ends it when the time has come.
    return reservation, warnings


def _check_allowed(machine: Machine, length: float, options: ReservationOptions) -> None:
    uid, holder = machine.caller.uid, options.holder
    if options.needs_administrator:
        require_administrator(machine, "reserve with --at, --for, --every or --end-jobs")
    if not machine.is_administrator(uid):
        if length > machine.policy.max_reservation:
            longest = format_duration(machine.policy.max_reservation)
            raise UsageError(f"a reservation may last at most {longest} here (max_reservation). Use -t {longest}.")
        if (machine.limits_of(uid) or Limits()).gpu_hours_per_week is not None:
            raise UsageError("a user who has a weekly budget cannot reserve GPUs.\nAsk an administrator to do it.")
    if holder is not None and not users.exists(holder):
        kind = "group" if holder.startswith("@") else "user"
        hint = f"\nFor the group, write @{printable(holder)}" if users.exists(f"@{holder}") else ""
        raise UsageError(f"--for {printable(holder)}: there is no such {kind} here.{hint}")
    if options.every is None and options.until is not None:
        raise UsageError("--until is for a reservation that repeats.\nAdd --every 1w, or give the length with -t.")
    if options.every is not None and options.every < max(length, reservations.MIN_PERIOD):
        shortest = format_duration(max(length, reservations.MIN_PERIOD))
        raise UsageError(f"--every must be at least {shortest}, or the reservation would overlap itself.")


def _without_gpus(machine: Machine, request: Request, options: ReservationOptions) -> Reservation:
    """The reservation before it has an id and GPUs. One that repeats has a holder, so that it is charged to nobody."""
    uid, start = machine.caller.uid, time.time() if options.at is None else options.at
    if start >= reservations.MAX_TIME or (options.until or 0) >= reservations.MAX_TIME:
        raise UsageError("that date is too far ahead.\nFor a reservation with no end, leave out --until.")
    reservation = Reservation(
        id=0,
        uid=uid,
        gpus=(),
        start=start,
        end=start + (request.time or 0.0),
        holder=options.holder or (users.name_of(uid) if options.every else None),
        name=request.name,
        every=options.every,
        ends_jobs=options.ends_jobs,
        group=None if options.needs_administrator else (machine.limits_of(uid) or Limits()).group,
    )
    if options.until is None:
        return reservation
    if options.until <= start:
        raise UsageError("--until is not after the first time that the reservation begins.\nGive a later one.")
    return reservation._replace(occurrences=recurrence.count_before(reservation, options.until))


def own_reservations(machine: Machine) -> list[Reservation]:
    """Those that the caller has made for their own use."""
    return [each for each in machine.snapshot(None).reservations if each.uid == machine.caller.uid and not each.holder]


def release(machine: Machine, reservation_ids: Sequence[int], reason: str) -> None:
    """End all of these reservations or, if the caller may not end one of them, none."""
    with locks.mutex(machine.folder) as mutex:
        stored = {each.id: each for each in reservations.load(machine.folder, machine.folder.names())}
        for reservation_id in reservation_ids:
            if reservation_id not in stored:
                raise UsageError(f"there is no reservation {reservation_id}.\nTo see them: gpuctl status")
            owner = stored[reservation_id].uid
            if owner != machine.caller.uid:
                require_administrator(machine, f"release {users.name_of(owner)}'s reservation")
        released = [stored[reservation_id] for reservation_id in dict.fromkeys(reservation_ids)]
        for reservation in released:
            end = min(time.time(), recurrence.last_end(reservation))
            if machine.folder.writes_for(reservation.uid):
                accounting.end_reservation(mutex, machine, reservation, end)
            else:
                drains.save_overrides(mutex, machine.folder, released=[(reservation.id, end)])
    for reservation in released:
        _record(machine, "release", reservation, reason)


def _record(machine: Machine, action: str, reservation: Reservation, reason: str) -> None:
    subject = f"GPU {','.join(reservation.labels)} for {explain.holder_of(reservation)} (reservation {reservation.id})"
    if action == "reserve":
        begins = time.strftime("%Y-%m-%d %H:%M", time.localtime(reservation.start))
        subject += f", {format_duration(round(reservation.end - reservation.start, 3))} from {begins}"
        subject += "".join(f", {note}" for note in explain.reservation_terms(reservation))
    auditing.record(
        machine, action, subject, reason, owner=reservation.uid, ids=[reservation.id], gpus=reservation.labels
    )
