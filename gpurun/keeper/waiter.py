"""What a keeper remembers about a request while it waits, and what it tells the client about the wait."""

from typing import TYPE_CHECKING

from gpurun import log
from gpurun.driver.timeouts import SLOW, SLOW_NOTICE
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import processes, system
from gpurun.keeper import events as on
from gpurun.keeper.states import QUEUED
from gpurun.keeper.wakeups import TAKE_WITHIN
from gpurun.model import plan as why
from gpurun.model import ticket as causes
from gpurun.model.plan import Wait
from gpurun.model.ticket import Claim, Record
from gpurun.protocol import wire
from gpurun.protocol.messages import Notice, Queued, Refused
from gpurun.state import accounting, explain, outcomes
from gpurun.text import first_sentence

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

RETRY_INTERVAL = 2.0
_SETTLE = TAKE_WITHIN + 2  # How long a request that will not wait lets the machine settle before it is refused.


class Waiter:
    """One wait of one job."""

    def __init__(self, job: "KeptJob") -> None:
        self._job = job
        self.after = {*job.asked.request.after, *job.asked.request.after_any}  # The jobs that have yet to end.
        self.admitted_under: object = None  # The conditions under which the ticket's terms were last worked out.
        self.retry_at = 0.0  # After an error, it is passed over until then.
        self.report_at = 0.0
        self._told: Queued | None = None
        self._obstacle = "the NVIDIA driver has not answered yet"
        self._refusable_since: float | None = None
        self._missing_since: float | None = None
        job.keeper.loop.schedule(
            self._say_driver_is_slow, None if job.registration or job.asked.granted else system.now() + SLOW
        )

    def note_reading(self) -> None:
        """The request no longer waits for the driver's first answer."""
        self._job.keeper.loop.schedule(self._say_driver_is_slow, None)

    def close(self) -> None:
        self._job.keeper.loop.forget(self._say_driver_is_slow)

    def paused(self) -> str | None:
        """Why the request must be passed over now, if it must."""
        if self._job.ticket.suspension:
            return self._paused_while_suspended()
        if self.after:
            return causes.AFTER
        asked = self._job.asked
        if asked.request.begin is not None and system.now() < asked.request.begin:
            return causes.BEGIN
        found = (processes.process(pid) for pid in (asked.pid, asked.dispatcher) if pid)
        return causes.STOPPED if any(process and process.stopped for process in found) else None

    def _paused_while_suspended(self) -> str | None:
        job, suspension = self._job, self._job.ticket.suspension
        assert suspension is not None and job.running is not None
        if suspension.held_by is not None:
            return causes.HELD
        if system.now() < job.running.suspender.resume_at:
            return causes.TROUBLE
        if system.now() < job.running.suspender.makes_way_until:
            return causes.MAKING_WAY
        # Its user may have pressed Ctrl-Z. We never stop a process that a shell watches.
        found = map(processes.process, (job.ticket.job.pid, suspension.pid))
        stopped = [process for process in found if process and process.stopped]
        is_frozen = job.keeper.machine.confinement.exact
        return causes.STOPPED if any(is_frozen or each.pid in suspension.watched for each in stopped) else None

    def check_dependencies(self) -> None:
        """Drop the jobs that have ended from `after`, and reject the request if one that had to succeed has not."""
        job, machine = self._job, self._job.keeper.machine
        for number in sorted(self.after - machine.scanner.own.keys()):
            fate = accounting.find_job(machine, number)
            if fate is None and job.registration:
                self._missing_since = self._missing_since or system.now()
                if system.now() - self._missing_since < accounting.RESTORE_WITHIN:
                    return
            if fate is None:
                raise UsageError(explain.no_such_dependency(number))
            if isinstance(fate, Record) and not fate.succeeded and number in job.asked.request.after:
                detail = outcomes.failed_dependency(number, fate)
                job.handle(on.Rejected(causes.DEPENDENCY, detail, Refused.of(GpurunError(f"cancelled: {detail}."))))
                return
            if isinstance(fate, Record):
                self.after.remove(number)
        self._missing_since = None

    def report(self, news: Queued, wait: Wait, *, unsettled: bool) -> None:
        """Tell the client how things stand, or refuse it if it will not wait.

        `unsettled` says that a GPU may be free in a moment, without any job having to end.
        """
        job, now = self._job, system.now()
        if job.asked.request.wait or job.asked.dry_run or (job.registration and wait.cause == why.EVICTING):
            self._tell(news)
        if job.asked.dry_run:
            job.handle(on.Disconnected())
        if job.asked.request.wait or job.asked.dry_run:
            return
        paused = self.paused()
        hooks = job.keeper.machine.config.hooks
        settle = _SETTLE + (hooks.timeout if hooks.job_end else 0)
        patience = _SETTLE if paused else 0
        if unsettled:
            patience = settle
        if wait.cause == why.EVICTING:
            patience = settle + job.keeper.machine.policy.grace + (job.ticket.claim or Claim()).delay
        self._refusable_since = self._refusable_since or now
        if now - self._refusable_since >= patience and paused != causes.STOPPED:
            job.handle(on.Rejected(causes.WAIT_TIMEOUT, "", self.refusal("", news)))

    def refusal(self, preface: str, news: Queued | None = None) -> Refused:
        news = news or self._told or Queued(0, 0, self._obstacle, "")
        message = "\n  ".join((f"{preface}{news.reason}.", *news.holders))
        return Refused(Unavailable.__name__, message, news.fits_within, news.over_budget)

    def fail(self, error: GpurunError) -> None:
        """Hours of waiting are not thrown away for a fault that may pass, so a waiter with a ticket is only paused."""
        job = self._job
        if job.life.state not in QUEUED:
            return
        if job.registration is None or not job.asked.request.wait:
            job.reject(error)
            return
        if job.ticket.paused != causes.TROUBLE:
            log.warning(f"job {job.ticket.id} is passed over until this error clears", error)
        self.admitted_under, self.retry_at = None, system.now() + RETRY_INTERVAL
        job.registration.update(job.ticket._replace(paused=causes.TROUBLE))
        self.tell_reason(first_sentence(error))

    def report_stuck_mutex(self, error: GpurunError) -> None:
        job, reason = self._job, first_sentence(error)
        if not job.asked.request.wait:
            job.reject(error)
        elif job.registration:
            self.tell_reason(reason)
        elif reason != self._obstacle:
            self._obstacle = reason
            self._say(f"waiting, because {error}")

    def tell_reason(self, reason: str) -> None:
        self._tell(Queued(self._job.ticket.id, self._told.place if self._told else 1, reason, ""))

    def _tell(self, news: Queued) -> None:
        if news != self._told and self._job.client.send(news, droppable=True):
            log.debug(f"job {news.id} waits in place {news.place}: {news.reason}")
            self._told = news

    def _say_driver_is_slow(self) -> None:
        if self._job.life.state in QUEUED:
            self._say(SLOW_NOTICE)

    def _say(self, text: str) -> None:
        """The client shows this itself if it can, since a detached job's stderr is only its log."""
        client = self._job.client
        if self._job.asked.quiet:
            return
        if client.version >= wire.AGENT_VERSION:
            client.send(Notice(text), droppable=True)
        else:
            client.notify(text)
