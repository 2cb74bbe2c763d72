"""Connecting to a keeper, for a client that makes its own request."""

import os
from contextlib import suppress

from gpurun import paths
from gpurun.agent import launcher, root_connection
from gpurun.client import agent_socket
from gpurun.errors import UsageError
from gpurun.host.daemon import above_stdio
from gpurun.protocol import wire
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest


def send_request(asked: LeaseRequest, stderr: int | None, *, direct: bool) -> Channel:
    """Send a request, and return the channel on which it is answered. The job's notices will go to `stderr`, if any.

    It goes to the agent, or if `direct` to a keeper of root's that is started for it.
    This is safe in a process with threads. Raises EOFError if the agent dies as it starts.
    """
    open_stderr = []
    if stderr is not None:
        with suppress(OSError):  # The caller may have closed it.
            os.fstat(stderr)
            open_stderr.append(stderr)
    if direct and paths.is_enforced():
        channel = launcher.launch(stderr if open_stderr else None)
        channel.send(asked)
    else:
        channel = Channel(above_stdio(agent_socket.connect(may_fork=False).socket.detach()))
        channel.send(asked, open_stderr)
    return channel


def require_keeper_support(asked: LeaseRequest) -> None:
    """Raise UsageError if root's keeper would silently ignore an option. Later versions refuse such a request."""
    options = asked.newer_options()
    if options and paths.is_enforced() and root_connection.protocol_version() == wire.FIRST_VERSION:
        raise UsageError(
            f"root's keeper runs gpurun 0.1.0, which does not know {', '.join(options)}.\n"
            "Leave that out, also in your defaults. An administrator can upgrade root's copy with gpuctl install."
        )
