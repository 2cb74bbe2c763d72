"""Starting the process that talks to the driver, so that a hang or crash there cannot take a lease with it."""

import os
from typing import NamedTuple

from gpurun import log
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.protocol.channel import Channel

CRASHED = "reading the NVIDIA driver crashed.\nSee whether nvidia-smi works, and: gpuctl doctor --log"


class Reader(NamedTuple):
    """A reader process, and the channel on which it takes requests."""

    process: ProcessHandle | None  # None for root's, which reads on a user's behalf.
    channel: Channel


def start_reader() -> Reader:
    """Fork a reader."""
    ours, theirs = Channel.pair()
    try:
        pid = daemon.fork(lambda: serve(theirs))
    finally:
        theirs.close()
    return Reader(ProcessHandle(pid), ours)


def serve(channel: Channel) -> None:
    """The whole life of a reader process: drop what it has inherited, and answer the requests on `channel`."""
    daemon.close_all_except({channel.fileno()})  # A forked child would keep its parent's locks held.
    os.setsid()  # Ctrl-Z on gpuctl must not stop us while others wait for their turn.
    daemon.default_signals()
    _run_loop(channel)


def serve_stdin() -> None:
    """Be the reader of the keeper on stdin. `gpurun.keeper.readings` calls this in a fresh Python."""
    _run_loop(Channel(0))


def _run_loop(channel: Channel) -> None:
    log.write_through(None)
    from gpurun.driver.reader_loop import ReaderLoop

    processes.set_mark(processes.NO_LEASE)  # A reader outlives its caller, and must not keep the caller's job alive.
    daemon.set_title("gpurun-reader")
    os.chdir("/")
    ReaderLoop(channel).run()
