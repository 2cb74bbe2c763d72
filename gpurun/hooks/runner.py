"""Carrying out a job's hooks. This may take long, so it is done in a process that nothing waits for."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from threading import Thread
from typing import IO, NamedTuple

from gpurun import log
from gpurun.agent.root_connection import leave_job
from gpurun.errors import GpurunError
from gpurun.hooks import messages, sending
from gpurun.hooks.messages import Message
from gpurun.host import daemon, system, users
from gpurun.model.hooks import END, Hooks
from gpurun.model.ticket import Record
from gpurun.report import details as public
from gpurun.report import summaries
from gpurun.state import outcomes
from gpurun.state.machine import Machine
from gpurun.units import format_duration

TITLE = "gpurun-hooks"
SLOW = 60.0  # A command that runs for longer is logged.
TIMEOUT = 3600.0
_MAX_OUTPUT_LOGGED = 2000


def detach(kept_fds: Collection[int]) -> None:
    """Make a forked process independent of its parent, and of any job around that, so that it holds no GPU."""
    daemon.close_all_except(kept_fds)
    daemon.default_signals()
    daemon.set_title(TITLE)
    log.write_through(None)
    leave_job(os.getpid())


class Runner(NamedTuple):
    """A job's hooks, with the environment and the directory in which the job was submitted."""

    hooks: Hooks
    environment: Mapping[str, str]
    directory: str
    previous_fd: int | None = None  # What `fork` returned for the job's previous message, which must be sent first.

    def fork(self, work: Callable[["Runner"], None]) -> int:
        """Do the work in a new process. Returns a descriptor that becomes readable when that has exited."""
        ours, theirs = map(daemon.above_stdio, os.pipe())

        def run() -> None:
            detach({theirs} if self.previous_fd is None else {theirs, self.previous_fd})
            os.chdir("/")
            work(self)

        try:
            daemon.fork_detached(run)
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return ours

    def send(self, job_id: int, message: Message) -> None:
        if self.previous_fd is not None:
            system.ready([self.previous_fd], sending.TIMEOUT)
        try:
            sending.send(self.hooks.urls, message, self.environment)
        except (GpurunError, OSError) as error:
            log.warning(f"cannot send the message about job {job_id} (--notify): {error}")

    def finish(self, machine: Machine, record: Record, *, may_retry: bool) -> None:
        """Send the message and run the command side by side, so that neither can hold up the other."""
        command = Thread(target=self._run_command, args=(record,))
        if self.hooks.on_end:
            command.start()
        try:
            if self.hooks.notifies(END, succeeded=record.succeeded):
                details = public.of_ended(machine, record)
                if may_retry and record.failed:
                    details["retry"] = summaries.retry_command(record.id, details)
                self.send(record.id, messages.ended(record, details))
        finally:
            if self.hooks.on_end:
                command.join()

    def _run_command(self, record: Record) -> None:
        what = f"the --on-end command of job {record.id}"
        with log.on_failure(f"cannot run {what}", OSError, ValueError), ExitStack() as stack:
            output, directory = stack.enter_context(tempfile.TemporaryFile()), self.directory
            if not os.path.isdir(directory):  # In another directory, a command such as `rm *` could do harm.
                log.warning(f"{directory} is gone, so {what} runs in an empty temporary directory.")
                directory = stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(
                ["/bin/sh", "-c", self.hooks.on_end],
                cwd=directory,
                env={**self.environment, **_variables(record)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            if problem := _await(process, what):
                log.warning(f"{what} {problem}{_last_output(output)}")


def _variables(record: Record) -> dict[str, str]:
    return {
        "GPURUN_JOB": str(record.id),
        "GPURUN_ENDED_JOB": str(record.id),
        "GPURUN_JOB_NAME": record.name or record.command,
        "GPURUN_USER": users.name_of(record.uid),
        "GPURUN_UUIDS": ",".join(record.gpus),
        "GPURUN_LOG": record.log or "",
        "GPURUN_EXIT_STATUS": str(outcomes.exit_status(record.cause, record.status)),
        "GPURUN_END_CAUSE": record.cause,
        "GPURUN_FAILURE": record.failure.kind if record.failure else "",
    }


def _await(process: "subprocess.Popen[bytes]", what: str) -> str:
    """Wait for the command, and return what went wrong, if anything."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(SLOW)
    if process.returncode is None:
        log.warning(f"{what} (pid {process.pid}) is still running. After {format_duration(TIMEOUT)} it is killed.")
    try:
        status = process.wait(TIMEOUT - SLOW)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return f"was killed after {format_duration(TIMEOUT)}"
    return f"has failed: {outcomes.status_words(status)}" if status else ""


def _last_output(output: IO[bytes]) -> str:
    text = system.tail(output.fileno(), _MAX_OUTPUT_LOGGED).strip()
    return f". Its output ends with:\n{text}" if text else "."
