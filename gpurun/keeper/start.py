"""Starting a keeper. This is imported before anything slow, so that the keeper gets ready while the client does."""

import os
from contextlib import suppress

from gpurun import places
from gpurun.host import daemon
from gpurun.keeper.protocol import Channel


def start_keeper(stderr: int = 2) -> Channel:
    """Fork a keeper, which waits for an Ask. Of our descriptors it keeps only `stderr`, for its notices."""
    if places.is_enforced():
        return _launched(stderr)
    ours, theirs = Channel.pair()
    try:
        daemon.fork_away(lambda: _keep(theirs, stderr))
    finally:
        theirs.close()
    return ours


def spawn_keeper() -> Channel:
    """The same from a fresh Python, for a process that may have threads or CUDA, and so must not fork."""
    if places.is_enforced():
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
    from gpurun.keeper import launcher

    return launcher.launch(stderr)


def spawned() -> None:
    daemon.fork(lambda: _keep(Channel(daemon.above_stdio(0)), 2))


def _keep(client: Channel, stderr: int) -> None:
    with suppress(OSError):  # It may be closed.
        os.dup2(stderr, 2)
    daemon.keep_only({2, client.fileno()})
    daemon.default_signals()
    from gpurun.host import cgroups  # noqa: F401
    from gpurun.keeper.reader import start_reader
    from gpurun.ledger import doors, locks, readings  # noqa: F401  # The reader needs them too, so we import them once.

    reader = None
    with suppress(OSError):  # It will be tried again, when there is somebody to tell.
        reader = start_reader()
    from gpurun.keeper.life import serve

    daemon.settle_in()
    serve(client, reader)
