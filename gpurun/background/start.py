"""Starting a dispatcher. Like an agent, it keeps nothing of the client that happened to start it."""

import os
import socket
from contextlib import suppress

from gpurun import log
from gpurun.agent import start as agent_start
from gpurun.agent.root_connection import leave_job
from gpurun.errors import GpurunError
from gpurun.host import limits
from gpurun.protocol import context

TITLE = "gpurun-dispatch"


def by_fork(first: int, listener: int | None, own_context: bytes) -> None:
    """Start a dispatcher that serves the connection `first`, and any that come to `listener`."""
    agent_start.by_fork(first, listener, own_context, _run)


def _run(fds: list[int], own_context: bytes) -> None:
    first, *others = (socket.socket(fileno=fd) for fd in fds)
    listener = next(iter(others), None)
    try:
        if listener:
            listener.listen(agent_start.BACKLOG)
        agent_start.detach(fds, context.variables(own_context), TITLE)
        context.pin(own_context)
        limits.require_open_files()
        leave_job(os.getpid())
        from gpurun.background.server import Server

        server = Server(own_context, listener)
    except Exception as error:
        agent_start.report(error, first, "dispatcher")
    else:
        server.serve(first)


def revive() -> None:
    """Go on with this user's queue if its dispatcher has died. An agent runs this in a fresh Python."""
    from gpurun.background import steering

    with log.on_failure("cannot go on with the background queue", GpurunError), suppress(EOFError):
        steering.revive(log.warning)
