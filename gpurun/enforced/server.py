"""Enforced mode: all that the setuid launcher starts. It runs as root, and serves one caller a lease or errands."""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from gpurun.config import manifest
from gpurun.control import draining
from gpurun.enforced import job_cgroups, validation
from gpurun.enforced.validation import UntrustedChannel
from gpurun.errors import GpurunError, LedgerError, UsageError
from gpurun.host import cgroups, daemon, system, users
from gpurun.keeper import lifecycle
from gpurun.ledger import locks
from gpurun.model.gpu import Reading
from gpurun.model.ticket import Ticket
from gpurun.protocol import root_calls
from gpurun.protocol.messages import LeaseRequest, Read, Refused, Reply
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_IDLE = 60.0  # Between two errands.
_FEWEST_VISITS = 16
_LEASES, _ERRANDS, _SILENT = range(3)  # Scanned apart, so that a user whose queue is full can still cancel.


def main() -> None:
    """Our arguments are the launcher's: the caller's uid and groups, as the kernel told them."""
    uid, *gids = map(int, sys.argv[1:])
    users.serve(uid, gids)
    client = UntrustedChannel(daemon.above_stdio(0))
    daemon.close_all_except({2, client.fileno()})
    with lifecycle.reporting(client):
        machine = Machine(lenient=True)
        silent = _take_slot(machine, _SILENT)
        first = client.receive(LeaseRequest, *_SERVED)
        _take_slot(machine, _LEASES if isinstance(first, LeaseRequest) else _ERRANDS)
        os.close(silent)
        _stand_apart()
        if isinstance(first, LeaseRequest):
            machine = Machine()  # A lease, unlike a look, needs a sound policy.
            lifecycle.keep(client, first, machine, GpuPoller(machine))
        else:
            _serve(client, first, machine)


def _take_slot(machine: Machine, kind: int) -> int:
    most = max(manifest.required().enforce.max_requests, 0 if kind == _LEASES else _FEWEST_VISITS)
    if (slot := locks.slot(machine.folder, users.caller(), kind, most)) is None:
        raise LedgerError(
            f"you have {most} requests open, which is the most that this machine allows (max_requests).\n"
            "Cancel some. For many jobs, use --each-line, which keeps only a few in the queue."
        )
    return slot


def _stand_apart() -> None:
    """Before we lock what others wait for: where we were started, the caller could freeze, starve or kill us."""
    keepers = os.path.join(manifest.required().enforce.scope, job_cgroups.KEEPERS)
    with job_cgroups.explained("leave the caller's cgroup"):
        for cgroup in cgroups.lineage(keepers):
            cgroups.make(cgroup)
        cgroups.move(0, keepers)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    for score in (0, -900):  # A root without CAP_SYS_RESOURCE gets only the first.
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % score)
    daemon.enable_gc()
    daemon.set_title("gpurun-keeper")


def _serve(client: UntrustedChannel, errand: Any, machine: Machine) -> None:
    poller = GpuPoller(machine, detailed=True)
    while errand is not None:
        try:
            client.send(_read(poller, errand) if isinstance(errand, Read) else _run(errand))
        except GpurunError as error:
            client.send(Refused.of(error))
        errand = client.receive(*_SERVED, timeout=_IDLE)


def _run(errand: Any) -> Any:
    machine = Machine(lenient=not isinstance(errand, root_calls.Reserve | root_calls.SetDrained))
    with closing(machine.folder):
        return _ERRAND[type(errand)](machine, errand)


def _read(poller: GpuPoller, read: Read) -> Reading:
    return poller.read(min(read.not_before, system.now()))


def _count(machine: Machine, errand: root_calls.Scan) -> root_calls.Scanned:
    scan = machine.scan(machine.folder.names(), errand.uuids[:256], everything=True)
    return root_calls.Scanned(tuple(scan.live.values()), tuple(scan.closing), tuple(scan.keeperless), tuple(scan.dead))


def _find(machine: Machine, errand: root_calls.Find) -> root_calls.Found:
    return root_calls.Found(machine.entry(errand.id))


