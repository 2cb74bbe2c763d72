"""Starting the process that talks to the driver, so that a hang or crash there cannot take a lease with it."""

import os
from typing import NamedTuple

from gpurun.host import daemon
from gpurun.host.processes import Pinned
from gpurun.keeper.protocol import Channel
from gpurun.model.settings import DRIVER_START_FACTOR

# How many times `driver_timeout` one answer can take: waiting for a turn, starting NVML, the GPUs, their topology.
SLOWEST_ANSWER = DRIVER_START_FACTOR + 1.5
SLOW = 4.0  # Seconds after which a user who is waiting for the driver is told so.
SLOW_NOTICE = (
    "waiting for the NVIDIA driver, which can take a minute to start without persistence mode. "
    "An administrator can turn that on: sudo nvidia-smi -pm 1"
)


class Read(NamedTuple):
    ledger: str
    not_before: float
    timeout: float
    detailed: bool


class Reader(NamedTuple):
    process: Pinned | None  # None for root's, which reads on a user's behalf.
    channel: Channel


def start_reader() -> Reader:
    ours, theirs = Channel.pair()
    try:
        pid = daemon.fork(lambda: _serve(theirs))
    finally:
        theirs.close()
    return Reader(Pinned(pid), ours)


def _serve(channel: Channel) -> None:
    daemon.keep_only({channel.fileno()})  # A forked child would keep its parent's locks held.
    os.setsid()  # Ctrl-Z on gpuctl must not stop us while others wait for their turn.
    daemon.default_signals()
    from gpurun.keeper.readings import Readings

    daemon.settle_in()
    daemon.retitle("gpurun-reader")
    os.chdir("/")
    Readings(channel).run()
