"""The scheduler's entry point. Keepers, `--dry-run`, `gpuctl` and the policy benchmark all call `plan`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from gpurun.model import plan as why
from gpurun.model.gpu import Gpu
from gpurun.model.plan import Eviction, Grant, Plan, Wait
from gpurun.model.settings import Policy
from gpurun.model.ticket import PREEMPTED, WAITING, Reservation, Ticket
from gpurun.scheduler import backfill, claims, order, placement, preemption
from gpurun.scheduler.forecast import forecast
from gpurun.scheduler.gpu_state import (
    UNKNOWN,
    GpuState,
    Occupant,
    gpu_states_of_machine,
    gpu_states_within_job,
)
from gpurun.scheduler.quotas import Quotas

_OVER_QUOTA = (why.GPU_QUOTA, why.JOB_QUOTA)


def plan(
    gpus: Iterable[Gpu],
    tickets: Iterable[Ticket],
    usage: Mapping[int, float],
    policy: Policy,
    now: float,
    reservations: Sequence[Reservation] = (),
) -> Plan:
    """Decide which waiters start and where, which jobs are evicted, and why the other waiters wait.

    `usage` is each user's decayed GPU-seconds from jobs that have ended. Any subset of the grants may be carried out.
    """
    live = sorted(tickets, key=attrgetter("id"))
    queues = _by_parent(live)
    result = Plan({}, {}, {}, {}, {})
    states = gpu_states_of_machine(gpus, [ticket for ticket in live if ticket.gpus], policy, now, reservations)

    # Quotas do not apply to nested jobs, because their parent has been charged already.
    nested_policy = policy._replace(max_gpus_per_user=None, max_jobs_per_user=None)
    for parent in live:
        if parent.id in queues:
            children = queues[parent.id]
            nested_states = gpu_states_within_job(parent, states, children, policy, now)
            _Pass(result, nested_states, children, nested_policy, now).run(usage={})

    _Pass(result, states, queues[None], policy, now, reservations).run(usage)
    for uuid, state in states.items():
        if state.claimant:
            result.claimed[uuid] = (state.claimant.id, state.claimant_start)
    return result


def grant_to_first(
    gpus: Iterable[Gpu],
    tickets: Iterable[Ticket],
    usage: Mapping[int, float],
    policy: Policy,
    now: float,
    reservations: Sequence[Reservation] = (),
) -> tuple[Ticket, Grant] | None:
    """The first waiter in the machine's queue with the grant that `plan` gives it, or None if it must wait.

    No later waiter can affect that grant, so they are not served, and this is much quicker than `plan`.
    """
    live = sorted(tickets, key=attrgetter("id"))
    states = gpu_states_of_machine(gpus, [ticket for ticket in live if ticket.gpus], policy, now, reservations)
    scheduling = _Pass(Plan({}, {}, {}, {}, {}), states, _by_parent(live)[None], policy, now, reservations)
    queue = scheduling.queue(usage)
    if not queue or scheduling.serve(queue[0]) is not None:
        return None
    return queue[0], scheduling.result.grants[queue[0].id]


def _by_parent(tickets: Sequence[Ticket]) -> defaultdict[int | None, list[Ticket]]:
    """The tickets by the id of the job that they are nested in. Those with no live parent are under None."""
    queues: defaultdict[int | None, list[Ticket]] = defaultdict(list)
    earlier: set[int | None] = set()
    for ticket in tickets:
        queues[ticket.parent if ticket.parent in earlier else None].append(ticket)
        earlier.add(ticket.id)
    return queues


class _Pass:
    """One scheduling pass over one queue: the machine's, or that of the jobs nested in one job."""

    def __init__(
        self,
        result: Plan,
        states: dict[str, GpuState],
        tickets: Sequence[Ticket],
        policy: Policy,
        now: float,
        reservations: Sequence[Reservation] = (),
    ) -> None:
        self.result = result
        self.states = states
        self.policy = policy
        self.now = now
        self.waiting = [ticket for ticket in tickets if ticket.state == WAITING and not ticket.gpus]
        self.running = [ticket for ticket in tickets if ticket.gpus]
        self.live_ids = {ticket.id for ticket in tickets}
        self.quotas = Quotas(policy, self.running, [each for each in reservations if each.start <= now < each.end])
        self.urgent: set[int] = set()  # The waiters that go ahead for a deadline.
        self.long_running: set[int] = set()  # The jobs that have made some waiter's claim rest.
        self.quota_kept_for: dict[int, int] = {}  # By uid: the overdue waiter that the user's quota is kept for.
        # A long queue consists mostly of similar requests, which wait for the same reason until a GPU's state changes.
        self.cached_waits: dict[tuple[object, ...], Wait] = {}

    def run(self, usage: Mapping[int, float]) -> None:
        """Serve the waiters in order, and add the decisions to `result`."""
        still_waiting = []
        for ticket in self.queue(usage):
            wait = self.serve(ticket)
            if wait is not None:
                still_waiting.append((ticket, wait))
        self._record_waits(still_waiting)

    def queue(self, usage: Mapping[int, float]) -> list[Ticket]:
        """The waiters in the order in which they are served."""
        queue = order.in_order(self.waiting, self.running, usage, self.policy, self.now)
        if any(ticket.request.deadline is not None for ticket in queue):
            starts = forecast(queue, self.states, self.now)
            self.urgent = order.at_risk(queue, self.running, starts, self.policy, self.now)
            queue = order.in_order(self.waiting, self.running, usage, self.policy, self.now, self.urgent)
        return queue

    def serve(self, ticket: Ticket) -> Wait | None:
        """Grant `ticket` and return None, or return why it waits."""
        request = ticket.request
        if ticket.paused:
            self.result.claims[ticket.id] = ticket.claim
            return Wait(why.PAUSED)
        if not request.gpus:
            self.result.grants[ticket.id] = Grant((), 0.0)
            return None
        self.result.claims[ticket.id] = None
        quota = self.quotas.exceeded_by(ticket)
        if quota is None and ticket.uid in self.quota_kept_for and not request.allocation:
            return Wait(why.GPU_QUOTA, behind=self.quota_kept_for[ticket.uid])
        if quota == why.GPU_QUOTA and self.now - ticket.arrived >= self.policy.max_wait:
            # Hold back the user's later jobs. Otherwise their small jobs could keep the quota full for ever.
            self.quota_kept_for.setdefault(ticket.uid, ticket.id)
        return self._decide_cached(ticket, request.gpus, quota)

    def _decide_cached(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        """Like `_decide`, but reuse the answer for a similar request if no GPU's state has changed since."""
        request = ticket.request
        shape = (count, request.mode, request.fraction, request.memory, request.time, request.preemptible)
        key = (shape, ticket.eligible, ticket.reservations, quota)
        if ticket.claim is None and key in self.cached_waits:
            return self.cached_waits[key]
        wait = self._decide(ticket, count, quota)
        has_claim = ticket.claim is not None or any(state.claimant is ticket for state in self.states.values())
        if wait is None or wait.cause == why.EVICTING or has_claim:
            self.cached_waits.clear()
        else:
            self.cached_waits[key] = wait
        return wait

    def _decide(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        """Grant GPUs to `ticket`, or else evict jobs for it, or else let it claim GPUs. Returns None for a grant.

        `quota` is the quota that the ticket would exceed, if any.
        """
        eligible = set(ticket.eligible)
        states = [state for uuid, state in self.states.items() if uuid in eligible]
        reserved = [state for state in states if state.reserved_for(ticket, self.now)]
        if quota == why.GPU_QUOTA and len(reserved) >= count:  # Reserved GPUs count towards the quota already.
            states = reserved
        elif quota:
            return Wait(quota)

        with_room = [state for state in states if state.admits(ticket.request)]
        if self._try_grant(ticket, count, with_room, reserved):
            return None
        if self._try_evict(ticket, count, states):
            return Wait(why.EVICTING)
        obstacle = self._obstacle(ticket, count, with_room)  # This must not see the ticket's own claim, made below.
        cause = self._claim(ticket, count, states)
        return obstacle or Wait(cause)

    def _try_grant(self, ticket: Ticket, count: int, with_room: list[GpuState], reserved: list[GpuState]) -> bool:
        """Grant `ticket` if it may use enough of the GPUs with room. Those that are reserved for it go first."""
        usable = [state for state in with_room if backfill.may_use(state, ticket, self.now)]
        if len(usable) < count:
            return False
        usable_reserved = [state for state in usable if state in reserved]
        options = usable_reserved if len(usable_reserved) >= count else usable
        chosen = placement.place(ticket.request, count, options)

        uuids = tuple(state.gpu.uuid for state in chosen)
        weight = placement.weight(ticket.request, chosen)
        self.result.grants[ticket.id] = Grant(uuids, weight, urgent=ticket.id in self.urgent)
        self.quotas.charge(ticket, uuids)
        for state in chosen:
            state.occupants.append(state.as_occupant(ticket, self.now))
        return True

    def _try_evict(self, ticket: Ticket, count: int, states: list[GpuState]) -> bool:
        """Evict jobs and keep their GPUs for `ticket`, if that makes enough room for it."""
        freed_at = self.now + self.policy.grace
        options = [state for state in states if _may_take_over(state, ticket, freed_at)]
        room = preemption.make_room(ticket.request, count, options)
        if room is None:
            return False
        self._evict(room.victims, ticket, freed_at)
        for state in room.states:
            state.incoming.append(state.as_occupant(ticket, freed_at))
            if state.claimant is None:
                state.claimant, state.claimant_start = ticket, freed_at
        self.quotas.charge(ticket, (state.gpu.uuid for state in room.states))
        self.result.claims[ticket.id] = ticket.claim
        return True

    def _evict(self, victims: Mapping[int, Occupant], waiter: Ticket, freed_at: float) -> None:
        """Record the evictions, and mark the victims as leaving on every GPU that they occupy."""
        for victim in victims.values():
            self.result.evictions[victim.id] = Eviction(victim.yields or PREEMPTED, waiter.id)
        for state in self.states.values():
            state.occupants = [
                occupant._replace(leaving=True, end=freed_at) if occupant.id in victims else occupant
                for occupant in state.occupants
            ]

    def _claim(self, ticket: Ticket, count: int, states: list[GpuState]) -> str:
        """Let `ticket` claim GPUs, and return why it waits."""
        if ticket.request.preemptible:
            return why.BUSY
        if ticket.claim and any(uuid not in self.states for uuid in ticket.eligible):
            # The ticket's keeper sees GPUs that this process cannot, so the claim that it recorded is taken as it is.
            for state in states:
                if state.gpu.uuid in ticket.claim.gpus and state.claimant is None:
                    state.claimant = ticket
            self.result.claims[ticket.id] = ticket.claim
            return why.BUSY
        cause, claim = claims.claim_for(ticket, count, states, self.long_running, self.live_ids, self.now)
        self.result.claims[ticket.id] = claim
        if claim:
            self.long_running.update(claim.resting_on)
        return cause

    def _obstacle(self, ticket: Ticket, count: int, with_room: list[GpuState]) -> Wait | None:
        """The claim or reservation that keeps `ticket` off the GPUs with room, or None if too few have room."""
        if len(with_room) < count:
            return None
        longest_runs = {state: backfill.longest_run(state, ticket, self.now) for state in with_room}
        # Of the `count` GPUs that allow the longest runs, the last one decides which time limit would start the job.
        tightest = sorted(with_room, key=lambda state: -longest_runs[state])[count - 1]
        fits_within = longest_runs[tightest] if 1 <= longest_runs[tightest] < UNKNOWN else None
        if reservation := tightest.blocking_reservation(ticket, self.now):
            return Wait(why.RESERVED, behind=reservation.id, fits_within=fits_within)
        claimant_id = tightest.claimant.id if tightest.claimant else None
        return Wait(why.CLAIMED, behind=claimant_id, fits_within=fits_within)

    def _record_waits(self, waiters: list[tuple[Ticket, Wait]]) -> None:
        """Record each waiter's place in line and estimated start, and whether it is at the front for something."""
        within_quota = (ticket for ticket, wait in waiters if wait.cause not in _OVER_QUOTA)
        starts = forecast(within_quota, self.states, self.now)
        claimants = {state.claimant.id for state in self.states.values() if state.claimant}
        awaited: set[int | str] = set()  # What earlier waiters wait for: GPUs by UUID, and users' quotas by uid.
        ahead = None
        for place, (ticket, wait) in enumerate(waiters, 1):
            needs = (ticket.uid,) if wait.cause in _OVER_QUOTA else ticket.eligible
            front = not ticket.paused and (ticket.id in claimants or not awaited.issuperset(needs))
            self.result.waits[ticket.id] = Wait(
                wait.cause, place, wait.behind, wait.fits_within, starts.get(ticket.id), ahead, front
            )
            if front:
                awaited.update(needs)
            if not ticket.paused:
                ahead = ticket.id


def _may_take_over(state: GpuState, ticket: Ticket, start: float) -> bool:
    """Whether `ticket` may have this GPU at `start`, if evictions make room for it by then."""
    # Where jobs are being evicted for another waiter, backfill is refused, but `ticket` may fit beside that waiter.
    if state.incoming and not state.blocking_reservation(ticket, start):
        return True
    return backfill.may_use(state, ticket, start)
