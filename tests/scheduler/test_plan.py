"""plan() on chosen cases."""

import pytest
from queues import HOUR, THIRD, holder, line, run, waiter
from simulation import machine

from gpurun.model import plan as why
from gpurun.model.gpu import GpuProcess
from gpurun.model.request import SHARED
from gpurun.model.settings import Policy
from gpurun.model.ticket import LINGER, ORPHANED, STOPPED, Reservation
from gpurun.units import GIB


def test_order_is_overdue_then_priority_then_usage_per_share_then_arrival():
    tickets = [
        holder(1, [0]),
        waiter(2, uid=1, priority=-1),
        waiter(3, uid=2, arrived=-5),
        waiter(4, uid=3, arrived=-4)._replace(share=4),
        waiter(5, uid=4, arrived=-1),
        waiter(6, uid=5, arrived=-2),
        waiter(7, uid=6, priority=1),
        waiter(8, uid=7, arrived=-13 * HOUR, priority=-1),
        waiter(9, uid=8, arrived=-HOUR, preemptible=True),
    ]
    assert line(run(1, tickets, {2: 1000, 3: 2000, 6: 1e9, 7: 1e9})) == [8, 7, 6, 5, 4, 3, 2, 9]


def test_running_and_just_planned_grants_count_as_usage():
    backlogs = [
        waiter(job_id, uid=1 + job_id // 20, arrived=job_id - 99) for job_id in (*range(10, 14), *range(20, 24))
    ]
    assert sorted(run(4, backlogs).grants) == [10, 11, 20, 21]
    assert list(run(2, [holder(1, [0], uid=1), *backlogs]).grants) == [20]


def test_a_wide_request_gains_on_narrow_ones_as_it_waits_but_never_on_a_user_who_has_used_nothing():
    def order(waited):
        tickets = [holder(1, [0]), holder(2, [1]), waiter(3, 1, -waited, gpus=2), waiter(4, 2), waiter(5, 3)]
        return line(run(2, tickets, {1: 3000, 2: 1000}))

    assert (order(60), order(6 * HOUR)) == ([5, 4, 3], [5, 3, 4])


def test_only_a_deadline_that_would_be_missed_goes_ahead_and_one_for_each_user():
    def order(*deadlines):
        mine = [waiter(5 + n, uid=2, arrived=n, time=HOUR, deadline=due * HOUR) for n, due in enumerate(deadlines)]
        return line(run(1, [holder(1, [0], ends=HOUR), waiter(2, time=5 * HOUR), *mine], {2: 1e6}))

    assert order(24) == [2, 5]
    assert order(3) == [5, 2]
    assert order(4, 3) == [6, 2, 5]
    assert order(0.5) == [2, 5]  # It cannot be met any more.


def test_fractions_are_exact_and_packed():
    thirds = [waiter(job_id, **THIRD) for job_id in range(1, 5)]
    assert [grant.gpus for grant in run(2, thirds).grants.values()] == [("GPU-0",)] * 3 + [("GPU-1",)]
    parts = [waiter(n, mode=SHARED, fraction=part) for n, part in enumerate([(1, 7), (2, 7), (4, 7), (1, 10**6)], 1)]
    assert list(run(1, parts).waits) == [4]


def test_a_job_counts_as_the_larger_of_its_booking_and_its_use_wherever_that_is():
    gpus = [
        gpu._replace(processes=(GpuProcess(5, 20 * GIB, uid=9, job=1),), memory_used=20 * GIB) for gpu in machine(2)
    ]
    assert not run(gpus, [holder(1, [0], **THIRD), waiter(2, **THIRD), waiter(3)]).grants


def test_the_memory_of_a_job_that_we_cannot_see_is_not_counted_twice():
    gpus = [machine(1)[0]._replace(memory_used=12 * GIB)]
    half = {"mode": SHARED, "fraction": (1, 2)}
    assert run(gpus, [holder(1, [0], **half)._replace(hidden=True), waiter(2, **half)]).grants
    assert not run(gpus, [holder(1, [0], **half), waiter(2, **half)]).grants


@pytest.mark.parametrize(("time", "starts"), [(None, False), (HOUR - 29, False), (HOUR - 30, True)])
def test_backfill_must_be_over_in_time_with_its_grace(time, starts):
    result = run(2, [holder(1, [0], ends=HOUR), waiter(2, gpus=2, arrived=-1), waiter(3, time=time)])
    assert (3 in result.grants) == starts
    assert result.waits[2].start == HOUR
    if not starts:
        assert result.waits[3][:4] == (why.CLAIMED, 2, 2, HOUR - 30)


@pytest.mark.parametrize(("time", "starts"), [(None, False), (901, False), (900, True)])
def test_only_short_jobs_backfill_while_the_blocker_has_no_time_limit(time, starts):
    assert (3 in run(2, [holder(1, [0]), waiter(2, gpus=2, arrived=-1), waiter(3, time=time)]).grants) == starts


def test_backfill_does_not_justify_more_backfill():
    wide = waiter(2, gpus=2, arrived=-1)
    wide = wide._replace(claim=run(2, [holder(1, [0], ends=9 * HOUR), wide]).claims[2])
    backfilled = holder(3, [1], started=60, ends=8 * HOUR)
    assert not run(2, [wide, backfilled, waiter(4, arrived=100, time=HOUR)], now=100).grants


def test_a_claim_survives_reordering_once_capacity_has_stood_idle_for_it():
    wide, vip = waiter(5, gpus=2), waiter(6, uid=2, priority=1)
    assert run(2, [holder(1, [0]), holder(2, [1]), wide]).claims[5] is None
    claim = run(2, [holder(1, [0]), wide]).claims[5]
    assert list(run(2, [holder(1, [0]), wide, vip]).grants) == [6]
    assert not run(2, [holder(1, [0]), wide._replace(claim=claim), vip]).grants


def test_a_claim_rests_after_drain_patience_then_resumes_for_four_times_as_long():
    wide, small = waiter(5, gpus=2, arrived=-1), waiter(6, among=[1])

    def step(blocker, now):
        nonlocal wide
        result = run(2, [holder(blocker, [0]), wide, small], now=now)
        wide = wide._replace(claim=result.claims[5])
        return 6 in result.grants

    assert [step(1, now) for now in (0, HOUR - 1, HOUR, 2 * HOUR)] == [False, False, True, True]
    assert [step(2, now * HOUR) for now in (3, 6.99, 7)] == [False, False, True]


def test_a_server_that_never_ends_costs_one_period_however_many_wait_for_it():
    first = waiter(5, gpus=2, arrived=-2)
    for now in (0, HOUR):
        first = first._replace(claim=run(2, [holder(1, [0]), first], now=now).claims[5])
    assert list(run(2, [holder(1, [0]), first, waiter(6, gpus=2, arrived=-1), waiter(7)], now=HOUR).grants) == [7]


@pytest.mark.parametrize("trouble", [{"fault": "is lost"}, {"processes": (GpuProcess(5, uid=0),)}])
def test_nothing_is_claimed_for_an_unmanaged_or_unavailable_gpu(trouble):
    gpus = machine(2)
    result = run([gpus[0]._replace(**trouble), gpus[1]], [waiter(1, gpus=2, arrived=-1), waiter(2)])
    assert (list(result.grants), result.waits[1].cause) == ([2], why.OUT_OF_REACH)


def test_nothing_is_claimed_for_a_waiter_held_by_a_quota():
    tickets = [holder(1, [0], uid=1), waiter(2, gpus=2, priority=1), waiter(3, uid=2)]
    result = run(2, tickets, policy=Policy(max_gpus_per_user=2))
    assert (list(result.grants), result.waits[2].cause) == ([3], why.GPU_QUOTA)


def test_as_few_jobs_as_possible_are_evicted():
    singles = [holder(job_id, [job_id - 1], preemptible=True, started=job_id) for job_id in (1, 2)]
    pair = holder(3, [2, 3], preemptible=True)
    assert list(run(4, [*singles, pair, waiter(9, gpus=2)]).evictions) == [3]
    assert list(run(4, [*singles, pair, waiter(9)]).evictions) == [2]  # The youngest.
    assert list(run(4, [*singles, pair, waiter(8, **THIRD), waiter(9, **THIRD)]).evictions) == [2]
    assert not run(5, [*singles, pair, waiter(9)]).evictions
    assert not run(4, [*singles, pair, waiter(9, preemptible=True)]).evictions
    assert not run(4, [*singles, holder(3, [2, 3]), waiter(9, gpus=3)]).evictions
    assert not run(2, [singles[0]._replace(ending="preempted"), singles[1], waiter(9)]).evictions
    assert list(run(2, [holder(1, [0])._replace(yields=LINGER), singles[1], waiter(9)]).evictions) == [1]


def test_an_evicted_job_stays_off_the_gpus_of_its_evictor_unless_that_is_stopped():
    wide = waiter(2, gpus=2, among=[0, 1])
    wide = wide._replace(claim=run(2, [holder(1, [0], preemptible=True), wide]).claims[2])
    gpus, victim = machine(3), waiter(1, preemptible=True)
    gpus[0] = gpus[0]._replace(processes=(GpuProcess(5, uid=0),))
    assert run(gpus[:2], [victim, wide], now=HOUR).waits[1][:3] == (why.CLAIMED, 2, 2)
    assert run(gpus, [victim, wide], now=HOUR).grants[1].gpus == ("GPU-2",)
    assert list(run(gpus[:2], [victim, wide._replace(paused=STOPPED)], now=HOUR).grants) == [1]


def test_an_orphan_has_no_limit_and_is_not_preemptible():
    result = run(1, [holder(1, [0], ends=HOUR, preemptible=True)._replace(state=ORPHANED), waiter(2)])
    assert (result.evictions, result.waits[2].start) == ({}, None)


def test_estimates_follow_the_queue_as_far_as_limits_allow():
    queue = [waiter(2, arrived=-3, time=HOUR), waiter(3, arrived=-2), waiter(4, arrived=-1, time=HOUR)]
    assert [wait.start for wait in run(1, [holder(1, [0], ends=100), *queue]).waits.values()] == [100, HOUR + 130, None]


def test_a_reservation_admits_its_holder_and_jobs_that_end_before_it():
    def starts(ticket, now):
        return bool(run(1, [ticket], now=now, reservations=[Reservation(7, 1, ("GPU-0",), HOUR, 2 * HOUR)]).grants)

    assert [starts(waiter(8, uid=2, time=time), 0) for time in (None, HOUR, HOUR - 30)] == [False, False, True]
    assert [starts(waiter(8, uid=2, time=1), now * HOUR) for now in (1.5, 2)] == [False, True]
    assert starts(waiter(8)._replace(reservations=(7,)), 1.5 * HOUR)


def test_a_claim_that_moves_backfills_up_to_its_new_blockers():
    wide = waiter(5, gpus=2, arrived=-1)
    wide = wide._replace(claim=run(3, [holder(1, [0]), holder(2, [2]), wide]).claims[5])
    holders = [holder(1, [0]), holder(3, [2], started=10, ends=10 * HOUR)]
    wide = wide._replace(claim=run(3, [*holders, wide], now=20).claims[5])
    assert list(run(3, [*holders, wide, waiter(6, time=HOUR)], now=30).grants) == [6]


@pytest.mark.parametrize(("end", "claims"), [(60, True), (5 * HOUR, False)])
def test_gpus_are_claimed_for_the_end_of_a_reservation_once_it_is_near(end, claims):
    reservations = [Reservation(7, 3, ("GPU-1",), -1, end)]
    holders_job = waiter(3, uid=3)._replace(reservations=(7,))
    result = run(2, [waiter(1, gpus=2, arrived=-1), waiter(2), holders_job], reservations=reservations)
    assert sorted(result.grants) == ([3] if claims else [2, 3])


def test_a_users_small_jobs_do_not_keep_their_overdue_wide_one_over_quota():
    def grants(waited):
        tickets = [holder(1, [0], uid=1), waiter(2, gpus=2, arrived=-waited), waiter(3), waiter(4, uid=2)]
        return sorted(run(4, tickets, policy=Policy(max_gpus_per_user=2)).grants)

    assert (grants(HOUR), grants(13 * HOUR)) == ([3, 4], [4])


def test_a_users_own_jobs_go_in_the_order_of_their_submission_in_the_places_that_the_user_has():
    late_ticket, early_ticket = waiter(2, arrived=-1, submitted=-9.0), waiter(4, arrived=-5, submitted=-5.0)
    assert line(run(1, [holder(1, [0]), late_ticket, waiter(3, uid=2, arrived=-3), early_ticket])) == [3, 2, 4]


@pytest.mark.parametrize("waited", [1.0, 13 * HOUR])
def test_a_promoted_job_passes_its_users_own_jobs_even_overdue_ones_and_nobody_elses(waited):
    tickets = [holder(1, [0]), waiter(2, arrived=-waited - 1), waiter(3, uid=2, arrived=-waited), waiter(4, promoted=1)]
    assert line(run(1, tickets)) == [3, 4, 2]
