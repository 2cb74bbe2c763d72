"""Starting a keeper. This is imported before anything slow, so that the keeper gets ready while the client does."""

import os
from contextlib import suppress

from gpurun.host import daemon
from gpurun.keeper.protocol import Channel


def start_keeper(stderr: int = 2) -> Channel:
    """Fork a keeper, which waits for an Ask. Of our descriptors it keeps only `stderr`, for its notices."""
    ours, theirs = Channel.pair()

    def keep() -> None:
        with suppress(OSError):  # It may be closed.
            os.dup2(stderr, 2)
        daemon.keep_only({2, theirs.fileno()})
        daemon.default_signals()
        from gpurun.keeper.reader import start_reader

        reader = None
        with suppress(OSError):  # It will be tried again, when there is somebody to tell.
            reader = start_reader()
        from gpurun.keeper.life import serve

        daemon.settle_in()
        serve(theirs, reader)

    try:
        daemon.fork_away(keep)
    finally:
        theirs.close()
    return ours
