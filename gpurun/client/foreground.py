"""A foreground job whose client has interpreted the command line itself: wait for a grant, then execute the command."""

from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from gpurun.agent import display
from gpurun.agent.command import Command
from gpurun.client.connection import KeeperConnection
from gpurun.client.job_exec import exec_job
from gpurun.protocol.messages import Granted, LeaseRequest, Notice, Queued, Refused


def await_grant(
    connection: KeeperConnection, retype: display.Retype, on_queued: Callable[[int], object], *, verbose: bool = False
) -> Granted:
    """Show the wait, and return the grant or raise the refusal. `on_queued` gets the id in each Queued message."""
    line = display.WaitLine(connection.asked, display.OwnStderr())
    try:
        while True:
            message = connection.receive(line.show())
            if isinstance(message, Granted):
                break
            if isinstance(message, Refused):
                raise display.refusal(message, connection.asked, retype)
            if isinstance(message, Notice):
                line.say(message.text)
            if isinstance(message, Queued):
                line.queued = message
                on_queued(message.id)
    finally:
        line.clear()
    line.announce(message, verbose=verbose)
    return message


def run(
    job: Command, asked: LeaseRequest, verbose: bool, retype: display.Retype, on_id: Callable[[int], object] | None
) -> NoReturn:
    """Wait for a lease, and replace this process with the command. `on_id` is called whenever the job's id is told."""
    on_id = on_id or (lambda _: None)
    connection = KeeperConnection(asked)
    granted = await_grant(connection, retype, on_id, verbose=verbose)
    on_id(granted.id)
    display.WaitLine(asked, display.OwnStderr()).describe(granted, verbose=verbose)
    exec_job(job, granted, connection.keeper.take_fds(), asked.mark, asked.request)


def preview(asked: LeaseRequest, retype: display.Retype, say: Callable[[str], None] = display.say) -> Granted | Queued:
    """The answer that the request would get now. Raises the refusal if it could never be granted."""
    connection = KeeperConnection(asked._replace(dry_run=True))
    while True:
        message = connection.receive()
        if isinstance(message, Notice):
            say(message.text)
        elif isinstance(message, Granted | Queued | Refused):
            with closing(connection.keeper):
                if isinstance(message, Refused):
                    raise display.refusal(message, asked, retype)
                return message
