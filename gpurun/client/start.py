"""Starting a keeper. This is imported before anything slow, so that the keeper gets ready while the client does."""

import os
from contextlib import suppress

from gpurun import paths
from gpurun.host import daemon
from gpurun.protocol.channel import Channel


def start_keeper(stderr: int = 2) -> Channel:
    """Fork a keeper, which waits for an LeaseRequest. Of our descriptors it keeps only `stderr`, for its notices."""
    if paths.is_enforced():
        return _launched(stderr)
    ours, theirs = Channel.pair()
    try:
        daemon.fork_detached(lambda: _keep(theirs, stderr))
    finally:
        theirs.close()
    return ours


def spawn_keeper() -> Channel:
    """The same from a fresh Python, for a process that may have threads or CUDA, and so must not fork."""
    if paths.is_enforced():
        return _launched(2)
    import subprocess

    from gpurun.host import interpreter

    ours, theirs = Channel.pair()
    try:
        subprocess.call(interpreter.calling(__name__, "spawned"), stdin=theirs.fileno(), start_new_session=True)
    finally:
        theirs.close()
    return ours


def _launched(stderr: int) -> Channel:
    from gpurun.client import launcher

    return launcher.launch(stderr)


def spawned() -> None:
    daemon.fork(lambda: _keep(Channel(daemon.above_stdio(0)), 2))


def _keep(client: Channel, stderr: int) -> None:
    with suppress(OSError):  # It may be closed.
        os.dup2(stderr, 2)
    daemon.close_all_except({2, client.fileno()})
    daemon.default_signals()
    from gpurun.driver.reader import start_reader
    from gpurun.host import cgroups  # noqa: F401
    from gpurun.ledger import (
        locks,  # noqa: F401  # The reader needs them too, so we import them once.
        readings,  # noqa: F401  # The reader needs them too, so we import them once.
        sockets,  # noqa: F401  # The reader needs them too, so we import them once.
    )

    reader = None
    with suppress(OSError):  # It will be tried again, when there is somebody to tell.
        reader = start_reader()
    from gpurun.keeper.lifecycle import serve

    daemon.enable_gc()
    serve(client, reader)
