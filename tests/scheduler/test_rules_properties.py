"""No request gets round the rules on preemption, pools, quotas, time limits or deadlines."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from queues import HOUR, holder, line, run, waiter
from simulation import machine

from gpurun.errors import UsageError
from gpurun.model.gpu import GpuProcess
from gpurun.model.request import EXCLUSIVE, SHARED, Request
from gpurun.model.settings import Policy, Pool, User
from gpurun.model.ticket import PREEMPTED, RUNNING, Reservation, Ticket
from gpurun.scheduler import order
from gpurun.scheduler.admission import admit
from gpurun.scheduler.plan import plan
from gpurun.units import GIB, MIB

STUDENT = User(1, "student", frozenset({"students"}))
LIMITS = st.sampled_from([None, 60.0, HOUR, 9 * HOUR])
BOOKINGS = st.sampled_from([{"memory": MIB}, {"memory": 7 * GIB}, {"fraction": (1, 1000)}, {"fraction": (1, 2)}])
SHAPES = st.sampled_from([{"mode": EXCLUSIVE}, {"mode": SHARED}]) | BOOKINGS.map(lambda each: each | {"mode": SHARED})


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 6, 90])), min_size=1, max_size=4),
    st.integers(1, 4),
    st.sampled_from([None, 99]),
    st.booleans(),
)
def test_a_request_evicts_each_job_once_at_most_and_then_starts(victims, count, sweep, is_visible):
    """Each victim takes some seconds to end, queues again at once, and leaves memory behind for some more seconds."""
    gpus = machine(4)
    tickets = {n + 1: holder(n + 1, [n], preemptible=True, sweep=sweep) for n in range(len(victims))}
    tickets[9] = waiter(9, uid=2, gpus=count, among=range(4))
    evictions, ends, leftovers = Counter(), {}, {}
    for now in range(1, 120):
        for job_id in [job_id for job_id, end in ends.items() if end <= now]:
            del ends[job_id]
            leftovers[tickets[job_id].gpus[0]] = now + victims[job_id - 1][1]
            tickets[job_id] = waiter(job_id, arrived=now, among=range(4), preemptible=True, sweep=sweep)
        leftover = {"memory_used": 8 * GIB, "processes": (GpuProcess(5, 8 * GIB, uid=9),) if is_visible else ()}
        seen = [gpu._replace(**leftover) if leftovers.get(gpu.uuid, 0) > now else gpu for gpu in gpus]
        result = plan(seen, tickets.values(), {}, Policy(), now)
        if 9 in result.grants:
            break
        for job_id, claim in result.claims.items():
            tickets[job_id] = tickets[job_id]._replace(claim=claim)
        for job_id, grant in result.grants.items():
            tickets[job_id] = tickets[job_id]._replace(state=RUNNING, started=now, gpus=grant.gpus)
        for job_id in result.evictions:
            evictions[job_id] += 1
            ends[job_id] = now + victims[job_id - 1][0]
            tickets[job_id] = tickets[job_id]._replace(ending=PREEMPTED)
    assert 9 in result.grants
    assert max(evictions.values(), default=0) <= 1
    if all(seconds < 30 for _, seconds in victims):  # It waits no longer than that for one GPU's memory.
        assert len(evictions) == max(count + len(victims) - 4, 0)


@st.composite
def pools(draw):
    def pool(name, *indices):
        mode, allow = st.sampled_from([None, SHARED, EXCLUSIVE]), st.sampled_from([None, ("root",)])
        return Pool(name, indices, mode=draw(mode), allow=draw(allow), max_time=draw(LIMITS))

    return pool("a", "0", "1"), pool("b", "2", "3")


@settings(max_examples=400)
@given(pools(), LIMITS, st.sets(st.integers(0, 4)), st.integers(1, 3), SHAPES, LIMITS, st.booleans())
def test_a_reservation_opens_its_own_gpus_and_waives_no_other_rule(
    pools, max_time, reserved, count, shape, time, chosen
):
    uuids = tuple(f"GPU-{index}" for index in reserved)
    reservations = [Reservation(7, 0, uuids, 0, HOUR, holder="@students")] if reserved else []
    request = Request(count, time=time, mode_chosen=chosen, **shape)
    try:
        admission = admit(request, machine(5), Policy(pools=pools, max_time=max_time), STUDENT, None, reservations)
    except UsageError:
        return
    request = admission.request
    used = [pool for pool in pools if any(gpu.label in pool.gpus for gpu in admission.gpus)]
    assert len(used) <= 1
    for limit in filter(None, [max_time, *(pool.max_time for pool in used)]):
        assert request.time <= limit
    for pool in used:
        assert pool.mode in (None, request.mode)
        assert admission.guest == bool(pool.allow)
        assert not pool.allow or all(gpu.index in reserved for gpu in admission.gpus if gpu.label in pool.gpus)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 8), SHAPES, st.sampled_from([0, 1, 19])), max_size=12), st.integers(1, 4))
def test_no_job_starts_if_bookings_use_and_the_floor_would_pass_the_quota(jobs, quota):
    """Each job starts using its memory before the next one arrives."""
    policy, gpus, running, held = Policy(max_gpus_per_user=quota), machine(8), [], 0.0
    for job_id, (count, shape, used) in enumerate(jobs, 1):
        try:
            request, eligible, weight, _ = admit(Request(count, **shape), gpus, policy, STUDENT)
        except UsageError:
            continue
        ticket = Ticket(job_id, 1, request, eligible=tuple(gpu.uuid for gpu in eligible), weight=weight)
        grant = plan(gpus, [*running, ticket], {}, policy, 0).grants.get(job_id)
        if grant is None:
            continue
        booked = (request.booking(24 * GIB) or 24 * GIB) / (24 * GIB)
        assert held + count * max(booked, 1 / 8) <= quota + 1e-6
        assert count <= quota or booked >= 1 / 8
        assert grant.weight >= count / 8
        held += count * max(booked, 1 / 8, used / 24)
        running.append(ticket._replace(state=RUNNING, started=0, gpus=grant.gpus, weight=grant.weight))
        process = GpuProcess(job_id, used * GIB, uid=1, job=job_id)
        gpus = [gpu._replace(processes=(*gpu.processes, process)) if gpu.uuid in grant.gpus else gpu for gpu in gpus]


@st.composite
def queues(draw):
    """Waiters of three users behind a job that holds the only GPU, and the users' usage."""
    waiters = []
    for job_id in range(2, draw(st.integers(3, 9))):
        uid, arrived, hours = draw(st.integers(1, 3)), -draw(st.integers(0, 9)) * 600.0, draw(st.integers(1, 3))
        waiters.append(waiter(job_id, uid, arrived, time=hours * HOUR))
    return [holder(1, [0], ends=HOUR), *waiters], draw(st.dictionaries(st.integers(1, 3), st.integers(0, 9000)))


