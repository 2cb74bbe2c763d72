"""[limits] tables, group quotas and reservations that end jobs, in admit() and plan()."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from queues import HOUR, holder, run, waiter
from simulation import machine

from gpurun.errors import UsageError
from gpurun.model import plan as why
from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Limits, LimitsTable, Policy, User
from gpurun.model.ticket import PREEMPTED, Reservation
from gpurun.scheduler import limits
from gpurun.scheduler.admission import admit

ANN = User(1, "ann", frozenset({"students", "vision"}))
GROUP = Limits(group_max_gpus=2, group="@students")
POLICY = Policy(limits=(LimitsTable("@students", {"group_max_gpus": 2}),))


def limits_of(tables, **policy):
    return limits.of_user(ANN, Policy(limits=tuple(LimitsTable(*table) for table in tables.items()), **policy))


def member(ticket, terms=GROUP):
    return ticket._replace(limits=terms)


def test_each_key_comes_from_the_users_table_then_the_most_generous_group_then_the_policy():
    students = {"max_gpus": 1, "max_time": HOUR, "gpu_hours_per_week": 5.0, "group_max_gpus": 2}
    tables = {"@students": students, "@vision": {"max_gpus": 4, "max_time": None}, "@nlp": {"max_gpus": 8}}
    assert limits_of(tables, max_jobs_per_user=3) == Limits(4, 3, None, 5.0, 2, "@students")
    assert (
        limits_of(tables | {"ann": {"max_gpus": 2}}).max_gpus
        == limits_of(tables | {"1": {"max_gpus": 2}}).max_gpus
        == 2
    )
    assert limits_of(tables | {"@vision": {"group_max_gpus": 3}}).group == "@vision"
    assert limits_of(tables | {"ann": {"group_max_gpus": None}}).group is None
    assert limits_of({"@nlp": students, "bob": students}, max_gpus_per_user=1) is None


def test_admission_applies_the_users_limits_and_the_shorter_max_time():
    def admitted(terms, policy=POLICY, **request):
        return admit(Request(**request), machine(4), policy, ANN, limits=terms).request

    assert (
        admitted(Limits(max_time=HOUR)).time == admitted(Limits(max_time=9 * HOUR), Policy(max_time=HOUR)).time == HOUR
    )
    assert admitted(Limits(max_time=HOUR), time=2 * HOUR, time_is_default=True).time == HOUR
    assert admitted(Limits(max_gpus=3), Policy(max_gpus_per_user=1), gpus=3).gpus == 3
    for terms, request, message in (
        (Limits(max_time=HOUR), {"time": 2 * HOUR, "preemptible": True}, "at most 1h"),
        (Limits(max_gpus=1), {"gpus": None}, "you may hold 1 GPU"),
        (GROUP, {"gpus": 3, "mode": SHARED}, "@students together may hold 2 GPUs"),
    ):
        with pytest.raises(UsageError, match=message):
            admitted(terms, **request)


def test_a_group_shares_its_quota_and_others_pass_its_waiters():
    tickets = [member(holder(1, [0], uid=1)), *(member(waiter(n, uid=n)) for n in (2, 3)), waiter(4, uid=4)]
    result = run(4, tickets, policy=POLICY)
    assert (sorted(result.grants), result.waits[3].cause) == ([2, 4], why.GROUP_QUOTA)


def test_a_members_own_reservation_counts_against_the_group_once():
    reservation = Reservation(9, 1, ("GPU-0", "GPU-1"), 0, HOUR, group="@students")
    tickets = [member(waiter(1, uid=1))._replace(reservations=(9,)), member(waiter(2, uid=2))]
    result = run(4, tickets, policy=POLICY, reservations=[reservation])
    assert (result.grants[1].gpus, result.waits[2].cause) == (("GPU-0",), why.GROUP_QUOTA)


def test_an_overdue_wide_job_holds_back_the_small_ones_of_its_group():
    tickets = [member(holder(1, [0])), member(waiter(2, uid=2, gpus=2, arrived=-13 * HOUR)), member(waiter(3, uid=3))]
    assert run(4, tickets, policy=POLICY).waits[3][:3] == (why.GROUP_QUOTA, 2, 2)


def test_an_overdue_job_that_waits_for_a_drained_gpu_does_not_hold_back_its_group():
    gpus = [gpu._replace(fault="is drained") if gpu.index == 3 else gpu for gpu in machine(4)]
    wide = waiter(2, uid=2, gpus=2, among=[2, 3], arrived=-13 * HOUR)
    assert list(run(gpus, map(member, [holder(1, [0]), wide, waiter(3, uid=3)]), policy=POLICY).grants) == [3]


def test_preemptible_jobs_give_up_the_groups_quota_one_for_each_ordinary_waiter():
    running = [member(holder(n, [n], uid=n, started=n, preemptible=True)) for n in (1, 2)]
    first, second = member(waiter(3, uid=3)), member(waiter(4, uid=4))
    result = run(4, [*running, first, member(waiter(5, uid=5, preemptible=True))], policy=POLICY, now=9)
    assert (list(result.evictions), result.waits[3].cause, result.waits[5].cause) == (
        [2],
        why.EVICTING,
        why.GROUP_QUOTA,
    )
    running[1] = running[1]._replace(ending=PREEMPTED)
    assert not run(4, [*running, first], policy=POLICY, now=9).evictions
    result = run(4, [*running, first, second], policy=POLICY, now=9)
    assert (list(result.evictions), result.grants) == ([1], {})


def test_nothing_is_evicted_for_the_groups_quota_if_the_waiter_could_not_start_anyway():
    running = [holder(1, [0]), *(member(holder(n, [n - 1], uid=n, preemptible=True)) for n in (2, 3))]
    assert not run(3, [*running, member(waiter(4, uid=4, among=[0]))], policy=POLICY).evictions


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 2), st.booleans(), st.booleans()), max_size=10))
def test_no_plan_takes_a_user_or_a_group_past_its_quota(jobs):
    terms, running = GROUP._replace(max_gpus=2, max_jobs=1, group_max_gpus=3), []
    waiting = {}
    for job_id, (uid, count, preemptible, plans) in enumerate(jobs, 1):
        waiting[job_id] = member(waiter(job_id, uid=uid, gpus=count, preemptible=preemptible), terms)
        if plans:
            for granted, grant in run(8, [*running, *waiting.values()], policy=POLICY).grants.items():
                running.append(waiting.pop(granted)._replace(state="running", gpus=grant.gpus, started=0.0))
        assert sum(len(ticket.gpus) for ticket in running) <= 3
        assert len({ticket.uid for ticket in running}) == len(running)


@pytest.mark.parametrize(
    ("ends_jobs", "open_ended", "time", "now", "starts"),
    [
        (False, True, None, 0, False),
        (True, True, None, 0, True),
        (True, True, 9 * HOUR, 0, True),  # Its limit is a max_time.
        (True, False, 9 * HOUR, 0, False),
        (True, False, HOUR, 0, True),
        (True, True, None, 2 * HOUR, False),
    ],
)
def test_who_may_start_before_anothers_reservation(ends_jobs, open_ended, time, now, starts):
    reservation = Reservation(9, 0, ("GPU-0",), 2 * HOUR, 3 * HOUR, "@class", ends_jobs=ends_jobs)
    ticket = waiter(1, time=time)._replace(open_ended=open_ended)
    assert bool(run(1, [ticket], now=now, reservations=[reservation]).grants) == starts


@pytest.mark.parametrize("free_at", [200, 1500])
def test_a_job_that_fits_in_no_gap_claims_nothing_even_if_the_gpu_becomes_free_in_one(free_at):
    hourly = Reservation(9, 0, ("GPU-0",), -300, 300, "@class", every=HOUR)
    tickets = [holder(1, [0], ends=free_at), waiter(2, gpus=2, time=2 * HOUR), waiter(3, uid=3, among=[1], time=HOUR)]
    assert list(run(2, tickets, reservations=[hourly]).grants) == [3]
