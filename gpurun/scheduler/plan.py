"""The scheduler's entry point. Keepers, `--dry-run`, `gpuctl` and the policy benchmark all call `plan`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from operator import attrgetter

from gpurun.model import plan as why
from gpurun.model.gpu import Gpu
from gpurun.model.plan import Eviction, Grant, Plan, Wait
from gpurun.model.settings import Policy
from gpurun.model.ticket import WAITING, Claim, Reservation, Ticket
from gpurun.scheduler import backfill, charges, claims, deadlines, order, placement, preemption, quotas, turns, waits
from gpurun.scheduler.forecast import forecast
from gpurun.scheduler.gpu_state import GpuState, Occupant, gpu_states_of_machine, gpu_states_within_job
from gpurun.scheduler.lookahead import Others
from gpurun.scheduler.quotas import Quotas
from gpurun.scheduler.similar import Decisions

_GPU_QUOTAS = (why.GPU_QUOTA, why.GROUP_QUOTA)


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
    states = gpu_states_of_machine(gpus, _started(live), policy, now, reservations)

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
    states = gpu_states_of_machine(gpus, _started(live), policy, now, reservations)
    scheduling = _Pass(Plan({}, {}, {}, {}, {}), states, _by_parent(live)[None], policy, now, reservations)
    queue = scheduling.queue(usage)
    scheduling.others.unserved.extend(queue[1:])
    if not queue or scheduling.serve(queue[0]) is not None:
        return None
    return queue[0], scheduling.result.grants[queue[0].id]


def _started(tickets: Sequence[Ticket]) -> list[Ticket]:
    return [ticket for ticket in tickets if ticket.gpus or ticket.suspension]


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
        current = [each for each in reservations if each.start <= now < each.end]
        self.quotas = Quotas(policy, states, self.running, current)
        self.at_risk: set[int] = set()  # The waiters that would miss their deadlines in their ordinary places.
        self.jumpers: set[int] = set()  # Those of them that have passed another user's waiter.
        self.others = Others(tickets, self.quotas, now)
        self.quota_kept_for: dict[object, Ticket] = {}  # By uid or group: the overdue waiter that is next.
        self.evictors = preemption.evictors(self.waiting)
        self.decisions: Decisions | None = None
        self.usage: Mapping[int, float] = {}  # By uid, with that of the running jobs.

    def run(self, usage: Mapping[int, float]) -> None:
        """Serve the waiters in order, and add the decisions to `result`."""
        still_waiting = []
        self.others.unserved.extend(self.queue(usage))
        while self.others.unserved:
            ticket = self.others.unserved.popleft()
            wait = self.serve(ticket)
            if wait is not None:
                still_waiting.append((ticket, wait))
        self.result.waits.update(waits.in_line(still_waiting, self.states, self.now))

    def queue(self, usage: Mapping[int, float]) -> list[Ticket]:
        """The waiters in the order in which they are served."""
        self.usage = order.with_running(usage, self.running, self.policy, self.now)
        queue = order.in_order(self.waiting, self.running, self.usage, self.policy, self.now)
        if any(ticket.request.deadline is not None for ticket in queue):
            starts = forecast(queue, self.states, self.now)
            self.at_risk = deadlines.at_risk(queue, self.running, starts, self.policy, self.now)
            before = queue
            queue = order.in_order(self.waiting, self.running, self.usage, self.policy, self.now, self.at_risk)
            self.jumpers = deadlines.jumpers(before, queue, self.at_risk)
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
        # Whatever else happens to its claim, a waiter must not forget which jobs it has evicted.
        evicted = ticket.claim.evicted if ticket.claim else ()
        self.result.claims[ticket.id] = Claim(evicted=evicted) if evicted else None
        quota = self.quotas.exceeded_by(ticket)
        if quota is None and self.quota_kept_for and (wait := self._behind_overdue(ticket)):
            return wait
        is_overdue = self.now - ticket.waiting_since >= self.policy.max_wait
        if quota in _GPU_QUOTAS and is_overdue and self._is_within_reach(ticket):
            # Hold back the user's or the group's later jobs. Otherwise small jobs could keep the quota full for ever.
            self.quota_kept_for.setdefault(quotas.holder(ticket, quota), ticket)
        if request.preemptible and ticket.origin in self.evictors:
            return self._decide_for_victim(ticket, request.gpus, quota)
        return self._decide_cached(ticket, request.gpus, quota)

    def _is_within_reach(self, ticket: Ticket) -> bool:
        """Whether `ticket` could start within a known time if the jobs on its GPUs ended."""
        states = (self.states[uuid] for uuid in ticket.eligible if uuid in self.states)
        usable = [
            state for state in states if state.admits(ticket.request, []) and not state.shuts_out(ticket, self.now)
        ]
        return len(usable) >= (ticket.request.gpus or 0)

    def _behind_overdue(self, ticket: Ticket) -> Wait | None:
        for cause in _GPU_QUOTAS:
            kept_for = self.quota_kept_for.get(quotas.holder(ticket, cause))
            if kept_for and kept_for.request.priority >= ticket.request.priority and not ticket.request.is_exempt:
                return Wait(cause, behind=kept_for.id)
        return None

    def _decide_for_victim(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        """Like `_decide`, but without the GPUs from which a waiter could evict this job a second time."""
        evictors = [waiter for waiter in self.evictors[ticket.origin] if waiter.id not in self.result.grants]
        barred = {uuid for waiter in evictors for uuid in waiter.eligible}
        eligible = tuple(uuid for uuid in ticket.eligible if uuid not in barred)
        if evictors and len(eligible) < count:
            return Wait(why.CLAIMED, behind=evictors[0].id)
        return self._decide_cached(ticket._replace(eligible=eligible), count, quota)

    def _decide_cached(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        """Like `_decide`, but reuse the answer for a similar request if no GPU's state has changed since."""
        decisions = self.decisions = self.decisions or Decisions(self.states.values(), self.now)
        key = (decisions.key(ticket), ticket.id in self.at_risk, quota)
        if key in decisions.by_key:
            cached, self.result.claims[ticket.id] = decisions.by_key[key]
            return cached
        long_running = len(self.others.long_running)
        wait = self._decide(ticket, count, quota)
        has_claimed = any(state.claimant is ticket for state in self.states.values())
        if wait is None or wait.cause == why.EVICTING or has_claimed or len(self.others.long_running) > long_running:
            self.decisions = None
        else:
            decisions.by_key[key] = wait, self.result.claims[ticket.id]
        return wait

    def _decide(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        """Grant GPUs to `ticket`, or else evict jobs for it, or else let it claim GPUs. Returns None for a grant.

        `quota` is the quota that the ticket would exceed, if any.
        """
        eligible = set(ticket.eligible)
        states = [state for uuid, state in self.states.items() if uuid in eligible]
        reserved = [state for state in states if state.reserved_for(ticket, self.now)]
        if quota:
            outside_quota = [state for state in reserved if _is_outside_quota(state, ticket, self.now)]
            if quota not in _GPU_QUOTAS or len(outside_quota) < count:
                evicts = quota == why.GROUP_QUOTA and self._try_evict_in_group(ticket, count, states)
                return Wait(why.EVICTING if evicts else quota)
            states = outside_quota

        with_room = [state for state in states if state.admits(ticket.request)]
        if self._try_grant(ticket, count, with_room, reserved):
            return None
        if self._try_evict(ticket, count, states):
            return Wait(why.EVICTING)
        obstacle = waits.obstacle(ticket, count, with_room, self.now)  # This must not see the claim that is made next.
        cause = self._claim(ticket, count, states)
        return obstacle or Wait(quota or cause)

    def _try_grant(self, ticket: Ticket, count: int, with_room: list[GpuState], reserved: list[GpuState]) -> bool:
        """Grant `ticket` if it may use enough of the GPUs with room. Those that are reserved for it go first."""
        usable = [state for state in with_room if backfill.may_use(state, ticket, self.now)]
        if len(usable) < count:
            return False
        usable_reserved = [state for state in usable if state in reserved]
        options = usable_reserved if len(usable_reserved) >= count else usable
        chosen = placement.place(ticket.request, count, options)

        uuids = tuple(state.gpu.uuid for state in chosen)
        weight = charges.at_grant(ticket.request, chosen)
        protected = turns.needs_protection(ticket, chosen, self.others.unserved, self.now)
        self.result.grants[ticket.id] = Grant(uuids, weight, ticket.id in self.jumpers, protected)
        self.quotas.charge(ticket, uuids)
        for state in chosen:
            state.occupants.append(state.as_occupant(ticket, self.now))
        return True

    def _try_evict(self, ticket: Ticket, count: int, states: list[GpuState]) -> bool:
        """Evict jobs and keep their GPUs for `ticket`, if that makes enough room for it."""
        freed_at = self.now + self.policy.grace
        options = [state for state in states if _may_take_over(state, ticket, freed_at)]
        turns_over = turns.over_for(ticket, options, self.usage, self.now)
        room = preemption.make_room(ticket, count, options, turns_over, self.now)
        if room is None:
            return False
        self._record_claim(ticket, preemption.recorded(ticket, room, self.now))
        self._evict(room.victims, ticket, freed_at, turns_over)
        for state in room.states:
            state.incoming.append(state.as_occupant(ticket, freed_at))
            if state.claimant is None:
                state.claimant, state.claimant_start = ticket, freed_at
        self.quotas.charge(ticket, (state.gpu.uuid for state in room.states))
        return True

    def _try_evict_in_group(self, ticket: Ticket, count: int, states: list[GpuState]) -> bool:
        """Evict jobs for `ticket`, if that makes enough room both on the GPUs and in its group's quota."""
        if self.quotas.victims_in_group(ticket) is None or not self._try_evict(ticket, count, states):
            return False
        victims = self.quotas.victims_in_group(ticket) or {}  # Those that have just been evicted come first.
        staying = {job_id: victim for job_id, victim in victims.items() if not victim.leaving}
        self._evict(staying, ticket, self.now + self.policy.grace)
        return True

    def _evict(
        self, victims: Mapping[int, Occupant], waiter: Ticket, freed_at: float, turns_over: Set[int] = frozenset()
    ) -> None:
        """Record the evictions, and mark the victims as leaving on every GPU that they occupy."""
        for victim in victims.values():
            self.result.evictions[victim.id] = Eviction(preemption.cause_for(victim, turns_over), waiter.id)
        for state in self.states.values():
            state.occupants = [
                occupant._replace(leaving=True, end=freed_at + occupant.delay) if occupant.id in victims else occupant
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
        cause, claim = claims.claim_for(ticket, count, states, self.others, self.now, at_risk=ticket.id in self.at_risk)
        self._record_claim(ticket, claim)
        if claim:
            self.others.long_running.update(claim.resting_on)
        return cause

    def _record_claim(self, ticket: Ticket, claim: Claim | None) -> None:
        if claim and claim.gpus and ticket.id in self.jumpers:
            claim = claim._replace(jumped=True)
        self.result.claims[ticket.id] = claim


def _is_outside_quota(state: GpuState, ticket: Ticket, now: float) -> bool:
    reservation = state.reserved_for(ticket, now)
    return reservation is not None and reservation.is_personal


def _may_take_over(state: GpuState, ticket: Ticket, start: float) -> bool:
    """Whether `ticket` may have this GPU at `start`, if evictions make room for it by then."""
    # Where jobs are being evicted for another waiter, backfill is refused, but `ticket` may fit beside that waiter.
    if state.incoming and not state.blocking_reservation(ticket, start):
        return True
    # A borrower could not be suspended for the claimant once it had itself suspended a job there.
    return backfill.may_use(state, ticket, start, borrowing=False)
