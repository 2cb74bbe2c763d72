"""The supervisor: the parent of one background job or line, which records the job's start and end in the spool.

It needs neither the dispatcher nor the agent for that, so the exit status is kept whichever of those dies.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpurun import log
from gpurun.agent import display
from gpurun.background import diagnosis, job_process
from gpurun.background.job_process import JobProcess
from gpurun.background.tasks import Fault, Finished, Kill, Started, Task, Withdraw
from gpurun.client.connection import KeeperConnection, KeeperMessage
from gpurun.errors import GpurunError
from gpurun.host import daemon, limits, oom, system
from gpurun.host.system import ready
from gpurun.ledger.backlog import Backlog
from gpurun.model import failure as failures
from gpurun.model.ticket import EXITED, PREEMPTED, queues_again
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Ending, Exited, Granted, LeaseRequest, Notice, Queued, Refused
from gpurun.spool import transitions
from gpurun.spool.database import Damaged, Spool, SpoolError
from gpurun.spool.transitions import Result

TITLE = "gpurun-detached"
_POLL_INTERVAL = 0.5
_SPOOL_PATIENCE = 3.0  # A GPU is idle meanwhile, and a keeper waits only a little longer for the exit status.
_RETRY_INTERVAL = 0.5
_KEEPER_PATIENCE = 5.0
_REVIVE_DELAY = 0.5  # A dispatcher that keeps dying must not be started without a pause.


class Owner(NamedTuple):
    """What all the supervisors of one dispatcher need of it."""

    spool_path: str
    lock: int
    backlog: Backlog
    revive: Callable[[], object] | None  # Starts another dispatcher. A sweep in the foreground has none.


def main(task: Task, owner: Owner, log_fd: int, dispatcher: Channel) -> None:
    """Run in a process that the dispatcher has just forked."""
    os.setsid()
    os.dup2(log_fd, 2)
    daemon.close_all_except({2, dispatcher.fileno(), owner.backlog.fd, task.directory_fd or 2})
    daemon.default_signals()
    daemon.set_title(TITLE)
    with suppress(OSError):  # The CPUs may be gone, and a process can only become nicer.
        os.sched_setaffinity(0, task.environment.cpus)
        os.setpriority(os.PRIO_PROCESS, 0, task.environment.niceness)
    try:
        Supervisor(task, owner, dispatcher).run()
    except (GpurunError, OSError, MemoryError) as error:
        # None of these is the job's fault, so the dispatcher offers it again later.
        dispatcher.send(Fault(str(limits.explain(error) or error)))


class Supervisor:
    """Asks for the lease, starts the job, and queues it again if it is preempted."""

    def __init__(self, task: Task, owner: Owner, dispatcher: Channel) -> None:
        self._task = task
        self._owner = owner
        self._dispatcher: Channel | None = dispatcher
        self._spool: Spool | None = None
        self._run_lock: int | None = None  # Set while the spool says that the job runs.
        self._is_leaving = False
        self._has_waited = False
        self._has_complained = False
        self._refused: Refused | None = None
        self._cause: str | None = None  # Why gpurun ends the job.
        self._log_offset = 0
        self._oom_kills = oom.OomKills()
        self._child = JobProcess(task)
        self._connection = KeeperConnection(self._with_child(task.asked))

    def _with_child(self, asked: LeaseRequest) -> LeaseRequest:
        return asked._replace(pid=self._child.handle.pid, mark=self._child.mark, supervised=True)

    def run(self) -> None:
        while self._wait_for_start():
            self._wait_for_end()
            if not self._finish():
                return
        self._leave()

    # Before the start.

    def _wait_for_start(self) -> bool:
        while self._run_lock is None:
            if self._is_leaving or self._refused or not self._advance():
                return self._run_lock is not None
        return True

    def _start(self, granted: Granted, locks: list[int]) -> None:
        """The start is on disk before the job begins, so no crash can make it run twice."""
        task, attempt = self._task, None
        self._read_dispatcher()
        try:
            listing = self._owner.backlog.find(task.listed_id, os.geteuid())
            if not self._is_leaving and not (listing and listing.order):
                job_process.reopen_if_deleted(task, 2)
                spool = self._open_spool()
                lock = spool.take_lock()
                attempt = transitions.start(spool, task.key, self._owner.lock, task.revision, granted.id, lock)
        except GpurunError as error:
            if error.transient:  # Otherwise it is about the log, and the dispatcher meets it at the next offer.
                self._tell(Fault(str(error)))
        if attempt is None:
            self._is_leaving = True
            self._child.dismiss()
            return
        self._run_lock = lock
        self._log_offset = os.fstat(2).st_size
        started = Started(granted, attempt, self._log_offset)
        self._child.start(started, locks)
        self._tell(started)
        self._oom_kills = oom.OomKills()
        self._oom_kills.update()

    def _leave(self) -> None:
        """Give up the ticket. A grant that crosses with this is given back, and the job stays in the spool."""
        if self._refused:
            self._tell(self._refused)
            if self._has_waited:  # Otherwise the submitter is told.
                display.say(self._refused.message)
        else:
            self._connection.keeper.send(Exited(GpurunError.status, again=True, unused=True))
            self._await_keeper(_KEEPER_PATIENCE)
        self._child.reap()
        self._revive_dispatcher()

    # After the start.

    def _wait_for_end(self) -> None:
        while self._advance():
            if self._dispatcher is None:
                self._revive_dispatcher()

    def _finish(self) -> bool:
        """Record the end. Returns whether the job has been queued again with the same ticket."""
        status = self._child.reap()
        failure = None
        if status and not self._cause:
            failure = diagnosis.diagnose(status, 2, self._log_offset, self._oom_kills)
        result = Result(self._cause or EXITED, status, failures.WORDS[failure.kind] if failure else "")
        again = self._record(result)
        if again and self._cause == PREEMPTED and self._dispatcher and not self._refused and self._requeue(result):
            return True
        request = self._task.asked.request
        is_expected_again = queues_again(request, self._cause) or (result.may_be_retried and request.will_retry)
        self._connection.keeper.send(Exited(status, is_expected_again if again is None else again, failure=failure))
        if self._cause == PREEMPTED:  # The keeper would wait for a new request.
            self._connection.keeper.close()
        while again is None:  # The GPU is free by now, so waiting for room on the disk costs nothing.
            time.sleep(_RETRY_INTERVAL)
            again = self._record(result)
        self._tell(Finished(result, again))
        if self._cause != PREEMPTED:
            self._await_keeper(None if again else _KEEPER_PATIENCE)
        self._revive_dispatcher()
        return False

    def _record(self, result: Result) -> bool | None:
        """Returns whether the job waits again, or None if the spool cannot be written now."""
        try:
            return transitions.finish(self._open_spool(), self._task.key, self._run_lock or 0, result)
        except SpoolError as error:
            is_gone = self._dispatcher is None and not os.path.exists(self._owner.spool_path)
            if isinstance(error, Damaged) or is_gone:  # Only the history can have the result.
                return False
            if not self._has_complained:
                self._has_complained = True
                self._tell(Fault(str(error)))
            return None

    def _requeue(self, result: Result) -> bool:
        status = result.status or 0
        try:
            self._child = JobProcess(self._task)
        except OSError:  # The dispatcher offers the job again.
            return False
        log.debug(f"job {self._task.listed_id} was preempted, and queues again")
        self._run_lock = self._cause = None
        asked = self._connection.asked
        self._connection.keeper.send(Exited(status))
        self._connection.ask_again(self._with_child(asked._replace(request=asked.request.requeued())))
        self._tell(Finished(result, again=True, keeps_ticket=True))
        return True

    # Events.

    def _advance(self) -> bool:
        """Wait for something to happen, and handle it. Returns whether the child is still alive."""
        fds = [] if self._refused else self._connection.fds()
        if self._child.handle.fd is not None:
            fds.append(self._child.handle.fd)
        timeout = oom.INTERVAL if len(fds) > 1 else _POLL_INTERVAL  # The keeper or the child has no descriptor.
        ready([*fds, self._dispatcher.fileno()] if self._dispatcher else fds, timeout)
        self._read_dispatcher()
        # The keeper sends the cause before it signals the job. So check the child first, and then read the messages.
        alive = self._child.handle.alive
        if alive and self._run_lock is not None:
            self._oom_kills.update()
        self._is_leaving = self._is_leaving or (not alive and self._run_lock is None)
        while self._refused is None and (message := self._connection.receive(0, restart=alive)):
            self._handle(message)
        return alive

    def _handle(self, message: KeeperMessage) -> None:
        if isinstance(message, Refused):
            self._refused = message
        elif isinstance(message, Ending):
            self._cause = message.cause
        elif isinstance(message, Notice | Queued):
            self._has_waited = self._has_waited or isinstance(message, Queued)
            self._tell(message, droppable=True)
            with suppress(SpoolError):  # Opening it now only makes the start quicker.
                self._open_spool()
        else:
            locks = self._connection.keeper.take_fds()
            if self._run_lock is None:
                self._start(message, locks)
            for lock in locks:
                os.close(lock)

    def _read_dispatcher(self) -> None:
        try:
            while self._dispatcher and (message := self._dispatcher.receive(Withdraw, Kill, timeout=0)) is not None:
                self._is_leaving = self._is_leaving or self._run_lock is None
                if isinstance(message, Kill):
                    self._child.kill()
        except EOFError:
            self._dispatcher, self._is_leaving = None, True

    def _await_keeper(self, timeout: float | None) -> None:
        """Wait until the keeper hangs up. The ticket is gone by then, so the same id can be offered again."""
        keeper = self._connection.keeper
        give_up_at = None if timeout is None else system.now() + timeout
        with suppress(EOFError):
            while keeper.read_line(None if give_up_at is None else give_up_at - system.now()) is not None:
                for lock in keeper.take_fds():
                    os.close(lock)
                self._child.dismiss()

    def _tell(self, message: object, *, droppable: bool = False) -> None:
        if self._dispatcher:
            self._dispatcher.send(message, droppable=droppable)

    def _open_spool(self) -> Spool:
        if self._spool and not self._spool.in_place:  # The dispatcher writes it again if it has been deleted.
            self._spool.close()
            self._spool = None
        self._spool = self._spool or Spool(self._owner.spool_path, patience=_SPOOL_PATIENCE)
        return self._spool

    def _revive_dispatcher(self) -> None:
        self._read_dispatcher()
        revive = self._owner.revive
        if self._dispatcher is None and revive:
            self._owner = self._owner._replace(revive=None)
            ready([] if self._child.handle.fd is None else [self._child.handle.fd], _REVIVE_DELAY)
            with log.on_failure("cannot start another dispatcher", GpurunError, OSError, EOFError):
                revive()
