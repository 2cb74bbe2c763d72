"""Queueing a job in the background."""

import os
from contextlib import suppress
from typing import Any

from gpurun.background import job_logs
from gpurun.background.supervisor import POLL, Body, Supervised
from gpurun.client import display
from gpurun.client.connection import leave_job
from gpurun.driver.timeouts import SLOW, SLOW_NOTICE
from gpurun.errors import GpurunError
from gpurun.host import daemon
from gpurun.host.system import ready
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused


def detach(ask: LeaseRequest, body: Body, output: str | None, retype: display.Retype) -> Granted | Queued:
    """Returns once the job has its id, with its first news."""
    path = os.path.abspath(output) if output else job_logs.new_name() + ".log"
    if not output:
        job_logs.make_folder(os.path.dirname(path))
    existed = os.path.lexists(path)
    log = job_logs.open_log(path)
    ask = ask._replace(request=ask.request._replace(log=path))
    ours, theirs = Channel.pair()
    daemon.fork_detached(lambda: _supervise(ask, body, log, theirs))
    theirs.close()
    try:
        news: Granted | Queued | Refused = _first_news(ours, ask.quiet)
    except EOFError:
        news = Refused.of(GpurunError("the background process died before the job was queued."))
    if isinstance(news, Refused):
        if not existed:
            with suppress(OSError):
                os.unlink(path)
        raise display.refusal(news, ask, retype)
    return news


def _first_news(supervisor: Channel, quiet: bool) -> Any:
    """The keeper's notice about a slow driver goes to the job's log, where the caller would not see it."""
    if not ready([supervisor.fileno()], SLOW) and not quiet:
        display.say(SLOW_NOTICE)
    return supervisor.receive(Granted, Queued, Refused)


def _supervise(ask: LeaseRequest, body: Body, log: int, caller: Channel) -> None:
    os.dup2(log, 2)
    daemon.close_all_except({2, caller.fileno()})
    daemon.default_signals()
    daemon.enable_gc()
    daemon.set_title("gpurun-detached")
    try:
        leave_job(os.getpid())
        job = Supervised(ask, body, 2)
    except GpurunError as error:
        caller.send(Refused.of(error))
        return
    told = False
    while not job.done:
        ready(job.fds(), None if len(job.fds()) > 1 else POLL)
        job.advance()
        if not told and (news := job.granted or job.news or job.refused):
            caller.send(news)
            caller.close()
            told = True
        elif job.done and job.refused and not job.granted:
            display.say(job.refused.message)
