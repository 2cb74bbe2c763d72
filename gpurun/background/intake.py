"""Checking a submission, and storing it. Once this has returned, the job survives anything."""

import base64
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpurun.background import conditions, job_logs, publishing
from gpurun.background.dispatcher import Dispatcher
from gpurun.background.task_maker import Unstored
from gpurun.client import foreground
from gpurun.errors import GpurunError
from gpurun.host import linux, processes, system
from gpurun.model import listing as holds
from gpurun.model.handling import Handling
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.protocol.messages import LeaseRequest
from gpurun.protocol.submission import Submission
from gpurun.spool import context, dependencies, payloads, transitions
from gpurun.spool.rows import JOB, SWEEP, Environment, Payload, Program, Row

_ADMITTED_FOR = 30.0  # For so long, a request like one that could be granted is not checked again.
_RLIM_NLIMITS = 16  # The resource module of conda's Python does not name all of Linux's limits.
_LIMITS = [number for number in range(_RLIM_NLIMITS) if number != processes.RLIMIT_LOCKS]


def environment_of(pid: int, variables: Sequence[str], umask: int) -> Environment:
    """What the job is to inherit from the process that submits it."""
    limits: list[tuple[int, int, int]] = []
    with suppress(OSError):  # Some sandboxes refuse this. The job then has the dispatcher's limits.
        limits = [(number, *linux.prlimit(pid, number)) for number in _LIMITS]
    cpus = tuple(sorted(os.sched_getaffinity(pid)))
    return Environment(tuple(variables), umask, tuple(limits), cpus, os.getpriority(os.PRIO_PROCESS, pid))


def require_admissible(request: Request, handling: Handling, say: Callable[[str], None]) -> None:
    """Raise the keeper's refusal if the request could never be granted."""
    asked = LeaseRequest(request.requeued(), os.getpid(), processes.new_mark(), system.now(), quiet=handling.quiet)
    foreground.preview(asked._replace(outer_uuids=handling.outer_uuids), lambda *_: "", say)


class Intake:
    """Adds rows for one dispatcher. With `may_store` false, no command or environment is written to disk."""

    def __init__(self, dispatcher: Dispatcher, *, may_store: bool) -> None:
        self.context = context.own()
        self._dispatcher = dispatcher
        self._spool = dispatcher.spool
        self._may_store = may_store
        self._admitted: set[str] = set()  # Shapes.
        self._admitted_under: Policy | None = None
        self._admitted_until = 0.0

    def is_offered_at_once(self, submission: Submission) -> bool:
        """Whether the keeper's first answer will tell if the job can be granted. One that will not wait is."""
        request = submission.request
        if submission.total or submission.hold or request.after or request.after_any or request.begin is not None:
            return False
        return not request.wait or self._dispatcher.would_offer(transitions.shape_of(request))

    def check(self, submission: Submission, say: Callable[[str], None]) -> None:
        """Raise an error for a job that could never start."""
        self.require_dependencies(submission)
        if not self.is_admitted(submission.request):
            require_admissible(submission.request, submission.handling, say)
            self.note_admitted(submission.request)

    def is_admitted(self, request: Request) -> bool:
        """Whether a keeper has just accepted a request like this one, under the same policy."""
        machine = self._dispatcher.queue.machine
        machine.require_valid_policy()
        if self._admitted_under != machine.policy or system.now() > self._admitted_until:
            self._admitted, self._admitted_under = set(), machine.policy
            self._admitted_until = system.now() + _ADMITTED_FOR
        return transitions.shape_of(request) in self._admitted

    def note_admitted(self, request: Request) -> None:
        self._admitted.add(transitions.shape_of(request))

    def require_dependencies(self, submission: Submission) -> None:
        conditions.require_possible(self._spool, self._dispatcher.queue.machine, submission.request)

    def add(self, submission: Submission, environment: Environment, unstored: Unstored, *, foreground: bool) -> Row:
        """Store a job or a sweep under a new id."""
        name = job_logs.new_name()
        log = submission.output or (None if foreground else f"{name}.log")
        is_new_log = log is not None and unstored.log_fd is None and not os.path.lexists(log)
        if log and (unstored.log_fd is None or not submission.handling.named_log):
            job_logs.create(log, named=submission.handling.named_log)
        is_stored = submission.store and self._may_store
        directory = submission.directory if is_stored else ""
        handling = submission.handling._replace(folder=name if submission.total else "", directory=directory)
        submission = submission._replace(request=submission.request._replace(log=log), handling=handling)
        program = Program(submission.directory, submission.words, submission.template, submission.hooks)
        payload = Payload(program, environment, base64.b64decode(submission.lines))
        try:
            if submission.total:
                job_logs.make_folder(name)
            row = self._insert(submission, payload if is_stored else None, foreground)
        except GpurunError:
            self._dispatcher.publish_all()  # Root may have listed the job, and died before it could answer.
            if log and is_new_log:
                job_logs.remove_if_empty(log)
            raise
        self._keep_in_memory(row.key, unstored._replace(payload=None if is_stored else payload))
        return row

    def _keep_in_memory(self, key: int, unstored: Unstored) -> None:
        if unstored != Unstored():
            self._dispatcher.tasks.unstored[key] = unstored
        if unstored.payload and unstored.payload.program.hooks:
            self._dispatcher.announcer.unstored[key] = unstored.payload._replace(lines=b"")

    def _insert(self, submission: Submission, payload: Payload | None, foreground: bool) -> Row:
        spool, queue, request = self._spool, self._dispatcher.queue, submission.request
        held, begins = holds.BY_OWNER if submission.hold else None, transitions.begin_column(request)
        shown = request._replace(command=submission.handling.summary or request.command)
        listing = Listing(0, 0, shown, spool=publishing.token(spool), held=held, begins=begins)
        listing = listing._replace(
            is_sweep=bool(submission.total), process=publishing.own_process() if foreground else None
        )
        if not spool.in_place:
            spool.restore()
        self._dispatcher.writer.begin()
        with spool.publishing():  # Or another process could find the listing without its row, and end it.
            job_id = queue.add_listing(listing)
            try:
                with spool.transaction():
                    key = spool.insert(
                        kind=SWEEP if submission.total else JOB,
                        id=job_id,
                        held=held,
                        owner=self._dispatcher.lock,
                        boot=system.boot_id(),
                        stored=payload is not None,
                        foreground=foreground,
                        submitted=time.time(),
                        begins=begins,
                        expires=transitions.expiry_column(request),
                        total=submission.total,
                        **self.context._asdict(),
                        **transitions.option_columns(request, submission.handling),
                    )
                    if payload:
                        payloads.store(spool, key, payload)
                    if request.after or request.after_any:
                        dependencies.replace(spool, key, request.after_any, must_succeed=False)
                        dependencies.replace(spool, key, request.after, must_succeed=True)
                        self._dispatcher.publish(key)
                    return spool.rows("key = ?", key)[0]
            except GpurunError:
                self._unlist(job_id)
                raise

    def discard(self, row: Row) -> None:
        """Take back a job that the keeper has refused at once. Its id has not been printed."""
        with self._spool.publishing():
            with self._spool.transaction():
                self._spool.execute("DELETE FROM jobs WHERE key = ?", row.key)
            self._unlist(row.id)
        self._dispatcher.tasks.forget(row.key)
        self._dispatcher.announcer.unstored.pop(row.key, None)

    def _unlist(self, job_id: int) -> None:
        try:
            self._dispatcher.queue.update_listings((), [Outcome(job_id, "")])
        except GpurunError:
            self._dispatcher.publish_all()
