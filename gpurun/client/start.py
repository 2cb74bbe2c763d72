"""Starting the keeper of this machine's mode.

A launch imports this before anything slow, so that the keeper gets ready while the client does. That is why the
functions here import what they need themselves.
"""

import os
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from gpurun import log, paths
from gpurun.errors import UsageError
from gpurun.host import daemon
from gpurun.protocol.channel import Channel

if TYPE_CHECKING:
    from gpurun.protocol.messages import LeaseRequest


def start_keeper(stderr: int = 2) -> Channel:
    """Fork a keeper, which waits for a request. Of our descriptors it keeps only `stderr`, for its notices."""
    if paths.is_enforced():
        return _launch_as_root(stderr)
    ours, theirs = Channel.pair()
    with closing(theirs):
        daemon.fork_detached(lambda: _run_keeper(theirs, stderr))
    return ours


def spawn_keeper() -> Channel:
    """Start a keeper in a fresh Python, for a process that may have threads or use the GPU, and so must not fork."""
    if paths.is_enforced():
        return _launch_as_root(2)
    import subprocess

    from gpurun.host import interpreter

    ours, theirs = Channel.pair()
    with closing(theirs):
        subprocess.call(interpreter.calling(__name__, "spawned"), stdin=theirs.fileno(), start_new_session=True)
    return ours


def spawned() -> None:
    """What the fresh Python of `spawn_keeper` runs."""
    daemon.fork(lambda: _run_keeper(Channel(daemon.above_stdio(0)), 2))


def require_keeper_support(asked: "LeaseRequest") -> None:
    """Raise UsageError if root's keeper would silently ignore an option. Later versions refuse such a request."""
    options = asked.newer_options()
    if not options or not paths.is_enforced():
        return
    from gpurun.client import root_connection
    from gpurun.protocol import wire

    if root_connection.protocol_version() == wire.FIRST_VERSION:
        raise UsageError(
            f"root's keeper runs gpurun 0.1.0, which does not know {', '.join(options)}.\n"
            'Leave that out, also in your defaults. An administrator can upgrade: sudo "$(command -v gpuctl)" install'
        )


def _launch_as_root(stderr: int) -> Channel:
    from gpurun.client import launcher

    return launcher.launch(stderr)


def _run_keeper(client: Channel, stderr: int) -> None:
    with suppress(OSError):  # The caller may have closed it.
        os.dup2(stderr, 2)
    daemon.close_all_except({2, client.fileno()})
    daemon.default_signals()
    # Both the keeper and its reader need these, so they are imported once, before the fork.
    from gpurun.driver.reader import start_reader
    from gpurun.host import cgroups  # noqa: F401
    from gpurun.ledger import locks, readings, sockets  # noqa: F401

    reader = None
    with log.on_failure("cannot start a reader yet", OSError):  # It is tried again when the request has arrived.
        reader = start_reader()
    from gpurun.keeper.cooperative import serve

    daemon.enable_gc()
    serve(client, reader)
