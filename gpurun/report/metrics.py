"""The overview in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpurun.report.overview import Json
from gpurun.text import printable

Sample = tuple[Mapping[str, object], float | None]
_GPU_STATES = ("idle", "exclusive", "shared", "unmanaged", "reserved", "drained", "unavailable")
_JOB_STATES = ("waiting", "running", "lingering", "orphaned", "reserved")


def exposition(overview: Json, usage: Mapping[str, float]) -> str:
    lines = []
    for name, meaning, samples in _gauges(overview, usage):
        lines += [f"# HELP gpurun_{name} {meaning}", f"# TYPE gpurun_{name} gauge"]
        lines += [f"gpurun_{name}{_labels(labels)} {float(value)!r}" for labels, value in samples if value is not None]
    return "\n".join(lines) + "\n"


def _gauges(overview: Json, usage: Mapping[str, float]) -> Iterator[tuple[str, str, Iterable[Sample]]]:
    gpus = [({"gpu": gpu["label"], "uuid": gpu["uuid"] or ""}, gpu) for gpu in overview["gpus"]]
    jobs, now = overview["jobs"], overview["time"]
    yield "driver_info", "The driver's versions.", [({"driver": overview["driver"], "cuda": overview["cuda"]}, 1)]
    yield "gpu_info", "Each GPU's model.", [(labels | {"model": gpu["name"]}, 1) for labels, gpu in gpus]
    states = [(labels | {"state": state}, gpu["state"] == state) for labels, gpu in gpus for state in _GPU_STATES]
    yield "gpu_state", "1 for the state that the GPU is in.", states
    health = [(labels, len(gpu["health"])) for labels, gpu in gpus]
    yield "gpu_health_problems", "How many things are wrong with the GPU.", health
    problems = [(labels | {"problem": text}, 1) for labels, gpu in gpus for text in gpu["health"]]
    yield "gpu_health_info", "1 for each thing that is wrong with the GPU.", problems
    for kind in ("total", "used", "booked"):
        yield f"gpu_memory_{kind}_bytes", f"Memory {kind}.", [(labels, gpu[f"memory_{kind}"]) for labels, gpu in gpus]
    loads = [(labels, gpu["utilization"] / 100) for labels, gpu in gpus if gpu["utilization"] is not None]
    yield "gpu_utilization_ratio", "The part of the time that a kernel was running.", loads
    unmanaged = [(labels, len(gpu["unmanaged"])) for labels, gpu in gpus]
    yield "gpu_unmanaged_processes", "Compute processes outside any lease.", unmanaged

    counts = Counter(job["state"] for job in jobs)
    yield "jobs", "Jobs in each state.", [({"state": state}, counts[state]) for state in _JOB_STATES]
    by_user = Counter((job["user"], job["state"]) for job in jobs)
    yield (
        "user_jobs",
        "Each user's jobs.",
        [({"user": user, "state": state}, n) for (user, state), n in by_user.items()],
    )
    waits = [now - job["submitted"] for job in jobs if job["state"] == "waiting"]
    yield "longest_wait_seconds", "How long the oldest waiter has waited.", [({}, round(max(waits, default=0), 3))]
    yield "idle_leases", "Leases that have done no GPU work for idle_warn.", [({}, sum(bool(j["idle"]) for j in jobs))]
    # `job` is Prometheus's own label, so the id goes by another name.
    held = [({"id": j["id"], "user": j["user"], "name": j["name"]}, len(j["uuids"])) for j in jobs if j["uuids"]]
    yield "job_gpus", "GPUs that each job or reservation holds.", held
    recent = [({"user": user}, round(seconds, 3)) for user, seconds in usage.items()]
    yield "user_usage_seconds", "Decayed GPU time of ended jobs, as fair share counts it.", recent


def _labels(labels: Mapping[str, object]) -> str:
    def escaped(value: object) -> str:
        return printable("" if value is None else str(value)).replace("\\", "\\\\").replace('"', '\\"')

    return "{" + ",".join(f'{name}="{escaped(value)}"' for name, value in labels.items()) + "}" if labels else ""
