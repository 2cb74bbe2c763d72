"""When plan() suspends a job, and when it lets one resume."""

from collections import Counter
from random import Random

import pytest
from queues import HOUR, POLICY, THIRD, holder, line, run, waiter
from simulation import SWITCH, Job, machine, replay

from gpurun.model.plan import Eviction
from gpurun.model.request import Request
from gpurun.model.ticket import SAVING, Claim, Reservation, Suspension
from gpurun.scheduler import double_booking, order
from gpurun.scheduler.plan import plan
from gpurun.units import GIB

SLICED = POLICY._replace(time_slice=2 * HOUR)


def volunteer(job_id, index=0, **terms):
    return holder(job_id, [index], suspendable=True, **terms)


def suspended(job_id, index=0, since=0.0, size=GIB, for_job=None, **terms):
    ticket = volunteer(job_id, index, **terms)
    return ticket._replace(suspension=Suspension(SAVING, since, 1, 1, (size,), for_job)).suspended(since)


@pytest.mark.parametrize(
    ("terms", "suspends"),
    [
        ({}, True),
        ({"priority": -1}, False),
        ({"preemptible": True}, False),
        ({"suspendable": True}, False),
        ({"suspendable": True, "priority": 1}, True),
    ],
)
def test_which_requests_a_job_is_suspended_for(terms, suspends):
    assert run(1, [volunteer(1), waiter(2, **terms)]).evictions == ({1: Eviction("suspended", 2)} if suspends else {})


def test_no_job_is_suspended_unless_that_lets_the_waiter_start():
    assert run(2, [volunteer(1), holder(2, [1]), waiter(3, gpus=2)]).evictions == {}


def test_the_gpu_is_not_granted_while_the_job_is_being_saved():
    saving = volunteer(1)._replace(suspension=Suspension(SAVING, 0, 1, 1, (GIB,)))
    result = run(1, [saving, waiter(2)])
    assert (result.grants, result.evictions, result.waits[2].cause) == ({}, {}, "evicting")


def test_a_job_that_cannot_be_suspended_is_evicted_only_if_it_is_preemptible():
    for preemptible, evictions in ((False, {}), (True, {1: Eviction("preempted", 2)})):
        stuck = volunteer(1, preemptible=preemptible)._replace(cannot_suspend="no")
        assert run(1, [stuck, waiter(2)]).evictions == evictions


def test_suspending_is_preferred_to_ending_a_job():
    assert list(run(2, [holder(1, [0], preemptible=True, started=5), volunteer(2, 1), waiter(3)], now=9).evictions) == [
        2
    ]


def test_it_resumes_only_on_its_own_gpu_and_with_room_for_what_it_had():
    assert run(2, [suspended(1), holder(2, [0])]).grants == {}
    assert run(2, [suspended(1, index=1)]).grants[1].gpus == ("GPU-1",)
    neighbour = holder(2, [0], **THIRD)
    assert 1 in run(1, [suspended(1, size=15 * GIB, mode="shared"), neighbour]).grants
    assert 1 not in run(1, [suspended(1, size=17 * GIB, mode="shared"), neighbour]).grants


def test_other_jobs_leave_it_its_gpu_if_they_can():
    assert {job_id: grant.gpus for job_id, grant in run(2, [suspended(1), waiter(2)], {9: HOUR}).grants.items()} == {
        1: ("GPU-0",),
        2: ("GPU-1",),
    }


def test_the_suspended_jobs_of_a_gpu_must_fit_on_it_together():
    assert run(1, [suspended(1, uid=5), volunteer(2), waiter(3)], usage={5: HOUR}).evictions == {}
    thirds = [suspended(1, uid=5, **THIRD), *(volunteer(job_id, **THIRD) for job_id in (2, 3, 4))]
    assert len(run(1, [*thirds, waiter(5, **THIRD)], usage={5: HOUR}).evictions) == 1


def test_a_job_can_always_change_places_with_a_suspended_one():
    high = suspended(1, priority=1)
    assert run(1, [high, volunteer(2, preemptible=True)]).evictions == {2: Eviction("suspended", 1)}
    assert run(1, [suspended(1), suspended(2), volunteer(3)], now=POLICY.max_wait).evictions == {
        3: Eviction("suspended", 1)
    }


def test_the_waiter_that_it_made_room_for_goes_first_but_only_once():
    assert list(run(1, [suspended(1, for_job=2, since=5), waiter(2)], {1: HOUR}, now=5).grants) == [2]
    both = [suspended(1, uid=1, for_job=2, since=5), suspended(2, uid=2, for_job=1, since=9)]
    assert list(run(1, both, {1: HOUR}, now=9).grants) == [1]


