"""plan() on random cases. The checks here use none of the scheduler's code."""

from fractions import Fraction
from random import Random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import SCHEDULERS, Job, machine, replay
from workloads import WORKLOADS

from gpurun.model.gpu import GpuProcess
from gpurun.model.request import EXCLUSIVE, SHARED, Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.scheduler.plan import grant_to_first, plan
from gpurun.scheduler.similar import Decisions
from gpurun.units import GIB

HOUR = 3600
POLICY = Policy(max_shared=4)
MOMENTS = st.integers(0, 20).map(lambda step: step * 900.0)
SHAPES = st.sampled_from(
    [{"mode": EXCLUSIVE}] * 3
    + [{"mode": SHARED}, {"mode": SHARED, "memory": 7 * GIB}]
    + [{"mode": SHARED, "fraction": part} for part in [(1, 3), (1, 2), (2, 3)]]
)


def requests(gpus, **fields):
    fields |= {"gpus": st.sampled_from([1, 1, 1, min(2, gpus), gpus]), "priority": st.integers(-1, 1)}
    return st.tuples(st.fixed_dictionaries(fields), SHAPES).map(lambda parts: Request(**parts[0], **parts[1]))


@st.composite
def scenarios(draw):
    """A machine with some faults and unmanaged processes, and a queue. An earlier plan granted the running jobs."""
    troubles = st.sampled_from([{}] * 5 + [{"fault": "lost"}, {"one_context": True}])
    gpus = [gpu._replace(**draw(troubles)) for gpu in machine(draw(st.integers(1, 5)))]
    limits = st.none() | MOMENTS.map(lambda moment: moment + 60)
    tickets = []
    for job_id in range(1, draw(st.integers(2, 16))):
        seldom = st.sampled_from([False] * 3 + [True])
        request = draw(requests(len(gpus), time=limits, deadline=limits, preemptible=seldom, suspendable=seldom))
        eligible = draw(st.sampled_from([gpus, gpus, gpus[: request.gpus], gpus[-request.gpus :]]))
        uuids = tuple(gpu.uuid for gpu in eligible)
        tickets.append(Ticket(job_id, draw(st.integers(1, 3)), request, -draw(MOMENTS), eligible=uuids, weight=1))
    for job_id, grant in plan(gpus, tickets[: len(tickets) // 2], {}, POLICY, 0).grants.items():
        tickets[job_id - 1] = tickets[job_id - 1]._replace(state=RUNNING, started=0, ends=draw(limits), gpus=grant.gpus)
    for index, gpu in enumerate(gpus):
        if draw(st.integers(0, 6)) == 0 and not any(gpu.uuid in ticket.gpus for ticket in tickets):
            gpus[index] = gpu._replace(processes=(GpuProcess(7, 12 * GIB, uid=5),), memory_used=12 * GIB)
    return gpus, tickets, draw(st.dictionaries(st.integers(1, 3), MOMENTS))


def check_capacity(gpu, running):
    if gpu.fault:
        assert not running
    elif any(request.mode == EXCLUSIVE for request in running) or (gpu.one_context and running):
        assert (len(running), gpu.processes) == (1, ())
    else:
        parts = [Fraction(*r.fraction) if r.fraction else Fraction(r.memory or GIB, gpu.capacity) for r in running]
        assert sum(parts) + Fraction(gpu.memory_used or 0, gpu.capacity) <= 1
        assert len(running) <= POLICY.max_shared


@settings(max_examples=300)
@given(scenarios())
def test_capacity_is_never_exceeded_and_grants_are_all_or_nothing(scenario):
    gpus, tickets, usage = scenario
    result = plan(gpus, tickets, usage, POLICY, 0)
    places = {ticket.id: ticket.gpus for ticket in tickets} | {n: grant.gpus for n, grant in result.grants.items()}
    for gpu in gpus:
        check_capacity(gpu, [ticket.request for ticket in tickets if gpu.uuid in places[ticket.id]])
    for ticket in tickets:
        assert (ticket.id in result.grants) + (ticket.id in result.waits) + bool(ticket.gpus) == 1
        if ticket.id in result.grants:
            assert len(set(places[ticket.id]) & set(ticket.eligible)) == len(places[ticket.id]) == ticket.request.gpus
        if ticket.id in result.evictions:
            is_suspended = result.evictions[ticket.id].cause == "suspended"
            assert ticket.request.suspendable if is_suspended else ticket.request.preemptible
            assert not tickets[result.evictions[ticket.id].for_job - 1].request.preemptible


@settings(max_examples=150)
@given(scenarios())
def test_serving_only_the_first_waiter_agrees_with_the_whole_plan(scenario):
    gpus, tickets, usage = scenario
    grants = plan(gpus, tickets, usage, POLICY, 0).grants
    if first := grant_to_first(gpus, tickets, usage, POLICY, 0):
        assert (first[0].id, first[1]) == next(iter(grants.items()))
    elif sum(not ticket.gpus for ticket in tickets) == 1:
        assert not grants


@settings(max_examples=150)
@given(scenarios())
def test_reusing_the_decisions_about_similar_waiters_changes_nothing(scenario):
    gpus, tickets, usage = scenario
    copies = [
        ticket._replace(id=100 * n + ticket.id, request=ticket.request._replace(time=time))
        for n, time in enumerate([None, 20 * HOUR, 2 * HOUR, 600], 1)
        for ticket in tickets
        if not ticket.gpus
    ]
    reused = plan(gpus, tickets + copies, usage, POLICY, 0)
    with mock.patch.object(Decisions, "key", lambda _, ticket: ticket.id):
        assert plan(gpus, tickets + copies, usage, POLICY, 0) == reused


@pytest.mark.slow
@settings(max_examples=150)
@given(scenarios(), st.integers(0, 9).map(Random))
def test_the_order_of_the_inputs_changes_nothing(scenario, random):
    gpus, tickets, usage = scenario

    def shuffled(items):
        return random.sample(list(items), len(items))

    mixed = [ticket._replace(eligible=tuple(shuffled(ticket.eligible))) for ticket in shuffled(tickets)]
    assert plan(shuffled(gpus), mixed, dict(shuffled(usage.items())), POLICY, 0) == plan(
        gpus, tickets, usage, POLICY, 0
    )


def time_limit(duration, factor):
    return None if factor is None else factor * duration


@st.composite
def workloads(draw, limits=(None, 1, 3)):
    gpus, jobs = draw(st.integers(1, 4)), []
    for _ in range(draw(st.integers(1, 20))):
        duration, factor = draw(st.sampled_from([100, 600, HOUR, 5 * HOUR])), draw(st.sampled_from(limits))
        request = draw(requests(gpus))._replace(time=time_limit(duration, factor))
        jobs.append(Job("job", draw(st.integers(1, 4)), draw(MOMENTS), duration, request))
    return machine(gpus), jobs


@pytest.mark.slow
@settings(max_examples=150)
@given(workloads(), st.sampled_from([None, 1, 2]))
def test_when_jobs_end_every_request_is_granted(workload, quota):
    gpus, jobs = workload

    def observe(_, tickets, __):
        for gpu in gpus:
            check_capacity(gpu, [ticket.request for ticket in tickets.values() if gpu.uuid in ticket.gpus])

    replay(jobs, gpus, plan, POLICY._replace(max_jobs_per_user=quota), observe)
    assert all(job.started is not None for job in jobs)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(1, 3), st.sampled_from([600, 2 * HOUR, 7 * HOUR]), st.sampled_from([None, 1, 4]), SHAPES)
def test_an_endless_stream_from_fresh_users_starves_nobody(gpus, duration, factor, shape):
    """The small jobs are the worst case: they have high priority, never run out, and come from users with no usage."""
    request = Request(time=time_limit(duration, factor), priority=1, **shape)
    step = duration / (5 * gpus)
    stream = [Job("small", 10 + n, n * step, duration + n % 7 * 50, request) for n in range(40 * gpus)]
    wide = Job("wide", 1, 4 * step + 1, HOUR, Request(gpus, priority=-1))
    replay([*stream, wide], machine(gpus), plan, POLICY._replace(max_wait=duration, drain_patience=duration / 3))
    assert wide.started < max(job.started for job in stream)


@pytest.mark.slow
@settings(max_examples=200)
@given(workloads())
def test_backfill_delays_the_claimant_by_at_most_the_backfill_window(workload):
    """Everything else arrives after the wide job, which must start when those that were running then have ended."""
    gpus, jobs = workload
    blocker = next((job for job in jobs if job.submitted == 0), jobs[0])
    for job in jobs:
        job.submitted = 0 if job is blocker else job.submitted + 2
        job.request = job.request._replace(priority=0)
    wide = Job("wide", 9, 1, HOUR, Request(len(gpus), priority=1))
    replay([*jobs, wide], gpus, plan, POLICY._replace(drain_patience=100 * HOUR))
    if blocker.request.time is None:
        assert wide.started <= blocker.duration + POLICY.backfill_window
    else:
        assert wide.started <= blocker.request.time + POLICY.grace


@pytest.mark.slow
def test_the_benchmark_replays_and_first_fit_makes_whole_gpu_jobs_wait_longer():
    waits = {}
    for name, scheduler in SCHEDULERS.items():
        jobs = WORKLOADS["thirds"].jobs(0, "exact")
        replay(jobs, machine(4), scheduler, Policy())
        waits[name] = sum(job.started - job.submitted for job in jobs if job.kind == "whole")
    assert waits["gpurun"] < waits["strict"] < waits["first-fit"]
