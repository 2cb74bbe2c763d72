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
    """A machine's size, and a generator of random jobs for it."""

    gpus: int
    length: float  # Jobs arrive, and utilization is measured, for this long.
    wide: str  # The kind of job that first-fit starves.
    draw: Callable[[Random], Iterator[Job]]

    def jobs(self, seed: int, limits: str) -> list[Job]:
        """The jobs for this seed, with time limits of the kind that `limits` names."""
        jobs = list(self.draw(Random(seed)))
        if limits == "absent":  # A deadline needs a time limit, so these jobs state no deadlines either.
            return jobs
        random = Random(seed)
        for job in jobs:
            if job.duration < math.inf:
                overestimate = 1 if limits == "exact" else random.uniform(1.5, 5)
                job.request = job.request._replace(time=job.duration * overestimate, deadline=job.due)
        return jobs


def _job(random: Random, kind: str, uid: int, submitted: float, mean: float, gpus: int = 1, parts: int = 1) -> Job:
    """A job whose duration is log-normal with this `mean`. It books one of `parts` equal parts of each GPU."""
    spread = 0.6
    duration = random.lognormvariate(math.log(mean) - spread**2 / 2, spread)
    request = Request(gpus, SHARED, fraction=(1, parts)) if parts > 1 else Request(gpus, EXCLUSIVE)
    return Job(kind, uid, submitted, duration, request)


def _arrivals(random: Random, mean_gap: float, length: float) -> Iterator[float]:
    """The times of a Poisson process that runs for `length` seconds."""
    now = random.expovariate(1 / mean_gap)
    while now < length:
        yield now
        now += random.expovariate(1 / mean_gap)


def _thirds(random: Random) -> Iterator[Job]:
    """A stream of jobs that each book a third of a GPU, and a few that need a whole one."""
    for submitted in _arrivals(random, 3 * MINUTE, 2 * DAY):
        yield _job(random, "third", random.randrange(6), submitted, 30 * MINUTE, parts=3)
    for submitted in _arrivals(random, 2 * HOUR, 2 * DAY):
        yield _job(random, "whole", 10 + random.randrange(2), submitted, HOUR)


def _class(random: Random) -> Iterator[Job]:
    """A class of 40 with one deadline. Jobs arrive faster as it nears, and four students queue far more than others."""
    due = 12 * HOUR
    for student in range(40):
        for _ in range(40 if student < 4 else 6):
            yield _job(random, "trial", student, random.triangular(0, due, 0.7 * due), 12 * MINUTE, parts=4)
        for _ in range(2):
            yield _job(random, "profile", student, random.triangular(0, due, 0.7 * due), 5 * MINUTE)
        final = _job(random, "final", student, 0, 40 * MINUTE, parts=2)
        final.submitted = max(due - final.duration - random.uniform(0.5, 5) * HOUR, 0)
        final.due = due
        yield final


def _lab(random: Random) -> Iterator[Job]:
    """A week in a lab, with sweeps, single jobs, short debugging runs and a few wide jobs."""
    week = 7 * DAY
    for sweep, submitted in enumerate(_arrivals(random, 12 * HOUR, week)):
        uid = random.randrange(3)
        for _ in range(random.randint(40, 120)):
            job = _job(random, "sweep", uid, submitted, 25 * MINUTE)
            job.sweep = sweep
            yield job
    for submitted in _arrivals(random, HOUR, week):
        yield _job(random, "single", random.randrange(8), submitted, 3 * HOUR)
    for submitted in _arrivals(random, 30 * MINUTE, week):
        yield _job(random, "debug", random.randrange(8), submitted, 5 * MINUTE)
    for submitted in _arrivals(random, DAY, week):
        yield _job(random, "8-GPU", 8 + random.randrange(2), submitted, 3 * HOUR, gpus=8)
    for submitted in _arrivals(random, DAY, week):
        yield _job(random, "4-GPU", 8 + random.randrange(2), submitted, 3 * HOUR, gpus=4)


def _lab_with_server(random: Random) -> Iterator[Job]:
    """The lab, with one GPU taken by a job that never ends."""
    yield Job("server", 20, 0, math.inf, Request())
    yield from _lab(random)


WORKLOADS = {
    "thirds": Workload(4, 2 * DAY, "whole", _thirds),
    "class": Workload(4, 12 * HOUR, "profile", _class),
    "lab": Workload(8, 7 * DAY, "8-GPU", _lab),
    "lab + server": Workload(8, 7 * DAY, "4-GPU", _lab_with_server),
}
