"""Tickets for tests of plan() that need no processes."""

from simulation import machine

from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.scheduler.plan import plan

HOUR = 3600.0
POLICY = Policy()
THIRD = {"mode": SHARED, "fraction": (1, 3)}


def waiter(job_id, uid=1, arrived=0.0, among=range(16), **request):
    request = Request(**request)
    numerator, denominator = request.fraction or (1, 1)
    eligible = tuple(f"GPU-{index}" for index in among)
    return Ticket(job_id, uid, request, arrived, eligible=eligible, weight=request.gpus * numerator / denominator)


def holder(job_id, indices, uid=9, ends=None, started=0.0, **request):
    gpus = tuple(f"GPU-{index}" for index in indices)
    ticket = waiter(job_id, uid, gpus=len(gpus), **request)
    return ticket._replace(state=RUNNING, gpus=gpus, started=started, ends=ends, eligible=())


def run(gpus, tickets, usage=None, policy=POLICY, now=0.0, reservations=()):
    gpus = machine(gpus) if isinstance(gpus, int) else gpus
    uuids = {gpu.uuid for gpu in gpus}
    tickets = [ticket._replace(eligible=tuple(uuid for uuid in ticket.eligible if uuid in uuids)) for ticket in tickets]
    return plan(gpus, tickets, usage or {}, policy, now, reservations)


def line(result):
    """The ids of the waiters, in the order of the queue."""
    return sorted(result.waits, key=lambda job_id: result.waits[job_id].place)
