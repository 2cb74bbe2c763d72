"""The plain case: wait for a grant, then become the command."""

import gc
import os
from collections.abc import Callable
from typing import NoReturn

from gpurun.agent import environment
from gpurun.client import command, display
from gpurun.client.command import Command
from gpurun.client.connection import KeeperConnection
from gpurun.driver.variables import MASK
from gpurun.host import system
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused


def await_grant(
    connection: KeeperConnection, retype: display.Retype, waiting: Callable[[], object], *, verbose: bool = False
) -> Granted:
    """Show the wait and its end, or raise the refusal. `waiting` is called at each news from the queue."""
    ask, line = connection.ask, display.WaitLine(connection.ask)
    try:
        while not isinstance(news := connection.receive(line.show()), Granted):
            if isinstance(news, Refused):
                raise display.refusal(news, ask, retype)
            if isinstance(news, Queued):
                line.news = news
                waiting()
    finally:
        line.clear()
    if not ask.quiet and (verbose or line.news or os.isatty(2)):
        display.say(display.started(news, system.now() - ask.arrived if line.news else None))
    return news


def run(job: Command, ask: LeaseRequest, keeper: Channel | None, verbose: bool, retype: display.Retype) -> NoReturn:
    connection = KeeperConnection(ask._replace(live=os.isatty(2) and not ask.quiet), keeper)
    news, ids = await_grant(connection, retype, gc.enable, verbose=verbose), ask.request.ids
    if not ask.quiet:
        for note in news.notes if verbose or os.isatty(2) else ():
            display.say(note)
        if ids == "index" and news.index_risk:
            display.say(f"warning: {news.index_risk}, so CUDA may take this index for another GPU. --ids uuid is safe.")
    if verbose:
        for label, model, uuid in zip(news.labels, news.models, news.uuids, strict=False):
            display.say(f"GPU {label} is {model}, {uuid}")
        because = f", by UUID because {news.index_risk}" if news.index_risk and ids is None else ""
        display.say(f"{MASK}={environment.mask(news, ids)}{because}")
    lock = connection.keeper.take_fd()
    command.exec_job(job, news, lock, ask.mark, ask.request)


def preview(ask: LeaseRequest, keeper: Channel | None, retype: display.Retype) -> Granted | Queued:
    """What the request would meet now. Raises if it could never be granted."""
    connection = KeeperConnection(ask._replace(dry_run=True), keeper)
    try:
        while not isinstance(news := connection.receive(), Granted | Queued):
            if isinstance(news, Refused):
                raise display.refusal(news, ask, retype)
        return news
    finally:
        connection.keeper.close()
