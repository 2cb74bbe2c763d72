"""One scheduling pass for all of a keeper's waiters, made under the mutex."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from gpurun.errors import DriverError, LedgerError, UsageError
from gpurun.host import system
from gpurun.keeper import events as on
from gpurun.keeper import job_hooks, spooled, transitions
from gpurun.keeper.job import KeptJob
from gpurun.keeper.refusals import as_refusal
from gpurun.keeper.states import State
from gpurun.keeper.wakeups import FRESH, Wakeups
from gpurun.ledger.locks import HeldMutex
from gpurun.model import plan as why
from gpurun.model.gpu import Gpu, Reading
from gpurun.model.plan import Grant, Plan
from gpurun.model.settings import JOB_START
from gpurun.model.ticket import BUDGET, Ticket
from gpurun.state import budgets
from gpurun.state.snapshot import Snapshot

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper


class Unanswered(NamedTuple):
    """A request that has got neither a grant nor a ticket, with the plan that was made for it."""

    job: KeptJob
    ticket: Ticket
    plan: Plan


class Pass:
    """Plans for everyone, and writes the grants and claims of this keeper's waiters.

    Nothing is sent to a client under the mutex. Whatever involves one is left in `afterwards`.
    """

    def __init__(
        self, keeper: "Keeper", wakeups: Wakeups, mutex: HeldMutex, reading: Reading, snapshot: Snapshot
    ) -> None:
        self._keeper = keeper
        self._machine = keeper.machine
        self._wakeups = wakeups
        self._mutex = mutex
        self._reading = reading
        self._conditions = keeper.passes.intern(_conditions(snapshot))
        # Each with its ticket as it waited, and with the step that lets the job run.
        self._grants: list[tuple[KeptJob, Ticket, Callable[[], None]]] = []
        self.snapshot = snapshot
        self.plan = Plan({}, {}, {}, {}, {})  # The latest.
        self.waiting: dict[int, KeptJob] = {}  # By id, those that have a ticket and still wait.
        self.unanswered: list[Unanswered] = []
        self.afterwards: list[Callable[[], object]] = []
        self.has_errors = False  # Some waiter has met an error, and is to try again.
        self.needs_reading: float | None = None  # A grant was held back for want of a reading begun at this time.

    @property
    def has_granted(self) -> bool:
        return bool(self._grants)

    def run(self, waiting: Sequence[KeptJob], new: Sequence[KeptJob], *, thorough: bool) -> None:
        """Serve the jobs that have tickets, and then each new one. `thorough` looks for stopped waiters."""
        self.waiting = {job.ticket.id: job for job in waiting}
        try:
            self._withdraw_duplicates()
            for job_id, job in list(self.waiting.items()):
                if self._has_outdated_terms(job, self.snapshot.tickets[job_id]) or (thorough and job.waiter.paused()):
                    self._guarded(job, self._readmit)
            self._serve_waiting()
            for job in new:
                self._guarded(job, self._serve_new)
            if new:
                self._serve_waiting()
        finally:
            self._confirm_grants()

    def run_for_first(self, uuids: Collection[str]) -> None:
        """Start the first waiter in the queue, if it is ours and its grant is among `uuids`. Change nothing else.

        Only those GPUs need be up to date in the reading. Anything unusual is left to a full pass.
        """
        first = self.snapshot.grant_to_first()
        if first is None:
            return
        ticket, grant = first
        job = self._keeper.job(ticket.id)
        if job is None or job.life.state is not State.WAITING or not all(uuid in uuids for uuid in grant.gpus):
            return
        if job.asked.resumed or self._has_outdated_terms(job, ticket) or job.waiter.paused():
            return
        if self._machine.confinement.exact and self._draft(job) != ticket:  # It may have joined a job since.
            return
        self._grant(job, ticket, grant)
        self._confirm_grants()

    def _has_outdated_terms(self, job: KeptJob, ticket: Ticket) -> bool:
        is_nested = ticket.parent or job.asked.outer_mark or job.asked.outer_job
        is_stale = job.waiter.admitted_under is not self._conditions or budgets.is_used_up(ticket, self.snapshot)
        return bool(is_stale or ticket.paused or is_nested)

    def _withdraw_duplicates(self) -> None:
        """Remove each waiter whose request already has GPUs under another ticket.

        That happens if a client asks again while its granted ticket is deleted, and it could then wait for its own
        GPUs. We hang up on the client, so that it asks once more and is given the restored ticket.
        """
        returned = [job for job in self.waiting.values() if job.asked.resumed]
        if not returned:
            return
        holders = {other.job.identity for other in self.snapshot.scan.holders}
        for job in returned:
            ticket = job.ticket
            if ticket.job.identity in holders:
                del self.waiting[ticket.id], self.snapshot.tickets[ticket.id]
                self.afterwards.append(partial(job.handle, on.Disconnected()))

    def _guarded(self, job: KeptJob, step: Callable[[KeptJob], None]) -> None:
        """Make one step for one job. An error takes that job out of this pass, and no other."""
        try:
            step(job)
        except Exception as error:
            if self.waiting.pop(job.ticket.id, None):
                self.snapshot.tickets.pop(job.ticket.id, None)
            refusal, self.has_errors = as_refusal(error), True
            is_transient = isinstance(error, DriverError | LedgerError | OSError)
            self.afterwards.append(partial(job.waiter.fail if is_transient else job.reject, refusal))

    def _draft(self, job: KeptJob) -> Ticket:
        """The job's ticket with its terms as of now."""
        ticket = job.ticket
        try:
            if ticket.is_suspended:  # It keeps the terms on which it started.
                ticket = transitions.with_reservations_and_limits(self._machine, ticket, self.snapshot)
            else:
                ticket = transitions.admitted(self._machine, ticket, job.asked, self.snapshot)
        except UsageError as error:
            # The GPU that it needs may be one that cannot be read just now. A job that was accepted then waits.
            if not self._reading.has_lost_gpu or (job.registration is None and not ticket.request.spooled):
                raise
            if job.registration is None:
                raise DriverError(str(error)) from None
        job.waiter.admitted_under = self._conditions
        paused = job.waiter.paused()
        return ticket._replace(paused=BUDGET if not paused and budgets.is_used_up(ticket, self.snapshot) else paused)

    def _readmit(self, job: KeptJob) -> None:
        if self.snapshot.now < job.waiter.retry_at:
            self.has_errors = True
            return
        was_paused = job.ticket.paused
        self._commit(job, self._draft(job))
        if job.registration and job.ticket.paused != was_paused:
            job.registration.wake_watchers()

    def _commit(self, job: KeptJob, ticket: Ticket) -> None:
        if job.registration:
            job.registration.commit(ticket)
        else:
            job.register(self._mutex, ticket)
        self.snapshot.tickets[ticket.id] = ticket

    def _serve_waiting(self) -> None:
        if not self.waiting:
            return
        plan = self.plan = self._checked_plan()
        for job in [self.waiting[job_id] for job_id in plan.grants if job_id in self.waiting]:
            self._guarded(job, partial(self._grant, ticket=job.ticket, grant=plan.grants[job.ticket.id]))
        for job_id, claim in plan.claims.items():
            if job_id in self.waiting and claim != (ticket := self.snapshot.tickets[job_id]).claim:
                self._guarded(self.waiting[job_id], partial(self._commit, ticket=ticket._replace(claim=claim)))

    def _checked_plan(self) -> Plan:
        """A plan in which our waiters that start, or are first in line, have just had their terms checked."""
        checked: set[int] = set()
        while True:
            plan = self._wakeups.plan(self.snapshot)
            leading = {*plan.grants, *(job_id for job_id, wait in plan.waits.items() if wait.front)}
            before = {job_id: self.snapshot.tickets[job_id] for job_id in leading - checked if job_id in self.waiting}
            for job_id in before:
                job = self.waiting[job_id]
                if self._machine.confinement.exact or job.waiter.paused():  # It may have joined a job since.
                    self._guarded(job, self._readmit)
            if all(self.snapshot.tickets.get(job_id) == ticket for job_id, ticket in before.items()):
                return plan
            checked |= before.keys()

    def _serve_new(self, job: KeptJob) -> None:
        ticket = self._draft(job)
        plan = self._wakeups.plan(self.snapshot, ticket)
        if not self.waiting:
            self.plan = plan
        grant = (transitions.adoption(ticket, self.snapshot) if job.asked.adopt else None) or plan.grants.get(ticket.id)
        if grant:
            self._grant(job, ticket, grant)
        elif not job.asked.dry_run and (job.asked.request.wait or plan.waits[ticket.id].cause == why.EVICTING):
            self._commit(job, ticket._replace(id=spooled.id_for(self._mutex, self._machine, ticket)))
            self.waiting[job.ticket.id] = job
        else:
            self.unanswered.append(Unanswered(job, ticket, plan))

    def _grant(self, job: KeptJob, ticket: Ticket, grant: Grant) -> None:
        machine, snapshot, reading = self._machine, self.snapshot, self._reading
        # A reading from before a release can miss what the job has left on the GPU.
        needed = max((snapshot.released.get(uuid, 0) for uuid in grant.gpus), default=0)
        if snapshot.now - reading.finished > FRESH:
            needed = max(needed, snapshot.now - FRESH / 2)
        if needed > reading.begun:
            self.needs_reading = max(self.needs_reading or 0, needed)
            return
        if job.running:
            resumed = ticket.resumed(snapshot.now, snapshot.policy.grace)._replace(epoch=system.epoch())
            self._commit(job, resumed._replace(protected=grant.protected))
            self.waiting.pop(ticket.id)
            self._grants.append((job, ticket, job.running.suspender.resume))
            return
        if job.registration is None and not job.asked.dry_run:
            ticket = ticket._replace(id=spooled.id_for(self._mutex, machine, ticket))
        running = transitions.granted(machine, ticket, grant, snapshot)
        if not running.request.is_old_sweep:
            running = machine.confinement.place(running, snapshot)
        if job_hooks.apply_to(running, machine.config.hooks):
            running = running._replace(hook=JOB_START)
        granted = transitions.announcement(machine, running, job.asked, snapshot)
        if job.asked.dry_run:
            self.afterwards += [partial(job.client.send, granted), partial(job.handle, on.Disconnected())]
            return
        self._commit(job, running)
        self.waiting.pop(ticket.id, None)
        self._grants.append((job, ticket, partial(job.hooks.prepare if running.hook else job.try_start, granted)))

    def _confirm_grants(self) -> None:
        """If the mutex was deleted during this pass, another keeper may have granted the same GPUs, so we step back."""
        is_valid = not self._grants or self._mutex.in_place
        for job, waiting_ticket, start in self._grants:
            if is_valid:
                self.afterwards.append(start)
            elif job.registration:
                job.registration.update(waiting_ticket)
                if not job.running:
                    job.registration.drop_backup()
                self.needs_reading = self.snapshot.now


def _conditions(snapshot: Snapshot) -> object:
    """What the terms of a request that is not nested depend on."""
    reservations = [(each.id, each.gpus, each.holder, each.start <= snapshot.now) for each in snapshot.reservations]
    return snapshot.policy, [_without_use(gpu) for gpu in snapshot.gpus], reservations


def _without_use(gpu: Gpu) -> Gpu:
    return gpu._replace(
        memory_used=None, utilization=None, processes=(), display=False, temperature=None, power=None, persistent=None
    )
