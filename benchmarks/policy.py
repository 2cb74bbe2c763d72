"""Compare gpurun's real plan() with first-fit and strict arrival order, and time one call of plan().

On synthetic workloads: .venv/bin/python benchmarks/policy.py [--picture docs/timeline.svg]
On job traces:          .venv/bin/python benchmarks/policy.py --trace FILE... [--gpus N] [--json]
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import timeline
import trace_files
import traces
from simulation import SCHEDULERS, Job, machine, replay, utilization
from workloads import HOUR, LIMITS, WORKLOADS

from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.scheduler.plan import plan
from gpurun.units import format_duration

_MAX_GPUS = 256


def run(name: str, limits: str, scheduler: str, seed: int) -> list[Job]:
    """Replay the workload `name` through a scheduler, and return its jobs with their start times."""
    workload = WORKLOADS[name]
    jobs = workload.jobs(seed, limits)
    replay(jobs, machine(workload.gpus), SCHEDULERS[scheduler], Policy())
    return jobs


def row(case: tuple[str, str, str], seeds: int) -> str:
    """The table's row for one workload, kind of time limit and scheduler."""
    name, limits, scheduler = case
    workload = WORKLOADS[name]
    jobs = [job for seed in range(seeds) for job in run(*case, seed)]
    jobs_by_kind = defaultdict(list)
    for job in jobs:
        jobs_by_kind[job.kind].append(job)
    other_kinds = sorted(jobs_by_kind.keys() - {workload.wide, "server"})
    cells = (
        name,
        limits if scheduler == "gpurun" else "any",
        scheduler,
        f"{utilization(jobs, workload.gpus, workload.length) / seeds:.1%}",
        f"{workload.wide} {_waits(jobs_by_kind[workload.wide])}",
        "; ".join(f"{kind} {_waits(jobs_by_kind[kind])}" for kind in other_kinds),
        _missed_deadlines(jobs),
    )
    return f"| {' | '.join(cells)} |"


def _waits(jobs: list[Job]) -> str:
    """The mean and the longest wait, or the part of the jobs that never start."""
    waits = [job.wait for job in jobs if job.started is not None]
    if len(waits) < len(jobs):
        return f"{1 - len(waits) / len(jobs):.0%} never start"
    return " / ".join(format_duration(round(wait / 60) * 60) for wait in (statistics.mean(waits), max(waits)))


def _missed_deadlines(jobs: list[Job]) -> str:
    missed = [job.started is None or job.started + job.duration > job.due for job in jobs if job.due is not None]
    return f"{sum(missed)} of {len(missed)}" if missed else ""


def plan_cost(waiters: int) -> float:
    """The seconds that one plan() takes in the hard case: every request differs, and every start can be estimated."""
    random = Random(0)
    gpus = machine(16)
    uuids = tuple(gpu.uuid for gpu in gpus)
    tickets = []
    for uid, uuid in enumerate(uuids[:14]):
        ends = random.uniform(1, HOUR)
        tickets.append(
            Ticket(uid + 1, uid, Request(time=HOUR), state=RUNNING, gpus=(uuid,), weight=1, started=0, ends=ends)
        )
    for job_id in range(100, 100 + waiters):
        request = random.choice((Request(), Request(4), Request(8), Request(1, SHARED, fraction=(1, 3))))
        request = request._replace(time=random.uniform(0.1, 8) * HOUR)
        uid = random.randrange(40)
        arrived = -random.uniform(0, HOUR)
        tickets.append(Ticket(job_id, uid, request, arrived, eligible=uuids, weight=1))
    times = []
    for _ in range(9):
        began = time.perf_counter()
        plan(gpus, tickets, {}, Policy(), 0.0)
        times.append(time.perf_counter() - began)
    return min(times)


def compare_on_traces(paths: list[Path], gpus: int, *, as_json: bool) -> None:
    """Print the results for these trace files. Each is named by its stem, unless two have the same one."""
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    try:
        jobs = {name: trace_files.read(path, gpus) for name, path in zip(names, paths, strict=True)}
    except trace_files.TraceError as error:
        sys.exit(f"policy.py: {error}")
    results = traces.measure(jobs, gpus)
    if as_json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        print("\n".join(traces.table(results, gpus)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    synthetic = parser.add_argument_group("synthetic workloads")
    synthetic.add_argument("--seeds", type=int, default=5, help="how many random seeds to run (default: 5)")
    synthetic.add_argument("--only", choices=WORKLOADS, help="run only this workload")
    synthetic.add_argument("--picture", type=Path, metavar="FILE", help="draw the lab's timeline to this SVG file")
    recorded = parser.add_argument_group("job traces")
    recorded.add_argument(
        "--trace",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help=f"replay CSV files with the columns {', '.join(trace_files.COLUMNS)} and, optionally, fraction",
    )
    recorded.add_argument("--gpus", type=int, default=8, metavar="N", help="the machine's size (default: 8)")
    recorded.add_argument("--json", action="store_true", help="print the results as JSON, with waits in seconds")
    options = parser.parse_args()
    if not 1 <= options.gpus <= _MAX_GPUS:
        parser.error(f"--gpus must be from 1 to {_MAX_GPUS}")
    if options.json and not options.trace:
        parser.error("--json needs --trace")
    if options.trace:
        compare_on_traces(options.trace, options.gpus, as_json=options.json)
        return

    names = [options.only] if options.only else list(WORKLOADS)
    cases = []
    for name in names:
        cases += [(name, "absent", "first-fit"), (name, "absent", "strict")]  # Neither looks at time limits.
        cases += [(name, limits, "gpurun") for limits in LIMITS]
    print(
        "| Workload | Time limits | Scheduler | Utilization | "
        "Wait of large jobs | Wait of other jobs | Deadlines missed |"
    )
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
