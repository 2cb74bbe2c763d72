"""A sweep in the foreground. It is stored like any other, but this process is its dispatcher."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import gpurun.agent.start  # A sweep may need these two after an upgrade has moved them.
import gpurun.client.root_queue  # noqa: F401
from gpurun.agent import display
from gpurun.background import intake
from gpurun.background.dispatcher import Dispatcher
from gpurun.background.intake import Intake
from gpurun.background.sweep import Foreground, SweepRun
from gpurun.background.sweep_output import Output
from gpurun.background.task_maker import Unstored
from gpurun.errors import GpurunError, Unavailable
from gpurun.host import linux
from gpurun.host.daemon import above_stdio
from gpurun.host.loop import Loop
from gpurun.model.ticket import CANCELLED, EXITED, LOST, WAIT_TIMEOUT
from gpurun.protocol import context
from gpurun.protocol.messages import LeaseRequest
from gpurun.protocol.submission import Submission
from gpurun.spool import database, location, payloads
from gpurun.spool.transitions import Result
from gpurun.text import counted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LAST_OUTPUT_WITHIN = 2.0  # After a signal, output that nobody reads is not waited for any longer.


def run(submission: Submission, asked: LeaseRequest, output_fd: int, retype: Callable[..., str]) -> int:
    """Run the sweep, and return its exit status. If a signal has stopped it, die of that signal."""
    context.pin(context.own())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, exit statuses would be lost.
    where = location.usable()
    spool = database.open_checked(where.path, display.say)
    payloads.forget_old_jobs(spool)
    dispatcher = Dispatcher(Loop(), spool, revive=None)
    job_intake = Intake(dispatcher, may_store=not where.is_temporary)
    job_intake.require_dependencies(submission)

    umask = os.umask(0)
    os.umask(umask)
    environment = intake.environment_of(os.getpid(), submission.variables, umask)
    directory = above_stdio(os.open("/proc/self/cwd", linux.O_PATH)) if submission.sends_directory else None
    output = Output(output_fd, 2)
    row = job_intake.add(submission._replace(output=None), environment, Unstored(None, directory), foreground=True)
    sweep = dispatcher.run_sweep(row, Foreground(output, asked, retype, display.OwnStderr().is_watched))
    interrupts = _Interrupts(dispatcher.loop, sweep, dispatcher.wake)
    dispatcher.wake()
    dispatcher.loop.run_until(lambda: not dispatcher.sweeps or dispatcher.damaged is not None)
    if dispatcher.damaged:
        raise dispatcher.damaged
    dispatcher.update()  # This adds the sweep to the history.
    if not dispatcher.is_busy:
        with suppress(GpurunError):  # The next command then checks the ledger.
            dispatcher.writer.end()

    interrupts.restore()
    output.wait(_LAST_OUTPUT_WITHIN if interrupts.received else None)
    if interrupts.received:
        signal.raise_signal(interrupts.received)
    return _exit_status(sweep)


def _exit_status(sweep: SweepRun) -> int:
    row = sweep.row
    if row.cause in (None, EXITED):
        return 0 if row.succeeded else 1
    if sweep.refusal:
        return sweep.refusal.status
    if row.cause == CANCELLED:
        return 128 + signal.SIGTERM
    return Unavailable.status if row.cause == WAIT_TIMEOUT else GpurunError.status


class _Interrupts:
    """The first signal cancels the running lines, the second kills them, and a third kills this process."""

    def __init__(self, loop: Loop, sweep: SweepRun, wake: Callable[[], None]) -> None:
        self.received: int | None = None
        self._sweep = sweep
        self._wake = wake
        self._caught = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        for number in self._caught:
            signal.signal(number, lambda received, _: loop.call_from_thread(lambda: self._handle(received)))

    def restore(self) -> None:
        for number in self._caught:
            signal.signal(number, signal.SIG_DFL)

    def _handle(self, number: int) -> None:
        running = [offer for offer in self._sweep.offers if offer.is_running]
        if self.received and number == signal.SIGHUP:  # Both the shell and the kernel send it when a terminal closes.
            return
        if self.received:
            self.restore()
            for offer in running:
                offer.kill()
        else:
            cause = LOST if number == signal.SIGHUP else CANCELLED  # Nobody has chosen to lose a connection.
            self._sweep.stop = Result(cause, -number, f"interrupted by {signal.Signals(number).name}")
            if running:
                self._sweep.say(f"ending {counted(len(running), 'running job')}. Interrupt again to kill them.")
        self.received = number
        self._wake()