def with_deadline(ticket, hours):
    return ticket._replace(request=ticket.request._replace(deadline=hours * HOUR))


@settings(max_examples=100)
@given(queues(), st.integers(2, 9))
def test_the_deadline_of_a_user_who_is_not_listed_changes_nothing(queue, hours):
    tickets, usage = queue
    hurried = [with_deadline(each, hours)._replace(may_jump=False) if each.uid == 1 else each for each in tickets]
    assert line(run(1, hurried, usage)) == line(run(1, tickets, usage))


@settings(max_examples=150)
@given(queues(), st.integers(2, 9))
def test_a_job_costs_double_exactly_if_its_deadline_took_it_past_another_users_job(queue, hours):
    (_, *waiters), usage = queue
    before = line(run(1, [holder(1, [0], ends=0), *waiters], usage))
    hurried = [*waiters[:-1], with_deadline(waiters[-1], hours)]
    ((job_id, grant),) = run(1, hurried, usage).grants.items()
    started = waiters[job_id - 2]._replace(started=0, urgent=grant.urgent)
    passed = any(waiters[other - 2].uid != started.uid for other in before[: before.index(job_id)])
    factor = order.used_so_far(started, Policy(), 1) / started.weight
    assert factor == pytest.approx(2 if passed else 1, rel=1e-3)


@settings(max_examples=150)
@given(queues(), st.lists(st.tuples(st.integers(0, 1), st.sampled_from([None, 3]), st.booleans()), max_size=3))
def test_low_priority_jobs_do_not_move_their_users_other_jobs_back(queue, extra):
    tickets, usage = queue
    tickets[-1] = with_deadline(tickets[-1]._replace(uid=1), 4)
    low = []
    for job_id, (promoted, hours, is_running) in enumerate(extra, 20):
        request = {"priority": -1, "time": HOUR, "deadline": hours and hours * HOUR}
        if is_running:  # On a GPU that the others cannot use. It has only just started, so it has used nothing yet.
            low.append(holder(job_id, [job_id - 19], uid=1, **request)._replace(urgent=bool(hours)))
        else:
            low.append(waiter(job_id, 1, -2 * HOUR, promoted=promoted, **request))
    only_first_gpu = [each._replace(eligible=each.eligible[:1]) for each in (*tickets, *low)]
    with_low = [job_id for job_id in line(run(4, only_first_gpu, usage)) if job_id < 20]
    assert with_low == line(run(1, tickets, usage))
