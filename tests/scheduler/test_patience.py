"""When a claim is worth the GPUs that it keeps idle."""

import pytest
from queues import HOUR, THIRD, holder, run, waiter
from simulation import Job, machine, replay

from gpurun.model import plan as why
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.scheduler.plan import plan

DAY = 24 * HOUR


def narrow(count, **request):
    return [waiter(10 + n, uid=2, **request) for n in range(count)]


@pytest.mark.parametrize(
    ("age", "held_back", "claims"), [(1.9, 1, True), (2.1, 1, False), (0.4, 4, True), (0.6, 4, False), (99, 0, True)]
)
def test_a_claim_may_cause_one_drain_patience_of_waiting_for_each_of_its_gpus(age, held_back, claims):
    result = run(2, [holder(1, [0], started=-age * HOUR), waiter(2, gpus=2, arrived=-1), *narrow(held_back)])
    assert (bool(result.claims[2].gpus), bool(result.grants)) == (claims, not claims)
    assert result.waits[2].cause == (why.BUSY if claims else why.RESTING)


@pytest.mark.parametrize(("remaining", "claims"), [(1.9 * HOUR, True), (2.1 * HOUR, False)])
def test_an_old_job_is_waited_for_once_its_time_limit_is_near(remaining, claims):
    tickets = [holder(1, [0], started=-DAY, ends=remaining), waiter(2, gpus=2, arrived=-1), *narrow(1)]
    assert bool(run(2, tickets).grants) != claims


@pytest.mark.parametrize("request_", [{"priority": -1}, {"preemptible": True}, {"among": [0]}, {"gpus": 2}])
def test_waiters_that_have_a_lower_priority_or_could_not_start_anyway_do_not_count(request_):
    tickets = [holder(1, [0], started=-DAY), waiter(2, gpus=2, arrived=-1), *narrow(3, **request_)]
    assert run(2, tickets).claims[2].gpus


def test_a_claim_goes_to_the_gpus_of_younger_jobs_instead():
    holders = [holder(1, [0], started=-DAY, ends=DAY), holder(2, [1], started=-60)]
    assert run(3, [*holders, waiter(3, gpus=2, arrived=-1), *narrow(1)]).claims[3].gpus == ("GPU-1", "GPU-2")


def test_a_job_for_one_gpu_claims_it_whatever_that_costs():
    result = run(1, [holder(1, [0], started=-DAY, **THIRD), waiter(2, arrived=-1), *narrow(50, **THIRD)])
    assert (result.claims[2].gpus, result.grants) == (("GPU-0",), {})


@pytest.mark.parametrize(("max_wait", "period"), [(3 * HOUR, 6 * HOUR), (12 * HOUR, DAY), (30 * DAY, DAY)])
def test_the_allowance_of_a_waiter_that_was_passed_over_doubles_at_least_every_day(max_wait, period):
    wide = waiter(2, gpus=2, arrived=-1)
    wide = wide._replace(claim=run(2, [holder(1, [0], started=-DAY), wide, *narrow(1)]).claims[2])

    def claims(now):
        tickets = [holder(3, [0], started=now - 7 * HOUR), wide, *narrow(1, arrived=now)]
        return bool(run(2, tickets, policy=Policy(max_wait=max_wait), now=now).claims[2].gpus)

    assert [claims(periods * period) for periods in (0, 1, 2)] == [False, False, True]


@pytest.mark.parametrize(("time", "rests"), [(30 * DAY, True), (HOUR, False)])
def test_a_claim_towards_a_known_end_rests_too_if_it_keeps_another_job_waiting(time, rests):
    blocker, wide = holder(1, [0], ends=9 * DAY), waiter(2, gpus=2, arrived=-1)
    for now in (0, HOUR):
        result = run(2, [blocker, wide, *narrow(1, time=time)], now=now)
        wide = wide._replace(claim=result.claims[2])
    assert (wide.claim.rests, list(result.grants)) == (rests, [10])


@pytest.mark.parametrize("limits", [False, True])
def test_a_job_that_runs_for_weeks_does_not_make_the_others_wait_for_it(limits):
    def job(submitted, duration, gpus=1):
        return Job("job", gpus, submitted, duration, Request(gpus, time=3 * duration if limits else None))

    stream = [job(10 + n * DAY, 0.9 * DAY) for n in range(20)]
    wide = job(1, HOUR, gpus=2)
    replay([job(0, 14 * DAY), wide, *stream], machine(2), plan, Policy())
    assert max(each.wait for each in stream[:13]) < 4 * HOUR
    assert wide.started < stream[-1].submitted


@pytest.mark.parametrize("max_wait", [0, 12 * HOUR, 30 * DAY])
def test_a_backlog_of_long_jobs_that_never_runs_out_does_not_starve_a_wide_one(max_wait):
    backlog = [Job("small", 1, 0, 12 * HOUR + n % 11 * 1000, Request(), sweep=1) for n in range(8 * 40)]
    wide = Job("wide", 2, 7 * HOUR, HOUR, Request(8))
    replay([*backlog, wide], machine(8), plan, Policy(max_wait=max_wait))
    assert wide.wait < 7 * DAY < backlog[-1].started - 7 * DAY


def test_a_claim_that_only_a_deadline_allows_keeps_its_place_and_counts_as_a_jump():
    wide = waiter(2, gpus=2, arrived=-1, time=HOUR, deadline=5 * HOUR)
    first = run(2, [holder(1, [0], started=-DAY), wide, *narrow(5)])
    assert not first.grants
    assert run(2, [wide._replace(claim=first.claims[2]), *narrow(5)], now=HOUR).grants[2].urgent


def test_a_jump_is_still_charged_after_its_claim_has_become_the_reason_for_its_place():
    earlier = waiter(2, uid=1, gpus=2, arrived=-2, time=9 * HOUR)
    hurried = waiter(3, uid=2, gpus=2, arrived=-1, time=HOUR, deadline=3 * HOUR)
    first = run(2, [holder(1, [0], uid=3, ends=HOUR), earlier, hurried])
    assert len(first.claims[3].gpus) == 2
    assert run(2, [earlier, hurried._replace(claim=first.claims[3])], now=HOUR).grants[3].urgent
