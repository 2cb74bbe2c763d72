"""Queueing a job in the background."""

import os
from contextlib import suppress

from gpurun import log
from gpurun.agent import display
from gpurun.agent.root_connection import leave_job
from gpurun.background import job_logs
from gpurun.background.supervisor import JobMain, Supervisor
from gpurun.errors import GpurunError
from gpurun.host import daemon
from gpurun.keeper.refusals import as_refusal
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Notice, Queued, Refused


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
    message = _first_message(ours)
    if isinstance(message, Refused):
        if not log_existed:
            with log.on_failure("cannot remove the log of a refused job", OSError), suppress(FileNotFoundError):
                os.unlink(path)
        raise display.refusal(message, asked, retype)
    return message


def _first_message(supervisor: Channel) -> Granted | Queued | Refused:
    """Wait for the supervisor to pass on the keeper's first answer, and show the notices that come before it."""
    try:
        while isinstance(message := supervisor.receive(Granted, Queued, Refused, Notice), Notice):
            display.say(message.text)
    except EOFError:
        return Refused.of(GpurunError(f"the background process died before the job was queued.\n{log.HINT}"))
    answer: Granted | Queued | Refused = message
    return answer


def _supervise(asked: LeaseRequest, main: JobMain, log_fd: int, caller: Channel) -> None:
    """In the background process: run the job to its end, and pass the keeper's first message on to `caller`."""
    os.dup2(log_fd, 2)
    daemon.close_all_except({2, caller.fileno()})
    daemon.default_signals()
    daemon.set_title("gpurun-detached")
    try:
        leave_job(os.getpid())
        job = Supervisor(asked, main, 2)
    except (GpurunError, OSError) as error:
        caller.send(Refused.of(as_refusal(error)))
        return
    answered = False
    while not job.done:
        job.wait()
        job.advance()
        if (notice := job.take_notice()) and not answered:
            caller.send(Notice(notice))
        message = job.granted or job.queued or job.refused
        if message and not answered:
            caller.send(message)
            caller.close()
            answered = True
        elif job.done and job.refused and not job.granted:
            display.say(job.refused.message)  # The caller has gone, so this goes to the job's log.
