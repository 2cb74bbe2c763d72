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
LONG_JOB_WAITERS = 12
ROUNDS = 60
PAUSE = 3  # Longer than the reader keeps NVML open.
PAUSED_ROUNDS = 7
GAP_ROUNDS = 12  # A few seconds of a busy host can double the gaps of a round.
HEADING = "| Measure | gpurun | Against | Ratio |\n| --- | --- | --- | --- |"
POLICY = "[policy]\nmax_gpus_per_user = 8\n\n[defaults]\nwait = true\n"


def hold(prefix: Sequence[str]) -> subprocess.Popen[bytes]:
    """Start a job that runs `cat` until its input is closed, and return once it has started."""
    holder = subprocess.Popen([*prefix, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout is not None
    if not holder.stdout.readline():
        raise RuntimeError("the first job did not start")
    return holder


def gaps(
    folder: Path, prefix: Sequence[str], queued: Callable[[], bool], count: int = WAITERS, job_ms: int = JOB_MS
) -> list[float]:
    """Hold the one resource, queue the waiters behind it, and let go."""
    stamps = folder / "stamps"
    stamps.unlink(missing_ok=True)
    holder = hold(prefix)
    waiters = [subprocess.Popen([*prefix, folder / "stamp", stamps, str(job_ms)]) for _ in range(count)]
    bench.until(queued)
    time.sleep(1)
    holder.communicate()
    assert [waiter.wait() for waiter in waiters] == [0] * count
    return gaps_in(stamps)


def gaps_in(stamps: Path) -> list[float]:
    runs = sorted(tuple(map(float, line.split())) for line in stamps.read_text().splitlines())
    return [after[0] - before[1] for before, after in pairwise(runs)]


def row(what: str, ours: float, floor: float, against: str) -> None:
    print(f"| {what} | {ours * 1000:.1f} ms | {against}: {floor * 1000:.1f} ms | {ours / floor:.1f}x |", flush=True)


def skipped_row(what: str, reason: str) -> None:
    print(f"| {what} | not run ({reason}) | | |", flush=True)


def real_launch() -> None:
    commands = {"gpurun": ["gpurun", "-q", "true"], "python": [sys.executable, "-c", "pass"]}
    if shutil.which("nvidia-smi"):
        commands["smi"] = ["nvidia-smi", "-L"]
    took = bench.medians(commands, rounds=15)
    row("`gpurun true`, real driver", took["gpurun"], took["python"], "`python -c pass`")
    if "smi" in took:
        row("the same", took["gpurun"], took["smi"], "`nvidia-smi -L`")


def launch_row(what: str, rounds: int, before: Callable[[], None]) -> None:
    took = bench.medians({"gpurun": ["gpurun", "true"], "python": [sys.executable, "-c", "pass"]}, rounds, before)
    row(what, took["gpurun"], took["python"], "`python -c pass`")


def gap_row(what: str, folder: Path, rounds: int, count: int, job_ms: int) -> None:
    ours, floor = [], []
    gpurun = ["gpurun", "-q", "-w", "--devices", "0"]
    for _ in range(rounds):
        ours += gaps(folder, gpurun, lambda: bench.jobs("waiting") == count, count, job_ms)
        floor += gaps(folder, ["flock", str(folder / "lock")], lambda: True, count, job_ms)
    row(what, statistics.median(ours), statistics.median(floor), "`flock`")


def half_pause() -> None:
    """Python runs in the middle of the pause between two launches, so both commands follow the same idle time."""
    time.sleep(PAUSE / 2)


def main() -> None:
    print(HEADING)
    if sys.argv[1:] == ["--real"]:
        real_launch()
        return
    with bench.sandbox(8) as hardware:
        folder = hardware.folder
        launch_row("`gpurun true`, 8 GPUs, no policy file, warm", ROUNDS, bench.settle)
        bench.end_gpurun()
        Path(os.environ["GPURUN_CONFIG"]).write_text(POLICY)
        launch_row("with a policy file, warm (the agent is running)", ROUNDS, bench.settle)
        launch_row(f"with a policy file, after a pause of {PAUSE} s", PAUSED_ROUNDS, half_pause)
        launch_row("with a policy file, cold (no agent yet)", ROUNDS, bench.end_gpurun)

        bench.build("stamp", folder)
        gap_row(f"gap between jobs, {WAITERS} waiting", folder, GAP_ROUNDS, WAITERS, JOB_MS)
        gap_row(f"gap after jobs of {PAUSE} s, {LONG_JOB_WAITERS} waiting", folder, 1, LONG_JOB_WAITERS, PAUSE * 1000)


if __name__ == "__main__":
    main()
