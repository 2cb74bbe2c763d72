"""Replaying job traces through each scheduler, and comparing the waits with first-fit's."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from simulation import SCHEDULERS, Job, machine, replay, utilization

from gpurun.model.settings import Policy
from gpurun.text import printable
from gpurun.units import format_duration

ABSENT, OVERESTIMATED = LIMITS = ("absent", "overestimated")
_OVERESTIMATE = 3
_WAITS = ("mean_wait", "worst_wait", "wide_mean_wait")
# These are gpurun too, with every single-GPU job suspendable.
_SWITCHING = {"gpurun, suspending": Policy(), "gpurun, 2h slices": Policy(time_slice=2 * 3600.0)}


class Result(NamedTuple):
    """One replay. Waits are in seconds, and include the time for which a job was suspended."""

    trace: str
    scheduler: str
    limits: str
    mean_wait: float
    worst_wait: float
    wide_mean_wait: float | None  # Of the jobs that need all of the machine's GPUs, if there are any.
    utilization: float
    longest_suspension: float | None


def measure(traces: Mapping[str, Sequence[Job]], gpus: int) -> list[Result]:
    """Replay each trace through each scheduler, with and without time limits."""
    cases = [
        (name, scheduler, limits) for name in traces for scheduler in (*SCHEDULERS, *_SWITCHING) for limits in LIMITS
    ]
    with ProcessPoolExecutor() as pool:
        replays = [pool.submit(_replay, *case, traces[case[0]], gpus) for case in cases]
        return [each.result() for each in replays]


def _replay(name: str, scheduler: str, limits: str, trace: Sequence[Job], gpus: int) -> Result:
    jobs = [dataclasses.replace(job) for job in trace]
    if limits == OVERESTIMATED:
        for job in jobs:
            job.request = job.request._replace(time=max(job.duration * _OVERESTIMATE, 1))
    if scheduler in _SWITCHING:
        for job in jobs:
            job.request = job.request._replace(suspendable=job.request.gpus == 1)
        replay(jobs, machine(gpus), SCHEDULERS["gpurun"], _SWITCHING[scheduler])
    else:
        replay(jobs, machine(gpus), SCHEDULERS[scheduler], Policy())
    waits = [job.wait for job in jobs]
    wide_waits = [job.wait for job in jobs if job.weight == gpus]
    wide_mean = statistics.mean(wide_waits) if wide_waits else None
    # If all jobs arrive at once, there is no period of arrivals to measure.
    length = max(job.submitted for job in jobs) or max(job.wait + job.duration for job in jobs)
    used = utilization(jobs, gpus, length) if length else 0.0
    longest_pause = max((end - start for job in jobs for start, end in job.pauses), default=None)
    return Result(name, scheduler, limits, statistics.mean(waits), max(waits), wide_mean, used, longest_pause)


def table(results: Sequence[Result], gpus: int) -> Iterator[str]:
    """The lines of two Markdown tables: every replay, and the geometric means of the ratios to first-fit."""
    shown = [result for result in results if _limits(result) != "any" or result.limits == ABSENT]
    headings = f"Scheduler | Time limits | Mean wait | Worst wait | Mean wait of {gpus}-GPU jobs"
    yield f"| Trace | {headings} | Utilization | Longest suspension |"
    yield "| --- " * 8 + "|"
    for result in shown:
        waits = (_duration(getattr(result, field)) for field in _WAITS)
        cells = printable(result.trace), result.scheduler, _limits(result), *waits, f"{result.utilization:.1%}"
        yield f"| {' | '.join(cells)} | {_duration(result.longest_suspension)} |"

    yield "\nAgainst first-fit, as the geometric mean over the traces:\n"
    yield f"| {headings} |"
    yield "| --- " * 5 + "|"
    first_fit = {result.trace: result for result in shown if result.scheduler == "first-fit"}
    for scheduler, limits in dict.fromkeys((result.scheduler, _limits(result)) for result in shown):
        own = [result for result in shown if (result.scheduler, _limits(result)) == (scheduler, limits)]
        if scheduler != "first-fit":
            ratios = (_mean_ratio(own, first_fit, field) for field in _WAITS)
            yield f"| {scheduler} | {limits} | {' | '.join(ratios)} |"


def _limits(result: Result) -> str:
    """Only gpurun looks at time limits."""
    return result.limits if result.scheduler.startswith("gpurun") else "any"


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(round(seconds))


def _mean_ratio(results: Sequence[Result], baselines: Mapping[str, Result], field: str) -> str:
    """Traces in which either scheduler has no wait are left out, because they have no ratio."""
    pairs = ((getattr(result, field), getattr(baselines[result.trace], field)) for result in results)
    ratios = [wait / baseline for wait, baseline in pairs if wait and baseline]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "no waits"
