"""A foreground job: wait for a grant, then execute the command in this process."""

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
    connection: KeeperConnection, retype: display.Retype, on_queued: Callable[[], object], *, verbose: bool = False
) -> Granted:
    """Show the wait, and return the grant or raise the refusal. `on_queued` is called at each Queued message."""
    asked = connection.asked
    line = display.WaitLine(asked)
    try:
        while True:
            message = connection.receive(line.show())
            if isinstance(message, Granted):
                break
            if isinstance(message, Refused):
                raise display.refusal(message, asked, retype)
            if isinstance(message, Queued):
                line.queued = message
                on_queued()
    finally:
        line.clear()
    if not asked.quiet and (verbose or line.queued or os.isatty(2)):
        waited = system.now() - asked.arrived if line.queued else None
        display.say(display.started(message, waited))
    return message


def run(job: Command, asked: LeaseRequest, keeper: Channel | None, verbose: bool, retype: display.Retype) -> NoReturn:
    """Wait for a lease, and replace this process with the command."""
    connection = KeeperConnection(asked._replace(live=os.isatty(2) and not asked.quiet), keeper)
    # Garbage collection is off for a fast launch, but a wait may be long.
    granted = await_grant(connection, retype, gc.enable, verbose=verbose)
    if not asked.quiet:
        _show_notes(granted, asked.request.ids, verbose)
    if verbose:
        _show_gpus(granted, asked.request.ids)
    command.exec_job(job, granted, connection.keeper.take_fd(), asked.mark, asked.request)


def _show_notes(granted: Granted, ids: str | None, verbose: bool) -> None:
    if verbose or os.isatty(2):
        for note in granted.notes:
            display.say(note)
    if ids == "index" and granted.index_risk:
        display.say(f"warning: {granted.index_risk}, so CUDA may take this index for another GPU. --ids uuid is safe.")


def _show_gpus(granted: Granted, ids: str | None) -> None:
    for label, model, uuid in zip(granted.labels, granted.models, granted.uuids, strict=False):
        display.say(f"GPU {label} is {model}, {uuid}")
    because = f", by UUID because {granted.index_risk}" if granted.index_risk and ids is None else ""
    display.say(f"{MASK}={environment.mask(granted, ids)}{because}")


def preview(asked: LeaseRequest, keeper: Channel | None, retype: display.Retype) -> Granted | Queued:
    """The answer that the request would get now. Raises the refusal if it could never be granted."""
    connection = KeeperConnection(asked._replace(dry_run=True), keeper)
    try:
        while True:
            message = connection.receive()
            if isinstance(message, Granted | Queued):
                return message
            if isinstance(message, Refused):
                raise display.refusal(message, asked, retype)
    finally:
        connection.keeper.close()
