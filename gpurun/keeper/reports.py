"""Telling the waiters of one scheduling pass how things stand."""

from gpurun.host import system
from gpurun.keeper.grants import Pass
from gpurun.keeper.job import KeptJob
from gpurun.keeper.states import QUEUED
from gpurun.model import plan as why
from gpurun.model.plan import Plan
from gpurun.model.ticket import BUDGET, RUNNING, Ticket
from gpurun.protocol.messages import Queued
from gpurun.state import explain
from gpurun.state.snapshot import Snapshot

_ALWAYS_TOLD = 10  # Waiters further back are told of a change at most once in `_INTERVAL` seconds.
_INTERVAL = 5.0


class Reports:
    """Describes the GPUs only once for all the waiters that can use the same ones."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._described: dict[object, tuple[str, tuple[str, ...]]] = {}

    def send(self, scheduling: Pass) -> None:
        plan, now = scheduling.plan, system.now()
        for job, ticket, own_plan in scheduling.unanswered:
            self._send(job, ticket, own_plan)
            self._described.clear()
        for job_id, job in scheduling.waiting.items():
            wait = plan.waits.get(job_id)
            if wait and (wait.place <= _ALWAYS_TOLD or now >= job.waiter.report_at):
                job.waiter.report_at = now + _INTERVAL
                self._send(job, self._snapshot.tickets[job_id], plan)

    def _send(self, job: KeptJob, ticket: Ticket, plan: Plan) -> None:
        snapshot, wait = self._snapshot, plan.waits[ticket.id]
        if job.life.state not in QUEUED or job.waiter.retry_at > snapshot.now:
            return
        try:
            summary, holders = self._describe(ticket, plan)
            reason = explain.reason(ticket, wait, snapshot)
        except Exception as error:
            job.reject(error)
            return
        plain = wait.cause == why.BUSY and ticket.request.mask is None
        evicts = wait.cause == why.EVICTING
        news = Queued(ticket.id, wait.place, reason, summary, holders, wait.start, wait.fits_within, plain, evicts)
        if ticket.paused == BUDGET:  # Who holds the GPUs is beside the point.
            news = Queued(ticket.id, wait.place, reason, "", over_budget=True)
        job.waiter.report(news, wait, unsettled=not job.asked.request.wait and self._is_unsettled(ticket, plan))

    def _describe(self, ticket: Ticket, plan: Plan) -> tuple[str, tuple[str, ...]]:
        is_claimant = any(claimant == ticket.id for claimant, _ in plan.claimed.values())
        key = (ticket.eligible, ticket.parent, ticket.reservations, ticket.id if is_claimant else None)
        if key not in self._described:
            snapshot = self._snapshot
            states = explain.gpu_states_for(ticket, snapshot)
            self._described[key] = explain.summary(states, snapshot), explain.holders(ticket, states, snapshot, plan)
        return self._described[key]

    def _is_unsettled(self, waiter: Ticket, plan: Plan) -> bool:
        """Somebody ahead may fail to take a grant, and the helpers of a command that has just ended will follow it."""
        tickets = self._snapshot.tickets
        untaken = any(job_id in tickets and tickets[job_id].started is None for job_id in plan.grants)
        closing = [tickets[job_id] for job_id in self._snapshot.scan.closing]
        in_hook = [ticket for ticket in closing if not ticket.may_use_gpus and ticket.hook]
        if any(not set(ticket.gpus).isdisjoint(waiter.eligible) for ticket in in_hook):
            return True
        return untaken or any(ticket.state == RUNNING and ticket not in in_hook for ticket in closing)
