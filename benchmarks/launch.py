"""What the prefix costs: the time to launch, and the idle gap between two queued jobs.

Run it with: .venv/bin/python benchmarks/launch.py
With --real it times only the launch, on this machine's own GPUs and queue.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import bench

WAITERS = 20
JOB_MS = 200
HEADING = "| Measure | gpurun | Against | Ratio |\n| --- | --- | --- | --- |"
POLICY = "[policy]\nmax_gpus_per_user = 8\n\n[defaults]\nwait = true\n"


def gaps(folder: Path, prefix: Sequence[str], queued: Callable[[], bool]) -> list[float]:
    """Hold the one resource, queue the waiters behind it, and let go."""
    stamps = folder / "stamps"
    stamps.unlink(missing_ok=True)
    holder = subprocess.Popen([*prefix, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout is not None
    holder.stdout.readline()
    waiters = [subprocess.Popen([*prefix, folder / "stamp", stamps, str(JOB_MS)]) for _ in range(WAITERS)]
    bench.until(queued)
    time.sleep(1)
    holder.communicate()
    assert [waiter.wait() for waiter in waiters] == [0] * WAITERS
    return gaps_in(stamps)


def gaps_in(stamps: Path) -> list[float]:
    runs = sorted(tuple(map(float, line.split())) for line in stamps.read_text().splitlines())
    return [after[0] - before[1] for before, after in pairwise(runs)]


def row(what: str, ours: float, floor: float, against: str) -> None:
    print(f"| {what} | {ours * 1000:.1f} ms | {against}: {floor * 1000:.1f} ms | {ours / floor:.1f}x |", flush=True)


def real_launch() -> None:
    commands = {"gpurun": ["gpurun", "-q", "true"], "python": [sys.executable, "-c", "pass"]}
    if shutil.which("nvidia-smi"):
        commands["smi"] = ["nvidia-smi", "-L"]
    took = bench.medians(commands, rounds=15)
    row("`gpurun true`, real driver", took["gpurun"], took["python"], "`python -c pass`")
    if "smi" in took:
        row("the same", took["gpurun"], took["smi"], "`nvidia-smi -L`")


def main() -> None:
    print(HEADING)
    if sys.argv[1:] == ["--real"]:
        real_launch()
        return
    with bench.sandbox(8) as hardware:
        folder = hardware.folder
        commands = {"gpurun": ["gpurun", "true"], "python": [sys.executable, "-c", "pass"]}
        for what, policy in (("`gpurun true`, 8 GPUs", ""), ("the same, with a policy file", POLICY)):
            Path(os.environ["GPURUN_CONFIG"]).write_text(policy)
            took = bench.medians(commands, rounds=60)
            row(what, took["gpurun"], took["python"], "`python -c pass`")

        bench.build("stamp", folder)
        ours, floor = [], []
        for _ in range(3):
            ours += gaps(folder, ["gpurun", "-q", "-w", "--devices", "0"], lambda: bench.jobs("waiting") == WAITERS)
            floor += gaps(folder, ["flock", str(folder / "lock")], lambda: True)
        row(f"gap between jobs, {WAITERS} waiting", statistics.median(ours), statistics.median(floor), "`flock`")


if __name__ == "__main__":
    main()
