"""Choosing the GPUs for a new reservation."""

import os
from collections.abc import Iterable, Iterator, Sequence

from gpurun.errors import Unavailable
from gpurun.host import system
from gpurun.keeper import transitions
from gpurun.ledger import recurrence, reservations
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation
from gpurun.protocol.messages import LeaseRequest
from gpurun.scheduler.admission import admit
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, gpu_states_of_machine
from gpurun.scheduler.pools import pools_holding
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot
from gpurun.text import counted, printable


def as_for_a_job(machine: Machine, request: Request, snapshot: Snapshot) -> list[Gpu]:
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


def as_administrator(
    machine: Machine, request: Request, snapshot: Snapshot, new: Reservation
) -> tuple[list[Gpu], list[str]]:
    """The GPUs that will be free soonest for `new`, whatever the pools' rules and quotas, and warnings."""
    open_pools = tuple(pool._replace(allow=None, mode=None, max_time=None) for pool in snapshot.policy.pools)
    policy = snapshot.policy._replace(pools=open_pools if request.pool else (), max_gpus_per_user=None, max_time=None)
    # For a reservation that repeats, -g all includes the GPUs that are out of service today.
    offered = [gpu._replace(fault=None) if new.every and gpu.identified else gpu for gpu in snapshot.gpus]
    admission = admit(request, offered, policy, machine.user(machine.caller.uid))
    admitted = [gpu for gpu in snapshot.gpus if any(gpu.uuid == each.uuid for each in admission.gpus)]
    states = gpu_states_of_machine(admitted, list(snapshot.tickets.values()), policy, snapshot.now).values()
    start, count = new.start - system.epoch(), admission.request.gpus or 0
    unreserved = _unreserved(machine, states, snapshot, new, count)
    chosen = sorted(unreserved, key=lambda state: (bool(state.gpu.fault), _free_at(state, start)))[:count]
    warnings = [*_about_gpus(chosen, snapshot), *_about_jobs(chosen, snapshot, start, new)]
    if request.gpus is None and not request.devices:
        left_out = [state.gpu for state in states if state not in chosen and state.gpu.fault]
        warnings += [f"-g all leaves out GPU {gpu.label}, which {printable(gpu.fault or '')}." for gpu in left_out]
    return [state.gpu for state in states if state in chosen], warnings


def _unreserved(
    machine: Machine, states: Iterable[GpuState], snapshot: Snapshot, new: Reservation, count: int
) -> list[GpuState]:
    """The GPUs on which `new` would overlap no other reservation. Raises Unavailable if they are fewer than `count`."""
    names = [f"{each.id}.{reservations.SUFFIX}" for each in snapshot.reservations]
    overlapping = [each for each in reservations.load(machine.folder, names) if recurrence.overlap(each, new)]
    unreserved = [state for state in states if not any(state.gpu.uuid in each.gpus for each in overlapping)]
    if len(unreserved) < count:
        raise Unavailable(
            f"only {counted(len(unreserved), 'GPU')} of those can be reserved for that time: the rest already are.\n"
            f"It would overlap reservation {', '.join(str(each.id) for each in overlapping)}. See: gpuctl status"
        )
    return unreserved


def _free_at(state: GpuState, start: float) -> float:
    return UNKNOWN if state.unmanaged else max([start, *(occupant.end for occupant in state.occupants)])


def _about_gpus(chosen: Sequence[GpuState], snapshot: Snapshot) -> Iterator[str]:
    for state in chosen:
        if state.gpu.fault:
            yield f"GPU {state.gpu.label} {printable(state.gpu.fault)}."
    uuids = [state.gpu.uuid for state in chosen]
    pools = [pool.name for pool in pools_holding(uuids, snapshot.gpus, snapshot.policy)]
    if len(pools) > 1:
        yield f"these GPUs are in the pools {', '.join(pools)}. A job stays within one, and can name it with --pool."


def _about_jobs(chosen: Sequence[GpuState], snapshot: Snapshot, start: float, new: Reservation) -> Iterator[str]:
    for state in chosen:
        staying = [occupant for occupant in state.occupants if occupant.end > start and not occupant.yields]
        names = [explain.job(snapshot.tickets[occupant.id]) for occupant in staying]
        if state.unmanaged:
            names.append("unmanaged work")
        if names:
            fate = (
                f" Jobs that are not for {explain.holder_of(new)} will be ended." if new.ends_jobs and staying else ""
            )
            yield f"GPU {state.gpu.label} may still be in use then, by {', '.join(names)}.{fate}"
    if not new.ends_jobs and (new.every or start > snapshot.now) and snapshot.policy.max_time is None:
        yield (
            "from now on, other users' jobs without -t cannot start on these GPUs. "
            "To let them run until it begins, release it and reserve again with --end-jobs."
        )
