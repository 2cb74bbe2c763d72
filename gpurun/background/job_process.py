"""The process that becomes a background job. It is forked early, so that the ticket can name it, and waits."""

import os
import signal
from contextlib import suppress

from gpurun.agent import command, display, environment
from gpurun.background import job_logs
from gpurun.background.tasks import Started, Task
from gpurun.client.job_exec import exec_job
from gpurun.errors import GpurunError, NotFound
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.protocol.channel import Channel
from gpurun.text import printable


class JobProcess:
    """The supervisor's handle of its child. The child's output goes where the supervisor's stderr does."""

    def __init__(self, task: Task) -> None:
        self.mark = processes.new_mark()
        self._channel, theirs = Channel.pair()
        pid = daemon.fork(lambda: os._exit(_run(task, theirs, self.mark)))
        theirs.close()
        self.handle = ProcessHandle(pid)

    def start(self, started: Started, locks: list[int]) -> None:
        self._channel.send(started, locks)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # The group is empty, or has changed its user.
            os.killpg(self.handle.pid, signal.SIGKILL)  # The child is not reaped yet, so its pid has not been reused.

    def dismiss(self) -> None:
        """Make a child that has not been started exit."""
        self._channel.close()

    def reap(self) -> int:
        """The child's exit status, or minus its signal."""
        self.dismiss()
        _, wait_status = os.waitpid(self.handle.pid, 0)
        self.handle.close()
        return os.waitstatus_to_exitcode(wait_status)


def _run(task: Task, supervisor: Channel, mark: int) -> int:
    os.setsid()
    os.dup2(2, 1)
    daemon.close_all_except({1, 2, supervisor.fileno(), task.directory_fd or 1})
    daemon.default_signals()
    variables = environment.parse(os.fsencode("\0".join(task.environment.variables)))
    try:
        started: Started = supervisor.receive(Started)
    except EOFError:  # The request was refused or withdrawn, or the supervisor has died.
        return GpurunError.status
    locks = supervisor.take_fds()
    supervisor.close()
    try:
        reopen_if_deleted(task, 1, 2)
        _enter_directory(task)
        os.umask(task.environment.umask)
        job = command.split(task.words, variables | {"GPURUN_ATTEMPT": str(started.attempt)})
        exec_job(job, started.granted, locks, mark, task.asked.request, task.environment.limits)
    except GpurunError as error:
        display.say(str(error))
        return error.status


def reopen_if_deleted(task: Task, *fds: int) -> None:
    """Somebody may have removed the log, or its folder, while the job waited."""
    if task.log_fd is None and task.asked.request.log and os.fstat(2).st_nlink == 0:
        new = job_logs.open_log(task.asked.request.log, named=task.named_log)
        for fd in fds:
            os.dup2(new, fd)
        os.close(new)


def _enter_directory(task: Task) -> None:
    try:
        os.chdir(task.directory if task.directory_fd is None else task.directory_fd)
    except OSError as error:
        raise NotFound(
            f"cannot enter {printable(task.directory)}, where the job was submitted: {error.strerror}.\n"
            f"Put that folder back, and then run: gpuctl retry {task.listed_id}"
        ) from None
