"""Queueing a job in the background."""

import os
from contextlib import suppress
from typing import Any

from gpurun.errors import GpurunError
from gpurun.host import daemon
from gpurun.keeper.protocol import Ask, Channel, Granted, Queued, Refused, ready
from gpurun.keeper.reader import SLOW, SLOW_NOTICE
from gpurun.launch import display, logs
from gpurun.launch.petition import leave_job
from gpurun.launch.supervised import POLL, Body, Supervised


def detach(ask: Ask, body: Body, output: str | None, retype: display.Retype) -> Granted | Queued:
    """Returns once the job has its id, with its first news."""
    path = os.path.abspath(output) if output else logs.new_name() + ".log"
    if not output:
        logs.make_folder(os.path.dirname(path))
    existed = os.path.lexists(path)
    log = logs.open_log(path)
    ask = ask._replace(request=ask.request._replace(log=path))
    ours, theirs = Channel.pair()
    daemon.fork_away(lambda: _supervise(ask, body, log, theirs))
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


def _supervise(ask: Ask, body: Body, log: int, caller: Channel) -> None:
    os.dup2(log, 2)
    daemon.keep_only({2, caller.fileno()})
    daemon.default_signals()
    daemon.settle_in()
    daemon.retitle("gpurun-detached")
    try:
        leave_job(os.getpid())
    except GpurunError as error:
        caller.send(Refused.of(error))
        return
    job = Supervised(ask, body, 2)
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
