"""The dispatcher's side of one client: from its submission to the id, or the error, that it is to print."""

import os
from collections.abc import Callable
from functools import partial

from gpurun.agent import display, hints
from gpurun.background import intake, job_logs
from gpurun.background.dispatcher import Dispatcher
from gpurun.background.intake import Intake
from gpurun.background.offers import Report
from gpurun.background.task_maker import Unstored
from gpurun.background.tasks import Fault, Started
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import system
from gpurun.keeper.refusals import as_refusal
from gpurun.protocol import context, words
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest, Notice, Queued, Refused
from gpurun.protocol.submission import Submission
from gpurun.spool.rows import SWEEP, Environment, Row
from gpurun.spool.wakeups import Wakeups
from gpurun.state import explain
from gpurun.text import counted

_MAX_TRIES = 3
_INTERRUPTED = "the client has been interrupted."
_EXIT_WITHIN = 0.003  # The forks for a job would compete with its submitter, which is exiting.


class AwaitingTickets:
    """The jobs whose ids have been given out just before they get tickets. A user's next command waits for those."""

    def __init__(self, dispatcher: Dispatcher, own_context: bytes) -> None:
        self._dispatcher = dispatcher
        self._keys: set[int] = set()
        self._callers = Wakeups(dispatcher.loop, context.number(own_context), self._answer_if_none)
        dispatcher.after_update = self._drop_ticketed

    def add(self, row: Row) -> None:
        self._keys.add(row.key)
        self._dispatcher.loop.schedule(self._dispatcher.update, system.now() + _EXIT_WITHIN)

    def _drop_ticketed(self) -> None:
        offers, is_settled = self._dispatcher.offers, self._dispatcher.is_settled
        self._keys = {key for key in self._keys if not is_settled and not (key in offers and offers[key].has_reported)}
        self._answer_if_none()

    def _answer_if_none(self) -> None:
        if not self._keys:
            self._callers.answer()


class Submitter:
    """A client that has sent a submission. `on_close` is called once it has had its answer."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        job_intake: Intake,
        awaiting_tickets: AwaitingTickets,
        channel: Channel,
        submission: Submission,
        on_close: Callable[[], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._intake = job_intake
        self._awaiting_tickets = awaiting_tickets
        self._channel = channel
        self._submission = submission
        self._on_close = on_close
        self._had_log = bool(submission.output and os.path.lexists(submission.output))

    def submit(self, pid: int, umask: int) -> None:
        """The answer waits for the job's ticket only if the keeper may refuse it, or a person is to hear of it."""
        submission, fds = self._submission, self._channel.take_fds()
        directory_fd = fds.pop(0) if submission.sends_directory else None
        unstored = Unstored(None, directory_fd, fds.pop(0) if submission.sends_output else None)
        row = None
        try:
            is_offered = self._intake.is_offered_at_once(submission)
            is_certain = self._intake.is_admitted(submission.request) and submission.request.wait
            if not is_offered:
                self._intake.check(submission, self.say)
            row = self._add(pid, umask, unstored)
            if is_offered and is_certain and not submission.announce:
                self._accept(row, "")
                self._awaiting_tickets.add(row)
            elif is_offered:
                self._dispatcher.listeners[row.key] = partial(self._take_report, row)
                self._dispatcher.offer(row, wait=submission.request.wait)
            else:
                if row.kind == SWEEP or row.blockers or row.begins or row.expires:
                    self._dispatcher.update()
                self._accept(row, self._state_sentence(row))
        except Exception as error:
            if row is None:
                unstored.close()
            self._refuse(row, as_refusal(error))

    def _add(self, pid: int, umask: int, unstored: Unstored) -> Row:
        submission = self._submission
        try:
            environment = intake.environment_of(pid, submission.variables, umask)
        except ProcessLookupError:
            raise GpurunError(_INTERRUPTED) from None
        for _ in range(_MAX_TRIES - 1):
            try:
                return self._add_unless_gone(environment, unstored)
            except LedgerError:
                if not submission.request.wait:
                    raise
                # The keeper waits for a ledger that is locked, and says for whom. It refuses for any other fault.
                intake.require_admissible(submission.request, submission.handling, self.say)
        return self._add_unless_gone(environment, unstored)

    def _add_unless_gone(self, environment: Environment, unstored: Unstored) -> Row:
        if system.ready([self._channel.fileno()], 0):
            raise GpurunError(_INTERRUPTED)
        return self._intake.add(self._submission, environment, unstored, foreground=False)

    def _take_report(self, row: Row, report: Report | None) -> None:
        if isinstance(report, Started | Queued):
            self._intake.note_admitted(self._submission.request)
        if isinstance(report, Notice):
            self.say(report.text)
        elif isinstance(report, Refused):
            submission = self._submission
            retype = partial(hints.retyped, submission.typed, submission.words)
            self._refuse(row, display.refusal(report, LeaseRequest(submission.request, 0, 0, 0), retype))
        elif isinstance(report, Fault):
            self._refuse(row, GpurunError(report.text))
        elif isinstance(report, Started):
            self._accept(row, display.started(report.granted, None))
        elif isinstance(report, Queued):
            self._accept(row, f"job {row.id} is queued, {display.queue_status(report)}.")
        else:
            self._accept(row, f"job {row.id} is queued.")

    def _state_sentence(self, row: Row) -> str:
        subject = f"job {row.id}, a sweep of {counted(row.total, 'line')}," if row.kind == SWEEP else f"job {row.id}"
        if row.held:
            return f"{subject} is held. To let it start: gpuctl release {row.id}"
        if row.begins:
            return f"{subject} is queued: {explain.not_before(row.begins)}."
        return f"{subject} is queued."

    def _accept(self, row: Row, state_sentence: str) -> None:
        self._dispatcher.listeners.pop(row.key, None)
        if self._submission.announce and not self._submission.handling.quiet:
            self.say(state_sentence)
            self.say(f"to follow it: gpuctl logs -f {row.id}")
        self._close(words.encode(words.QUEUED, b"%d" % row.id) + words.encode(words.EXIT, b"0"))

    def _refuse(self, row: Row | None, error: GpurunError) -> None:
        if row:
            self._dispatcher.listeners.pop(row.key, None)
            try:
                self._intake.discard(row)
            except GpurunError:  # The job is stored, and will be offered again.
                self.say(f"warning: {error}")
                self._accept(row, f"job {row.id} is queued.")
                return
            if row.request.log and not self._had_log:
                job_logs.remove_if_empty(row.request.log)
        self.say(str(error))
        self._close(words.encode(words.EXIT, b"%d" % error.status))

    def say(self, text: str) -> None:
        self._channel.send_part(words.encode(words.WRITE, f"gpurun: {text}\n".encode(errors="backslashreplace")))

    def _close(self, answer: bytes) -> None:
        self._channel.send_part(answer)
        self._on_close()
