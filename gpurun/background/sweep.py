"""A sweep that a dispatcher is running: which of its lines are next, and what it does when they end."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from gpurun import log
from gpurun.agent import command, containers
from gpurun.background import conditions, job_logs, lines, sweep_report
from gpurun.background.offers import Offer, Report
from gpurun.background.sweep_health import SweepHealth
from gpurun.background.sweep_lines import SweepLines, log_path
from gpurun.background.sweep_output import Output
from gpurun.background.tasks import Finished, Started, Task
from gpurun.errors import GpurunError, Unavailable
from gpurun.host import system
from gpurun.model import hooks
from gpurun.model import listing as holds
from gpurun.model import ticket as causes
from gpurun.model.ticket import Progress
from gpurun.protocol.messages import LeaseRequest, Notice
from gpurun.spool import events, queries, transitions
from gpurun.spool.rows import RUNNING, WAITING, Row
from gpurun.spool.transitions import Result
from gpurun.state import outcomes
from gpurun.text import first_sentence, printable
from gpurun.units import format_duration

if TYPE_CHECKING:
    from gpurun.background.dispatcher import Dispatcher

_PUBLISH_INTERVAL = 2.0
_FIRST_REPORT_DELAY = 5.0  # These two are for the plain progress lines, where no bar can be drawn.
_REPORT_INTERVAL = 300.0


class Foreground(NamedTuple):
    """What a sweep has if it runs in the process that the user started."""

    output: Output
    asked: LeaseRequest  # This names the job that the sweep runs inside, if any.
    retype: Callable[..., str]
    is_watched: Callable[[], bool]  # Whether a progress bar can be seen.


class SweepRun:
    """It exists while the sweep has lines that run or could start. The spool has all that must outlast it."""

    def __init__(self, dispatcher: "Dispatcher", row: Row, foreground: Foreground | None) -> None:
        self.row = row
        self.refusal: GpurunError | None = None  # Why the keeper refuses its lines.
        self.stop: Result | None = None  # Why it is to end early. The spool is told at the next update.
        self.is_reporting = False  # It is over, and its last messages are being written.
        self._dispatcher = dispatcher
        self._spool = dispatcher.spool
        self._foreground = foreground
        self._payload = dispatcher.tasks.payload_of(row)
        self._lines = SweepLines(self._spool, row.key, self._payload)
        self._log_fd = None if foreground else self._open_log()
        self._output = foreground.output if foreground else Output(self._log_fd or -1, self._log_fd or -1)
        self.health = SweepHealth(self, self._spool, foreground.asked if foreground else None)
        self._cancelled: set[int] = set()
        self._said: set[str] = set()
        self._durations = (0, 0.0)  # The number of lines that have succeeded, and their total time.
        self._published: tuple[Progress | None, float] = (None, 0.0)
        self._is_listed_as_started = False
        self._next_report = system.now() + _FIRST_REPORT_DELAY

    def _open_log(self) -> int:
        unstored = self._dispatcher.tasks.unstored.get(self.row.key)
        if unstored and unstored.log_fd is not None:
            return os.dup(unstored.log_fd)
        return job_logs.open_log(self.row.request.log or os.devnull, named=self.row.handling.named_log)

    @property
    def offers(self) -> list[Offer]:
        return [offer for offer in self._dispatcher.offers.values() if offer.row.sweep == self.row.key]

    def say(self, text: str) -> None:
        if not self.is_reporting:
            self._output.say(text)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    # Which lines are next.

    def next_lines(self, limit: int) -> list[Row]:
        row = self.row = self._spool.row(self.row.key) or self.row
        if self.is_reporting or self.stop or row.cause or row.held or row.blockers or row.begins:
            return []
        waiting = self._lines.first_waiting(limit)
        max_parallel = row.handling.max_parallel
        if max_parallel is None:
            return waiting
        return waiting[: max(max_parallel - queries.running_lines(self._spool, row.key), 0)]

    def task_for(self, row: Row) -> Task:
        sweep, template, line = self.row, self._lines.template, self._lines.line_of(row)
        words, request, handling = lines.words(line, template), sweep.request, sweep.handling
        request = request._replace(
            name=f"{request.name} [{line.number}]" if request.name else "",
            command=lines.shown(line, template),
            avoid=self.health.gpus_to_avoid(line.number),
            log=log_path(handling.folder, line.number),
            sweep=sweep.id,
            line=line.number,
            will_retry=row.failures < handling.retries,
        )
        if containers.container_run(command.split(words, {}).words):
            request = request._replace(container=True, kill_leftovers=False)
        task = self._dispatcher.tasks.task(row, sweep, request, self._payload)
        if self._foreground:
            outer = self._foreground.asked
            task = task._replace(asked=task.asked._replace(outer_mark=outer.outer_mark, outer_job=outer.outer_job))
        return task._replace(words=words)

    # What happens to them.

    def take_report(self, offer: Offer, report: Report) -> None:
        number = offer.row.line
        if isinstance(report, Notice):
            self.say(report.text)
        elif isinstance(report, Started):
            self._output.follow(number, offer.task.asked.request.log or "", report.log_offset)
        elif isinstance(report, Finished):
            self._output.finish(number)
            self._note_end(offer, report)

    def _note_end(self, offer: Offer, report: Finished) -> None:
        result, duration = report.result, system.now() - offer.started_at
        if result.succeeded:
            self._durations = self._durations[0] + 1, self._durations[1] + duration
        elif offer.granted and not (causes.queues_again(self.row.request, result.cause) or self.stop or self.row.cause):
            where = f" on GPU {','.join(offer.granted.labels)}" if offer.granted.labels else ""
            again = " It will run again." if report.again else ""
            self.say(f"line {offer.row.line} failed{where}: {sweep_report.failure(result)}.{again}")
        self.health.note_end(offer, report)

    def refuse(self, error: GpurunError) -> None:
        """The keeper will not grant a line's request."""
        row = self._spool.row(self.row.key) or self.row
        if isinstance(error, Unavailable):
            if row.state == WAITING:  # The timeout applies only to the first line.
                self.refusal, self.stop = error, Result(causes.WAIT_TIMEOUT)
        elif self._foreground:
            self.refusal, self.stop = error, Result(causes.LEFT, detail=first_sentence(error))
        elif not row.held:
            self.refusal = error
            transitions.hold(self._spool, row.key, holds.REFUSED)

    def update(self) -> None:
        """End the running lines if the sweep is being ended, show its progress, and conclude it once it is over."""
        if self.is_reporting:
            return
        row = self.row = self._spool.row(self.row.key) or self.row
        counts = queries.counts(self._spool, row.key)
        if self.stop or row.cause:
            self._end_lines()
        if self.stop and not row.cause:
            transitions.end(self._spool, row.key, self.stop)
        self.health.update()
        is_idle = not counts.running and not self.offers
        if is_idle and (self.stop or row.cause or not counts.left):
            self._conclude(counts)
        elif is_idle and (row.held == holds.FAILURES or (not self._foreground and (row.held or row.blockers))):
            self._set_aside(counts)
        else:
            self._show_progress(counts)

    def _end_lines(self) -> None:
        for offer in self.offers:
            if offer.is_waiting:
                offer.withdraw()
        for line in self._spool.rows("sweep = ? AND state = ?", self.row.key, RUNNING):
            if line.id not in self._cancelled:
                self._cancelled.add(line.id)
                try:
                    self._dispatcher.queue.cancel(line.id)
                except GpurunError as error:
                    log.warning(f"cannot cancel job {line.id}, so it is killed", error)
                    if line.key in self._dispatcher.offers:
                        self._dispatcher.offers[line.key].kill()

    # Its progress and its end.

    def _show_progress(self, counts: Progress) -> None:
        now, (published, published_at) = system.now(), self._published
        if counts != published and (not self._is_listed_as_started or now >= published_at + _PUBLISH_INTERVAL):
            self._published, self._is_listed_as_started = (counts, now), self.row.started is not None
            self._dispatcher.publish(self.row.key)
        if self.row.handling.quiet:
            return
        if self._foreground and self._foreground.is_watched():
            self._output.show_bar(sweep_report.bar(counts, self._activity(counts)))
        elif now >= self._next_report:
            self._next_report = now + _REPORT_INTERVAL
            self.say(f"{sweep_report.totals(counts)}, {self._activity(counts)}.")

    def _activity(self, counts: Progress) -> str:
        """What the sweep is doing now, such as `2 running, 5m left`, or why it waits."""
        row, offers = self.row, self.offers
        if row.held:
            return f"{counts.running} running, held until: gpuctl release {row.id}"
        if row.blockers or row.begins:
            return "waiting for other jobs" if row.blockers else "waiting for its time to begin"
        if not counts.running and (queued := next((offer.queued for offer in offers if offer.queued), None)):
            return f"waiting: {queued.reason}"
        text, (count, total) = f"{counts.running} running", self._durations
        elapsed = [system.now() - offer.started_at for offer in offers if offer.is_running]
        if count and elapsed and (left := sweep_report.time_left(counts, total / count, elapsed)):
            text += f", {format_duration(round(left))} left"
        return text

    def _conclude(self, counts: Progress) -> None:
        row, has_succeeded = self.row, counts.done == counts.total
        result = conditions.result_in(row) if row.cause else self.stop
        result = Result(causes.EXITED, 0) if has_succeeded else result or sweep_report.failed(counts)
        retype = self._foreground.retype if self._foreground else None
        with self._spool.transaction():
            if queries.counts(self._spool, row.key) != counts:  # Its failed lines have just been retried.
                return
            report = None if has_succeeded else sweep_report.ending(row, counts, self._lines, retype)
            transitions.close(self._spool, row, result)
        self.row = self._spool.row(row.key) or row
        if self.refusal:
            self.say(str(self.refusal))
        elif result.cause != causes.EXITED and not self.stop:
            self.say(f"sweep {row.id} {outcomes.what_happened(result)}.")
        if report:
            self._output.say(report)
        elif not row.handling.quiet:
            self.say(f"{sweep_report.totals(counts)}. The logs are in {printable(row.handling.folder)}")
        self._dispatcher.tasks.forget(row.key)
        self._close()

    def _set_aside(self, counts: Progress) -> None:
        """The sweep is held. One in the foreground becomes a background sweep, so that its process can exit."""
        row = self.row
        too_many_failures = f"{row.failures} of its lines have failed (--max-failures)."
        if self._foreground and not row.stored:  # It exists only in this process, so it could never be released.
            self.say(f"sweep {row.id} stops: {too_many_failures}")
            self._conclude(counts)
            return
        if self._foreground:
            with self._spool.transaction():
                self._spool.update(row.key, foreground=False, owner=None)
        if row.held in (holds.FAILURES, holds.REFUSED):
            with self._spool.transaction():
                events.add(self._spool, row, hooks.HELD)
            why = str(self.refusal) if self.refusal else too_many_failures
            self.say(f"sweep {row.id} is held: {why}\nTo go on with the rest: gpuctl release {row.id}")
            retype = self._foreground.retype if self._foreground else None
            self._output.say(sweep_report.ending(row, counts, self._lines, retype))
        self._close()

    def _close(self) -> None:
        self.is_reporting = True
        self._dispatcher.publish(self.row.key)
        if self._foreground:
            self._output.close()
            self._forget()
        else:
            self._output.close(partial(self._dispatcher.loop.call_from_thread, self._forget))

    def _forget(self) -> None:
        if self._log_fd is not None:
            os.close(self._log_fd)
        del self._dispatcher.sweeps[self.row.key]
        self._dispatcher.wake()
