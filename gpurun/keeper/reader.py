"""The process that talks to the driver, so that a hang or crash there cannot take a lease with it."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from gpurun.errors import GpurunError
from gpurun.host import daemon, system
from gpurun.keeper.protocol import Channel, Refused

# How many times `driver_timeout` one answer can take: waiting for a turn, starting NVML, the GPUs, their topology.
SLOWEST_ANSWER = 2.5


class Read(NamedTuple):
    ledger: str
    not_before: float
    timeout: float
    detailed: bool


class Reader(NamedTuple):
    pid: int | None  # None for root's, which reads on a user's behalf.
    channel: Channel


def start_reader() -> Reader:
    ours, theirs = Channel.pair()
    try:
        pid = daemon.fork(lambda: _serve(theirs))
    finally:
        theirs.close()
    return Reader(pid, ours)


def _serve(channel: Channel) -> None:
    daemon.keep_only({channel.fileno()})  # A forked child would keep its parent's locks held.
    os.setsid()  # Ctrl-Z on gpuctl must not stop us while others wait for their turn.
    daemon.default_signals()
    from gpurun.host.nvml import Driver
    from gpurun.ledger import locks, readings
    from gpurun.ledger.folder import Folder

    daemon.settle_in()
    daemon.retitle("gpurun-reader")
    os.chdir("/")
    driver = Driver()
    reading = None
    with suppress(EOFError):
        while True:
            read = channel.receive(Read)
            try:
                folder = Folder(read.ledger, follow=True)
                with locks.turn_to_read(folder, read.timeout / 2) as waited:
                    signal.alarm(int(read.timeout * SLOWEST_ANSWER) + 1)  # In case our keeper is not there to kill us.
                    if waited or reading is None:
                        reading = readings.newest(folder, system.view(), system.now()) or reading
                    stale = reading is None or reading.begun < read.not_before or reading.detailed < read.detailed
                    if reading is None or stale:
                        reading = driver.read(read.timeout, reading, read.detailed)
                    # The answer first, as a launch waits for it. Our keeper lets us finish before it dismisses us.
                    channel.send(reading)
                    if stale:
                        readings.publish(folder, reading)
                    signal.alarm(0)
                folder.close()
            except GpurunError as error:
                channel.send(Refused.of(error))
                return
