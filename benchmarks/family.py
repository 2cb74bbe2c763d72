"""Every process that the benchmark has caused, daemons too: finding them, adding up their cost, and ending them."""

import ctypes
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From now on, a process that detaches stays a descendant of this one."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def reap() -> None:
    """Do as init would, since a tool may take a zombie for a live process."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def members() -> list[psutil.Process]:
    reap()
    return psutil.Process().children(recursive=True)


def find(command: Sequence[str]) -> psutil.Process | None:
    for process in members():
        with suppress(psutil.NoSuchProcess):
            if process.cmdline() == list(command):
                return process
    return None


def pss(without: psutil.Process | None = None) -> int:
    total = 0
    for process in members():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if process != without else 0
    return total


def cpu_seconds() -> float:
    """Of the living, and of the dead that they or we have waited for."""
    total = 0.0
    for process in members():
        with suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            # As clock_getcpuclockid(3) names it. The 10 ms ticks of /proc are too coarse for a process that only waits.
            total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
    ours = os.times()
    return total + ours.children_user + ours.children_system


def cpu_share(seconds: float) -> float:
    """The part of one core that the descendants use in the next `seconds`."""
    before, began = cpu_seconds(), time.monotonic()
    time.sleep(seconds)
    return (cpu_seconds() - before) / (time.monotonic() - began)


def end(spare: int | None = None) -> None:
    """Kill every descendant except the one whose pid is `spare`, and return when they are gone."""
    while left := [process for process in members() if process.pid != spare]:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
