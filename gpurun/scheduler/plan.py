"""The scheduler. Keepers, `--dry-run`, `gpuctl` and the policy benchmark all call `plan`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpurun.model import plan as why
from gpurun.model.gpu import Gpu
from gpurun.model.plan import Eviction, Grant, Plan, Wait
from gpurun.model.settings import Policy
from gpurun.model.ticket import PREEMPTED, WAITING, Reservation, Ticket
from gpurun.scheduler import backfill, order, placement, preemption
from gpurun.scheduler.forecast import forecast
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, gpu_states_of_machine, gpu_states_within_job, top_level
from gpurun.scheduler.quotas import Quotas


def plan(
    gpus: Iterable[Gpu],
    tickets: Iterable[Ticket],
    usage: Mapping[int, float],
    policy: Policy,
    now: float,
    reservations: Sequence[Reservation] = (),
) -> Plan:
    """Who starts where, who is evicted, and why the others wait.

    `usage` is each user's decayed GPU-seconds from jobs that have ended. Any subset of the grants may be carried out.
    """
    live = sorted(tickets, key=lambda ticket: ticket.id)
    roots = top_level(live)
    families: defaultdict[int | None, list[Ticket]] = defaultdict(list)
    for ticket in live:
        families[None if roots[ticket.id] == ticket.id else ticket.parent].append(ticket)

    result = Plan({}, {}, {}, {}, {})
    gpu_states = gpu_states_of_machine(gpus, live, policy, now, reservations)
    inner_policy = policy._replace(max_gpus_per_user=None, max_jobs_per_user=None)  # The parent has been charged.
    for parent in live:
        if children := families.get(parent.id):
            _Round(
                result, gpu_states_within_job(parent, gpu_states, children, policy, now), children, inner_policy, now
            ).run({})
    current = [held for held in reservations if held.start <= now < held.end]
    _Round(result, gpu_states, families[None], policy, now, current).run(usage)
    result.claimed.update(
        (uuid, (gpu_state.claimant.id, gpu_state.claimed_for))
        for uuid, gpu_state in gpu_states.items()
        if gpu_state.claimant
    )
    return result


class _Round:
    """One pass down one queue: the machine's, or that of the calls nested in one job."""

    def __init__(
        self,
        result: Plan,
        gpu_states: dict[str, GpuState],
        tickets: Sequence[Ticket],
        policy: Policy,
        now: float,
        reservations: Sequence[Reservation] = (),
    ) -> None:
        self.result = result
        self.gpu_states = gpu_states
        self.policy = policy
        self.now = now
        self.waiting = [ticket for ticket in tickets if ticket.state == WAITING and not ticket.gpus]
        self.running = [ticket for ticket in tickets if ticket.gpus]
        self.present = {ticket.id for ticket in tickets}
        self.quotas = Quotas(policy, self.running, reservations)
        self.urgent: set[int] = set()
        self.long_running: set[int] = set()
        self.saving_up: dict[int, int] = {}  # By uid: the overdue waiter that the user's quota is kept for.
        # Long queues are mostly alike requests, which get alike answers until the gpu_states change.
        self.answers: dict[tuple[object, ...], Wait] = {}

    def run(self, usage: Mapping[int, float]) -> None:
        queue = order.in_order(self.waiting, self.running, usage, self.policy, self.now)
        if any(ticket.request.deadline is not None for ticket in queue):
            starts = forecast(queue, self.gpu_states, self.now)
            self.urgent = order.at_risk(queue, self.running, starts, self.policy, self.now)
            queue = order.in_order(self.waiting, self.running, usage, self.policy, self.now, self.urgent)
        self._line_up([(ticket, wait) for ticket in queue if (wait := self._serve(ticket))])

    def _serve(self, ticket: Ticket) -> Wait | None:
        """Grant `ticket`, or say why not."""
        request = ticket.request
        if ticket.paused:
            self.result.claims[ticket.id] = ticket.claim
            return Wait(why.PAUSED)
        if not request.gpus:
            self.result.grants[ticket.id] = Grant((), 0.0)
            return None
        self.result.claims[ticket.id] = None
        quota = self.quotas.holds_back(ticket)
        if quota is None and ticket.uid in self.saving_up and not request.allocation:
            return Wait(why.GPU_QUOTA, behind=self.saving_up[ticket.uid])
        if quota == why.GPU_QUOTA and self.now - ticket.arrived >= self.policy.max_wait:
            self.saving_up.setdefault(ticket.uid, ticket.id)  # Or the user's own small jobs would refill it for ever.
        shape = (
            (request.gpus, request.mode, request.fraction, request.memory, request.time, request.preemptible),
            (ticket.eligible, ticket.reservations, quota),
        )
        if ticket.claim is None and shape in self.answers:
            return self.answers[shape]
        wait = self._decide(ticket, request.gpus, quota)
        claimed = ticket.claim is not None or any(
            gpu_state.claimant is ticket for gpu_state in self.gpu_states.values()
        )
        if wait is None or wait.cause == why.EVICTING or claimed:
            self.answers.clear()
        else:
            self.answers[shape] = wait
        return wait

    def _decide(self, ticket: Ticket, count: int, quota: str | None) -> Wait | None:
        eligible = set(ticket.eligible)
        gpu_states = [gpu_state for uuid, gpu_state in self.gpu_states.items() if uuid in eligible]
        reserved = [gpu_state for gpu_state in gpu_states if gpu_state.reserved_for(ticket, self.now)]
        if quota == why.GPU_QUOTA and len(reserved) >= count:  # What is reserved has been counted already.
            gpu_states = reserved
        elif quota:
            return Wait(quota)

        roomy = [gpu_state for gpu_state in gpu_states if gpu_state.admits(ticket.request)]
        usable = [gpu_state for gpu_state in roomy if backfill.may_use(gpu_state, ticket, self.now)]
        for options in ([gpu_state for gpu_state in usable if gpu_state in reserved], usable):
            if len(options) >= count:
                self._grant(ticket, placement.place(ticket.request, count, options))
                return None
        if self._evict_for(ticket, count, gpu_states):
            return Wait(why.EVICTING)
        obstacle = self._obstacle(ticket, count, roomy)
        cause = self._claim_for(ticket, count, gpu_states)
        return obstacle or Wait(cause)

    def _grant(self, ticket: Ticket, gpu_states: list[GpuState]) -> None:
        gpus = tuple(gpu_state.gpu.uuid for gpu_state in gpu_states)
        self.result.grants[ticket.id] = Grant(
            gpus, placement.weight(ticket.request, gpu_states), ticket.id in self.urgent
        )
        self.quotas.charge(ticket, gpus)
        for gpu_state in gpu_states:
            gpu_state.occupants.append(gpu_state.newcomer(ticket, self.now))

    def _evict_for(self, ticket: Ticket, count: int, gpu_states: list[GpuState]) -> bool:
        cleared = self.now + self.policy.grace
        options = [
            gpu_state
            for gpu_state in gpu_states
            if backfill.may_use(gpu_state, ticket, cleared)
            or (gpu_state.incoming and not gpu_state.closed_by(ticket, cleared))
        ]
        clearing = preemption.clear_for(ticket.request, count, options)
        if clearing is None:
            return False
        for victim in clearing.victims.values():
            self.result.evictions[victim.id] = Eviction(victim.yields or PREEMPTED, ticket.id)
        for gpu_state in self.gpu_states.values():
            gpu_state.occupants = [
                occupant._replace(leaving=True, end=cleared) if occupant.id in clearing.victims else occupant
                for occupant in gpu_state.occupants
            ]
        for gpu_state in clearing.gpu_states:
            gpu_state.incoming.append(gpu_state.newcomer(ticket, cleared))
            if gpu_state.claimant is None:
                gpu_state.claimant, gpu_state.claimed_for = ticket, cleared
        self.quotas.charge(ticket, (gpu_state.gpu.uuid for gpu_state in clearing.gpu_states))
        self.result.claims[ticket.id] = ticket.claim
        return True

    def _claim_for(self, ticket: Ticket, count: int, gpu_states: list[GpuState]) -> str:
        if ticket.request.preemptible:
            return why.BUSY
        if ticket.claim and any(uuid not in self.gpu_states for uuid in ticket.eligible):
            # Its keeper sees GPUs that we cannot, so its own word on what it needs is better than ours.
            for gpu_state in gpu_states:
                if gpu_state.gpu.uuid in ticket.claim.gpus and gpu_state.claimant is None:
                    gpu_state.claimant = ticket
            self.result.claims[ticket.id] = ticket.claim
            return why.BUSY
        cause, claim = backfill.claim_for(ticket, count, gpu_states, self.long_running, self.present, self.now)
        self.result.claims[ticket.id] = claim
        self.long_running.update(claim.resting_on if claim else ())
        return cause

    def _obstacle(self, ticket: Ticket, count: int, roomy: list[GpuState]) -> Wait | None:
        """If there is room for `ticket`, what keeps it off, and which time limit would get round that."""
        if len(roomy) < count:
            return None
        runs = {gpu_state: backfill.longest_run(gpu_state, ticket, self.now) for gpu_state in roomy}
        tightest = sorted(roomy, key=lambda gpu_state: -runs[gpu_state])[count - 1]
        fits_within = runs[tightest] if 1 <= runs[tightest] < UNKNOWN else None
        if held := tightest.closed_by(ticket, self.now):
            return Wait(why.RESERVED, behind=held.id, fits_within=fits_within)
        return Wait(why.CLAIMED, behind=tightest.claimant.id if tightest.claimant else None, fits_within=fits_within)

    def _line_up(self, left: list[tuple[Ticket, Wait]]) -> None:
        """Give those who were not granted their places and estimates, and pick the ones that keep watch."""
        over_quota = (why.GPU_QUOTA, why.JOB_QUOTA)
        starts = forecast((ticket for ticket, wait in left if wait.cause not in over_quota), self.gpu_states, self.now)
        claimants = {gpu_state.claimant.id for gpu_state in self.gpu_states.values() if gpu_state.claimant}
        watched: set[object] = set()  # GPUs, and users at their quota.
        ahead = None
        for place, (ticket, wait) in enumerate(left, 1):
            wanted = (ticket.uid,) if wait.cause in over_quota else ticket.eligible
            front = not ticket.paused and (ticket.id in claimants or not watched.issuperset(wanted))
            self.result.waits[ticket.id] = Wait(
                wait.cause, place, wait.behind, wait.fits_within, starts.get(ticket.id), ahead, front
            )
            if not ticket.paused:
                watched.update(wanted)
                ahead = ticket.id
