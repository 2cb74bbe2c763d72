"""The cost of monitoring: the CPU of `gpuctl top`, and how `gpuctl report` grows with the history.

Run it with: .venv/bin/python benchmarks/watching.py
"""

import os
import select
import subprocess
import time
from pathlib import Path

import bench
import psutil

from gpurun import codec
from gpurun.ledger import history, journal
from gpurun.model.ticket import EXITED, Record

SECONDS = 30
SCREEN = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}


def top_cpu() -> float:
    """The part of a core that top and its reader use, at 80x24, with 8 GPUs held and 8 jobs waiting."""
    jobs = [subprocess.Popen(["gpurun", "-q", "-w", "cat"], stdin=subprocess.PIPE) for _ in range(16)]
    bench.until(lambda: bench.jobs("waiting") == 8)
    screen, terminal = os.openpty()
    top = psutil.Popen(["gpuctl", "top"], stdin=terminal, stdout=terminal, env=os.environ | SCREEN)

    def spent_after(seconds: float) -> float:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([screen], [], [], left)[0]:
                os.read(screen, 65536)
        return sum(sum(process.cpu_times()[:2]) for process in (top, *top.children()))

    before, after = spent_after(2), spent_after(SECONDS)
    for process in (top, *jobs):
        process.terminate()
        process.wait()
    return (after - before) / SECONDS


def report_cost(ledger: Path, jobs: int) -> tuple[float, int]:
    """The seconds and the peak resident KiB that a report takes on a history of this many jobs."""
    record = Record(
        1, 0, EXITED, 1e9, 1e9 + 900, 1e9 + 5, 0, command="python train.py --lr 0.1", gpus=("GPU-" + "0" * 36,)
    )
    line = codec.stored(record._replace(labels=("0",), weight=1, busy=0.9, peak_memory=1 << 33), history.VERSION)
    for old in ledger.glob("history*"):
        old.unlink()
    per_file = journal.ROTATE_AT // len(line)
    for number, start in enumerate(range(0, jobs, per_file), 1):
        (ledger / f"history-old.{os.geteuid()}.{number}").write_bytes(line * min(per_file, jobs - start))
    began = time.perf_counter()
    report = subprocess.Popen(["gpuctl", "report", "--csv"], stdout=subprocess.PIPE)
    usage = os.wait4(report.pid, 0)[2]
    assert report.stdout is not None and f",{jobs},".encode() in report.stdout.read()
    return time.perf_counter() - began, usage.ru_maxrss


def main() -> None:
    with bench.sandbox(8) as hardware:
        print(f"top: {top_cpu():.1%} of a core", flush=True)
        bench.until(lambda: not list((hardware.folder / "ledger").glob("[0-9]*.lock")))
        for jobs in (100_000, 1_000_000):
            seconds, memory = report_cost(hardware.folder / "ledger", jobs)
            print(f"report on {jobs:,} jobs: {seconds:.1f} s, {memory >> 10} MiB")


if __name__ == "__main__":
    main()