def _cancel(machine: Machine, errand: root_calls.Cancel) -> Reply:
    from gpurun.control import jobs

    job = jobs.find(machine, errand.id)
    jobs.check_owner(machine, job, "cancel")
    return Reply(jobs.cancel(machine, job) if isinstance(job, Ticket) else "had just ended")


def _extend(machine: Machine, errand: root_calls.Extend) -> Reply:
    from gpurun.control import jobs

    if not validation.is_period(errand.seconds):
        raise UsageError("a job can be extended only by a positive time, such as 1h.")
    return Reply(jobs.extend(machine, errand.id, errand.seconds))


def _reserve(machine: Machine, errand: root_calls.Reserve) -> root_calls.Reserved:
    from gpurun.control import reserving

    asked = errand.request
    validation.check(asked)
    if not asked.time or asked.gpus == 0 or len(errand.holder or "") > 256 or not 0 <= (errand.at or 0) < 2**33:
        raise UsageError("a reservation needs GPUs and a length, such as: gpuctl reserve -g 1 -t 2h")
    request = reserving.request_for(asked.gpus, asked.time, asked.devices, asked.pool, asked.model, asked.name)
    held, warnings = reserving.reserve(machine, request, errand.at, errand.holder)
    return root_calls.Reserved(held, tuple(warnings))


def _unreserve(machine: Machine, errand: root_calls.Unreserve) -> Reply:
    from gpurun.control import reserving

    reserving.release(machine, errand.ids)
    return Reply("released")


def _set_drained(machine: Machine, errand: root_calls.SetDrained) -> root_calls.Drained:

    return root_calls.Drained(tuple(draining.set_drained(machine, *errand)))


def _join(machine: Machine, errand: root_calls.Join) -> Reply:
    """Under the mutex, or the job could be seen to be over, and its GPU granted, just before the process enters."""
    process = validation.own_process(errand.pid)
    with closing(process), locks.mutex(machine.folder), job_cgroups.explained("join the job"):
        live = machine.scan(machine.folder.names()).live
        job = live.get(errand.id)
        if job is None or not job.job.cgroup or not cgroups.is_populated(job.job.cgroup):
            return Reply("")
        if job.uid != users.caller():
            raise UsageError(f"job {job.id} is not yours.")
        if around := _jobs_around(process.pid, live):
            raise UsageError(f"process {process.pid} is a part of job {around[0].id} already.")
        job_cgroups.move_in(process, job.job.cgroup)
    return Reply("joined")


def _step_out(machine: Machine, errand: root_calls.Leave) -> Reply:
    process = validation.own_process(errand.pid)
    process.close()
    around = _jobs_around(process.pid, machine.scan(machine.folder.names()).live)
    for job in around:
        if job.job.pid == process.pid:
            raise UsageError(f"process {process.pid} is the command of job {job.id}, so it cannot leave that job.")
        if job.uid != users.caller():
            raise UsageError(f"--detach would leave job {job.id}, which is not yours.\nRun it outside that job.")
        if job_cgroups.has_open(process.pid, job):
            raise UsageError(f"process {process.pid} has a GPU of job {job.id} open, so it cannot leave that job.")
    if around:
        with job_cgroups.explained("leave the job"):
            job_cgroups.move_out(process.pid, around[0].job.origin, around[0].job.cgroup or "")
    return Reply("outside")


def _jobs_around(pid: int, live: dict[int, Ticket]) -> list[Ticket]:
    """The outermost first."""
    cgroup = cgroups.of(pid)
    return [ticket for ticket in live.values() if cgroups.is_within(cgroup, ticket.job.cgroup)]


_ERRAND: dict[type, Callable[[Machine, Any], Any]] = {
    root_calls.Scan: _count,
    root_calls.Find: _find,
    root_calls.Inspect: lambda _, errand: job_cgroups.inspect(errand.pid),
    root_calls.Cancel: _cancel,
    root_calls.Extend: _extend,
    root_calls.Reserve: _reserve,
    root_calls.Unreserve: _unreserve,
    root_calls.SetDrained: _set_drained,
    root_calls.Join: _join,
    root_calls.Leave: _step_out,
}
_SERVED = (Read, *_ERRAND)
