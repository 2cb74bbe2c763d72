"""Seeded, synthetic workloads. Each asks for about as much as its machine has, since policy matters only then."""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from simulation import Job

from gpurun.model.request import EXCLUSIVE, SHARED, Request

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
LIMITS = ("exact", "overestimated", "absent")


class Workload(NamedTuple):
    gpus: int
    length: float  # Jobs arrive, and utilization is measured, for this long.
    wide: str  # The kind of job that first-fit starves.
    draw: Callable[[Random], Iterator[Job]]

    def jobs(self, seed: int, limits: str) -> list[Job]:
        jobs = list(self.draw(Random(seed)))
        guess = Random(seed)
        for job in jobs if limits != "absent" else ():
            if job.duration < math.inf:  # A deadline needs a time limit, so without limits nobody can state one.
                time = job.duration * (1 if limits == "exact" else guess.uniform(1.5, 5))
                job.request = job.request._replace(time=time, deadline=job.due)
        return jobs


def _job(random: Random, kind: str, uid: int, at: float, mean: float, gpus: int = 1, part: int = 1) -> Job:
    spread = 0.6
    duration = random.lognormvariate(math.log(mean) - spread**2 / 2, spread)
    request = Request(gpus, SHARED if part > 1 else EXCLUSIVE, fraction=(1, part) if part > 1 else None)
    return Job(kind, uid, at, duration, request)


def _arrivals(random: Random, every: float, length: float) -> Iterator[float]:
    now = 0.0
    while (now := now + random.expovariate(1 / every)) < length:
        yield now


def _thirds(random: Random) -> Iterator[Job]:
    for at in _arrivals(random, 3 * MINUTE, 2 * DAY):
        yield _job(random, "third", random.randrange(6), at, 30 * MINUTE, part=3)
    for at in _arrivals(random, 2 * HOUR, 2 * DAY):
        yield _job(random, "whole", 10 + random.randrange(2), at, HOUR)


def _class(random: Random) -> Iterator[Job]:
    """Work thickens towards the deadline, and four students queue far more than the rest."""
    due = 12 * HOUR
    for student in range(40):
        for _ in range(40 if student < 4 else 6):
            yield _job(random, "trial", student, random.triangular(0, due, 0.7 * due), 12 * MINUTE, part=4)
        for _ in range(2):
            yield _job(random, "profile", student, random.triangular(0, due, 0.7 * due), 5 * MINUTE)
        final = _job(random, "final", student, 0, 40 * MINUTE, part=2)
        final.submitted, final.due = max(due - final.duration - random.uniform(0.5, 5) * HOUR, 0), due
        yield final


def _lab(random: Random) -> Iterator[Job]:
    week = 7 * DAY
    for sweep, at in enumerate(_arrivals(random, 12 * HOUR, week)):
        uid = random.randrange(3)
        for _ in range(random.randint(40, 120)):
            line = _job(random, "sweep", uid, at, 25 * MINUTE)
            line.sweep = sweep
            yield line
    for at in _arrivals(random, HOUR, week):
        yield _job(random, "single", random.randrange(8), at, 3 * HOUR)
    for at in _arrivals(random, 30 * MINUTE, week):
        yield _job(random, "debug", random.randrange(8), at, 5 * MINUTE)
    for at in _arrivals(random, DAY, week):
        yield _job(random, "8-GPU", 8 + random.randrange(2), at, 3 * HOUR, gpus=8)
    for at in _arrivals(random, DAY, week):
        yield _job(random, "4-GPU", 8 + random.randrange(2), at, 3 * HOUR, gpus=4)


def _lab_with_server(random: Random) -> Iterator[Job]:
    yield Job("server", 20, 0, math.inf, Request())
    yield from _lab(random)


WORKLOADS = {
    "thirds": Workload(4, 2 * DAY, "whole", _thirds),
    "class": Workload(4, 12 * HOUR, "profile", _class),
    "lab": Workload(8, 7 * DAY, "8-GPU", _lab),
    "lab + server": Workload(8, 7 * DAY, "4-GPU", _lab_with_server),
}
