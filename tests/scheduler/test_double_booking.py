"""Which leases on one GPU conflict."""

import pytest

from gpurun.model.gpu import Gpu
from gpurun.model.request import SHARED, Request
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.scheduler.double_booking import find
from gpurun.units import GIB

GPUS = [Gpu(0, "A", capacity=24 * GIB), Gpu(1, "B", capacity=24 * GIB), Gpu(2, "lost")]


def exclusive(job_id, gpus=("A",), **fields):
    return Ticket(job_id, 1, state=RUNNING, gpus=gpus, **fields)


def shared(job_id, gib=None, fraction=None, **fields):
    return exclusive(job_id, request=Request(mode=SHARED, memory=gib and gib * GIB, fraction=fraction), **fields)


@pytest.mark.parametrize(
    "tickets",
    [
        [exclusive(1), exclusive(2, ("B",)), exclusive(3, ())],
        [shared(job_id, fraction=(1, 7)) for job_id in range(1, 8)],
        [shared(1, 24), shared(2), shared(3)],
        [exclusive(1), exclusive(2, parent=1), exclusive(3, parent=2)],
        [shared(1, 12), shared(2, 12), exclusive(3, parent=1), shared(4, 12, parent=2)],
        [exclusive(1), exclusive(3, parent=2)],  # Job 2 has ended, and may have been nested in job 1.
        [shared(2, 12), exclusive(3, parent=1)],  # Job 1 has ended, and may have been shared.
        [exclusive(1), exclusive(2, opaque=True)],
        [exclusive(1, opaque=True), shared(2, 24), exclusive(3, parent=1)],
        [shared(1, 12, gpus=("lost",)), shared(2, 12, gpus=("lost",))],
    ],
)
def test_leases_that_may_have_been_granted_together_are_not_reported(tickets):
    assert find(GPUS, tickets) == []


@pytest.mark.parametrize(
    ("tickets", "jobs", "parent", "excess"),
    [
        ([exclusive(1, ("A", "B")), exclusive(2)], (1, 2), None, (2,)),
        ([exclusive(1, started=9), shared(2, started=5), shared(3, started=6)], (2, 3, 1), None, (1,)),
        ([exclusive(1), exclusive(2, parent=1), shared(3)], (1, 3), None, (3,)),
        ([shared(1, 16), shared(2), shared(3, 16), shared(4, 8)], (1, 3, 4), None, (3,)),
        ([exclusive(1), exclusive(2, parent=1), shared(3, parent=1)], (2, 3), 1, (3,)),
        ([shared(1, 12), shared(2, 8, parent=1), shared(3, 8, parent=1)], (2, 3), 1, (3,)),
        ([exclusive(2, parent=1), exclusive(3)], (2, 3), None, (3,)),
        ([exclusive(1, opaque=True), exclusive(2)], (1, 2), None, (2,)),
        ([exclusive(1, ("unseen",)), exclusive(2, ("unseen",))], (1, 2), None, (2,)),
    ],
)
def test_a_double_booking_names_its_jobs_and_those_that_do_not_fit(tickets, jobs, parent, excess):
    (found,) = find(GPUS, tickets)
    assert (found.jobs, found.parent, found.excess) == (jobs, parent, excess)
