"""gpurun's real plan() beside first-fit and strict arrival order, and what one plan() costs.

Run it with: .venv/bin/python benchmarks/policy.py [--picture docs/timeline.svg]
"""

import argparse
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from random import Random

import timeline
from simulation import SCHEDULERS, Job, machine, replay
from workloads import HOUR, LIMITS, WORKLOADS

from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.scheduler.plan import plan
from gpurun.units import format_duration


def run(name: str, limits: str, scheduler: str, seed: int) -> list[Job]:
    workload = WORKLOADS[name]
    jobs = workload.jobs(seed, limits)
    replay(jobs, machine(workload.gpus), SCHEDULERS[scheduler], Policy())
    return jobs


def row(case: tuple[str, str, str], seeds: int) -> str:
    name, limits, scheduler = case
    workload = WORKLOADS[name]
    jobs = [job for seed in range(seeds) for job in run(*case, seed)]
    held = sum(
        job.weight * max(min(job.started + job.duration, workload.length) - job.started, 0)
        for job in jobs
        if job.started is not None
    )
    kinds = defaultdict(list)
    for job in jobs:
        kinds[job.kind].append(None if job.started is None else job.started - job.submitted)
    kinds.pop("server", None)
    others = "; ".join(f"{kind} {_waits(waits)}" for kind, waits in sorted(kinds.items()) if kind != workload.wide)
    due = [job.started is None or job.started + job.duration > job.due for job in jobs if job.due is not None]
    cells = (
        name,
        limits if scheduler == "gpurun" else "any",
        scheduler,
        f"{held / (seeds * workload.gpus * workload.length):.1%}",
        f"{workload.wide} {_waits(kinds[workload.wide])}",
        others,
        f"{sum(due)} of {len(due)}" if due else "",
    )
    return f"| {' | '.join(cells)} |"


def _waits(waits: list[float | None]) -> str:
    known = [wait for wait in waits if wait is not None]
    if len(known) < len(waits):
        return f"{1 - len(known) / len(waits):.0%} never start"
    return " / ".join(format_duration(round(wait / 60) * 60) for wait in (statistics.mean(known), max(known)))


def plan_cost(waiters: int) -> float:
    """The hard case: every request differs, and time limits let every start be estimated."""
    random, gpus = Random(0), machine(16)
    uuids = tuple(gpu.uuid for gpu in gpus)
    tickets = [
        Ticket(
            n + 1, n, Request(time=HOUR), state=RUNNING, gpus=(uuid,), weight=1, started=0, ends=random.uniform(1, HOUR)
        )
        for n, uuid in enumerate(uuids[:14])
    ]
    for number in range(100, 100 + waiters):
        request = random.choice((Request(), Request(4), Request(8), Request(1, SHARED, fraction=(1, 3))))
        request = request._replace(time=random.uniform(0.1, 8) * HOUR)
        tickets.append(
            Ticket(number, random.randrange(40), request, -random.uniform(0, HOUR), eligible=uuids, weight=1)
        )
    times = []
    for _ in range(9):
        began = time.perf_counter()
        plan(gpus, tickets, {}, Policy(), 0.0)
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--picture", type=Path, help="draw the lab's timeline to this SVG file")
    options = parser.parse_args()

    rivals = [("absent", "first-fit"), ("absent", "strict")]  # Neither looks at time limits.
    cases = [(name, *each) for name in WORKLOADS for each in (*rivals, *product(LIMITS, ["gpurun"]))]
    cases = [case for case in cases if options.only in (None, case[0])]
    print("| Workload | Limits | Scheduler | Utilization | Wide jobs wait | Other jobs wait | Deadlines missed |")
    print("| --- " * 7 + "|")
    with ProcessPoolExecutor() as pool:
        for line in pool.map(row, cases, [options.seeds] * len(cases)):
            print(line, flush=True)
    few, many = plan_cost(100), plan_cost(1000)
    print(
        f"\nplan() on 16 GPUs: {few * 1000:.1f} ms for 100 waiters, {many * 1000:.1f} ms for 1,000 ({many / few:.1f}x)"
    )
    if options.picture:
        runs = {scheduler: run("lab", "exact", scheduler, 0) for scheduler in SCHEDULERS}
        options.picture.write_text(timeline.draw(runs, WORKLOADS["lab"].gpus))


if __name__ == "__main__":
    main()
