"""Queueing a job in the background."""

import os
from contextlib import suppress

from gpurun import log
from gpurun.background import job_logs
from gpurun.background.supervisor import JobMain, Supervisor
from gpurun.client import display
from gpurun.client.connection import leave_job
from gpurun.driver.timeouts import SLOW, SLOW_NOTICE
from gpurun.errors import GpurunError
from gpurun.host import daemon
from gpurun.host.system import ready
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused


def detach(asked: LeaseRequest, main: JobMain, output: str | None, retype: display.Retype) -> Granted | Queued:
    """Start a supervisor for the job in the background. Returns the keeper's first message, which has the job's id."""
    if output:
        path = os.path.abspath(output)
    else:
        path = job_logs.new_name() + ".log"
        job_logs.make_folder(os.path.dirname(path))
    log_existed = os.path.lexists(path)
    log_fd = job_logs.open_log(path)
    asked = asked._replace(request=asked.request._replace(log=path))
    ours, theirs = Channel.pair()
    daemon.fork_detached(lambda: _supervise(asked, main, log_fd, theirs))
    theirs.close()
    message = _first_message(ours, asked.quiet)
    if isinstance(message, Refused):
        if not log_existed:
            with log.on_failure("cannot remove the log of a refused job", OSError), suppress(FileNotFoundError):
                os.unlink(path)
        raise display.refusal(message, asked, retype)
    return message


def _first_message(supervisor: Channel, quiet: bool) -> Granted | Queued | Refused:
    """Wait for the supervisor to pass on the keeper's first message."""
    # The keeper's own notice about a slow driver goes to the job's log, where the caller would not see it.
    if not ready([supervisor.fileno()], SLOW) and not quiet:
        display.say(SLOW_NOTICE)
    try:
        message: Granted | Queued | Refused = supervisor.receive(Granted, Queued, Refused)
    except EOFError:
        return Refused.of(GpurunError(f"the background process died before the job was queued.\n{log.HINT}"))
    return message


def _supervise(asked: LeaseRequest, main: JobMain, log_fd: int, caller: Channel) -> None:
    """In the background process: run the job to its end, and pass the keeper's first message on to `caller`."""
    os.dup2(log_fd, 2)
    daemon.close_all_except({2, caller.fileno()})
    daemon.default_signals()
    daemon.enable_gc()
    daemon.set_title("gpurun-detached")
    try:
        leave_job(os.getpid())
        job = Supervisor(asked, main, 2)
    except GpurunError as error:
        caller.send(Refused.of(error))
        return
    answered = False
    while not job.done:
        job.wait()
        job.advance()
        message = job.granted or job.queued or job.refused
        if message and not answered:
            caller.send(message)
            caller.close()
            answered = True
        elif job.done and job.refused and not job.granted:
            display.say(job.refused.message)  # The caller has gone, so this goes to the job's log.
