"""gpuctl, which pauses between its Nth reading of the driver and the scan of the tickets that follows.

It creates the file `paused`, and goes on when that is removed. Usage: paused_gpuctl.py N ARGUMENT..."""

import itertools
import sys
import time
from pathlib import Path

from gpurun.cli import entry
from gpurun.state.machine import Machine

pause_at, count, snapshot = int(sys.argv.pop(1)), itertools.count(1), Machine.snapshot


def paused_snapshot(machine, reading):
    if reading and next(count) == pause_at:
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.01)
    return snapshot(machine, reading)


Machine.snapshot = paused_snapshot
entry.gpuctl()
