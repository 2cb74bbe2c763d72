"""What a plan says about the jobs that must wait: what is in their way, their places, and when they will start."""

from collections.abc import Mapping, Sequence

from gpurun.model import plan as why
from gpurun.model.plan import Wait
from gpurun.model.ticket import Ticket
from gpurun.scheduler import backfill, quotas
from gpurun.scheduler.forecast import forecast
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState


def obstacle(ticket: Ticket, count: int, with_room: Sequence[GpuState], now: float) -> Wait | None:
    """The claim or reservation that keeps `ticket` off the GPUs with room, or None if too few have room."""
    if len(with_room) < count:
        return None
    longest_runs = {state: backfill.longest_run(state, ticket, now) for state in with_room}
    # Of the `count` GPUs that allow the longest runs, the last one decides which time limit would start the job.
    tightest = sorted(with_room, key=lambda state: -longest_runs[state])[count - 1]
    fits_within = longest_runs[tightest] if 1 <= longest_runs[tightest] < UNKNOWN else None
    if reservation := tightest.blocking_reservation(ticket, now):
        return Wait(why.RESERVED, behind=reservation.id, fits_within=fits_within)
    claimant_id = tightest.claimant.id if tightest.claimant else None
    return Wait(why.CLAIMED, behind=claimant_id, fits_within=fits_within)


def in_line(waiters: Sequence[tuple[Ticket, Wait]], states: Mapping[str, GpuState], now: float) -> dict[int, Wait]:
    """By job id, each wait with its place, its estimated start, and whether it is at the front for something."""
    within_quota = (ticket for ticket, wait in waiters if wait.cause not in quotas.CAUSES)
    starts = forecast(within_quota, states, now)
    claimants = {state.claimant.id for state in states.values() if state.claimant}
    awaited: set[int | str] = set()  # What earlier waiters wait for: GPUs by UUID, and users' quotas by uid.
    ahead = None
    waits = {}
    for place, (ticket, wait) in enumerate(waiters, 1):
        needs = (ticket.uid,) if wait.cause in quotas.CAUSES else ticket.eligible
        front = not ticket.paused and (ticket.id in claimants or not awaited.issuperset(needs))
        waits[ticket.id] = Wait(wait.cause, place, wait.behind, wait.fits_within, starts.get(ticket.id), ahead, front)
        if front:
            awaited.update(needs)
        if not ticket.paused:
            ahead = ticket.id
    return waits