def test_a_job_that_passes_a_waiter_has_a_turn_before_it_is_suspended_for_it():
    assert run(1, [waiter(1, suspendable=True), waiter(2)]).grants[1].protected
    assert not run(1, [waiter(1, suspendable=True)]).grants[1].protected
    running = [volunteer(1)._replace(protected=True), waiter(2)]
    assert [len(run(1, running, now=now).evictions) for now in (HOUR - 1, HOUR)] == [0, 1]


def test_it_may_use_a_claimed_gpu_until_one_such_job_has_failed_to_give_it_back():
    wide = waiter(2, gpus=2)._replace(claim=Claim(("GPU-0", "GPU-1"), since=0))
    tickets = [holder(1, [0]), wide, waiter(3, uid=2), waiter(4, uid=2, suspendable=True)]
    result = run(2, tickets)
    assert list(result.grants) == [4] and not result.grants[4].protected
    claim = run(2, [wide, volunteer(4, 1)._replace(cannot_suspend="no")]).claims[2]
    assert run(2, [wide._replace(claim=claim), holder(1, [1]), tickets[3]]).grants == {}


def test_with_a_time_slice_it_takes_turns_only_with_users_who_have_used_less():
    tickets = [volunteer(1, uid=1), waiter(2, uid=2, suspendable=True)]
    assert run(1, tickets, policy=SLICED, now=2 * HOUR).evictions == {1: Eviction("suspended", 2)}
    assert run(1, tickets, policy=SLICED, now=2 * HOUR - 1).evictions == {}
    assert run(1, tickets, {2: 2 * HOUR}, SLICED, now=2 * HOUR).evictions == {}
    assert run(1, tickets, now=2 * HOUR).evictions == {}


def test_after_max_wait_it_goes_first_takes_its_gpu_back_and_has_a_turn():
    late, usage = POLICY.max_wait, {9: 99 * HOUR}
    claiming = waiter(2, gpus=2)._replace(claim=Claim(("GPU-0", "GPU-1"), since=0))
    assert line(run(2, [suspended(1), claiming, holder(3, [0])], usage, now=late)) == [1, 2]
    assert [run(1, [suspended(1), volunteer(2, uid=1)], usage, now=now).evictions for now in (late - 1, late)] == [
        {},
        {2: Eviction("suspended", 1)},
    ]
    assert run(1, [suspended(1)], now=late).grants[1].protected


def test_only_a_reservation_that_has_begun_keeps_it_from_resuming():
    weekly = Reservation(9, 0, ("GPU-0",), HOUR, 2 * HOUR, every=168 * HOUR)
    assert [1 in run(1, [suspended(1)], now=now, reservations=[weekly]).grants for now in (0, HOUR)] == [True, False]


def test_it_counts_half_unless_it_could_not_be_suspended():
    plain = order.used_so_far(holder(1, [0]), POLICY, HOUR)
    assert order.used_so_far(volunteer(1), POLICY, HOUR) == plain / 2
    assert order.used_so_far(volunteer(1)._replace(full_charge=True), POLICY, HOUR) == plain


@pytest.mark.parametrize("policy", [POLICY, SLICED])
@pytest.mark.parametrize("seed", range(4))
def test_in_a_random_workload_all_finish_and_no_job_is_suspended_in_vain(seed, policy):
    random, gpus, jobs = Random(seed), machine(4), []
    for _ in range(80):
        count = random.choice((1, 1, 1, 2, 4))
        request = Request(count, suspendable=count == 1 and random.random() < 0.8)
        jobs.append(
            Job("", random.randrange(4), random.uniform(0, 100 * HOUR), random.expovariate(1 / HOUR / 3), request)
        )

    def observe(_now, tickets, planned):
        assert double_booking.find(gpus, tickets.values()) == []
        parked = Counter(uuid for each in tickets.values() if each.is_suspended for uuid in each.eligible)
        for grant in (grant for job_id, grant in planned.grants.items() if tickets[job_id].is_suspended):
            parked.subtract(grant.gpus)
        assert max(parked.values(), default=0) <= 1

    replay(jobs, gpus, plan, policy, observe)
    pauses = [end - start for job in jobs for start, end in job.pauses]
    assert all(job.wait < float("inf") for job in jobs)
    assert pauses and min(pauses) > 2 * SWITCH
