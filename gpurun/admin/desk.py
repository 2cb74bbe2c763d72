"""Enforced mode: all that the setuid launcher starts. It runs as root, and serves one caller a lease or errands."""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from gpurun.config import manifest
from gpurun.errors import GpurunError, LedgerError, UsageError
from gpurun.host import cgroups, daemon, system, users
from gpurun.keeper import enclosure, errands, life, vetting
from gpurun.keeper.machine import Machine
from gpurun.keeper.protocol import Ask, Refused, Reply
from gpurun.keeper.reader import Read
from gpurun.keeper.sensor import Sensor
from gpurun.keeper.vetting import WaryChannel
from gpurun.ledger import locks
from gpurun.model.gpu import Reading
from gpurun.model.ticket import Ticket

_IDLE = 60.0  # Between two errands.
_FEWEST_VISITS = 16
_LEASES, _ERRANDS, _SILENT = range(3)  # Counted apart, so that a user whose queue is full can still cancel.


def main() -> None:
    """Our arguments are the launcher's: the caller's uid and groups, as the kernel told them."""
    uid, *gids = map(int, sys.argv[1:])
    users.serve(uid, gids)
    client = WaryChannel(daemon.above_stdio(0))
    daemon.keep_only({2, client.fileno()})
    with life.reporting(client):
        machine = Machine(lenient=True)
        silent = _take_slot(machine, _SILENT)
        first = client.receive(Ask, *_SERVED)
        _take_slot(machine, _LEASES if isinstance(first, Ask) else _ERRANDS)
        os.close(silent)
        _stand_apart()
        if isinstance(first, Ask):
            machine = Machine()  # A lease, unlike a look, needs a sound policy.
            life.keep(client, first, machine, Sensor(machine))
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
    keepers = os.path.join(manifest.required().enforce.scope, enclosure.KEEPERS)
    with enclosure.explained("leave the caller's cgroup"):
        for cgroup in cgroups.lineage(keepers):
            cgroups.make(cgroup)
        cgroups.move(0, keepers)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    for score in (0, -900):  # A root without CAP_SYS_RESOURCE gets only the first.
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % score)
    daemon.settle_in()
    daemon.retitle("gpurun-keeper")


def _serve(client: WaryChannel, errand: Any, machine: Machine) -> None:
    sensor = Sensor(machine, detailed=True)
    while errand is not None:
        try:
            client.send(_read(sensor, errand) if isinstance(errand, Read) else _run(errand))
        except GpurunError as error:
            client.send(Refused.of(error))
        errand = client.receive(*_SERVED, timeout=_IDLE)


def _run(errand: Any) -> Any:
    machine = Machine(lenient=not isinstance(errand, errands.Reserve | errands.SetDrained))
    with closing(machine.folder):
        return _ERRAND[type(errand)](machine, errand)


def _read(sensor: Sensor, read: Read) -> Reading:
    return sensor.read(min(read.not_before, system.now()))


def _count(machine: Machine, errand: errands.Count) -> errands.Counted:
    census = machine.census(machine.folder.names(), errand.uuids[:256], everything=True)
    return errands.Counted(tuple(census.live.values()), tuple(census.closing), tuple(census.unkept), tuple(census.dead))


def _find(machine: Machine, errand: errands.Find) -> errands.Found:
    return errands.Found(machine.entry(errand.id))


def _cancel(machine: Machine, errand: errands.Cancel) -> Reply:
    from gpurun.admin import jobs

    job = jobs.find(machine, errand.id)
    jobs.check_owner(machine, job, "cancel")
    return Reply(jobs.cancel(machine, job) if isinstance(job, Ticket) else "had just ended")


def _extend(machine: Machine, errand: errands.Extend) -> Reply:
    from gpurun.admin import jobs

    if not vetting.is_period(errand.seconds):
        raise UsageError("a job can be extended only by a positive time, such as 1h.")
    return Reply(jobs.extend(machine, errand.id, errand.seconds))


def _reserve(machine: Machine, errand: errands.Reserve) -> errands.Reserved:
    from gpurun.admin import holds

    asked = errand.request
    vetting.check(asked)
    if not asked.time or asked.gpus == 0 or len(errand.holder or "") > 256 or not 0 <= (errand.at or 0) < 2**33:
        raise UsageError("a reservation needs GPUs and a length, such as: gpuctl reserve -g 1 -t 2h")
    request = holds.request_for(asked.gpus, asked.time, asked.devices, asked.pool, asked.model, asked.name)
    held, warnings = holds.reserve(machine, request, errand.at, errand.holder)
    return errands.Reserved(held, tuple(warnings))


def _unreserve(machine: Machine, errand: errands.Unreserve) -> Reply:
    from gpurun.admin import holds

    holds.release(machine, errand.ids)
    return Reply("released")


def _set_drained(machine: Machine, errand: errands.SetDrained) -> errands.Drained:
    from gpurun.admin import holds

    return errands.Drained(tuple(holds.set_drained(machine, *errand)))


def _join(machine: Machine, errand: errands.Join) -> Reply:
    """Under the mutex, or the job could be seen to be over, and its GPU granted, just before the process enters."""
    process = vetting.own_process(errand.pid)
    with closing(process), locks.mutex(machine.folder), enclosure.explained("join the job"):
        live = machine.census(machine.folder.names()).live
        job = live.get(errand.id)
        if job is None or not job.job.cgroup or not cgroups.is_populated(job.job.cgroup):
            return Reply("")
        if job.uid != users.caller():
            raise UsageError(f"job {job.id} is not yours.")
        if around := _jobs_around(process.pid, live):
            raise UsageError(f"process {process.pid} is a part of job {around[0].id} already.")
        enclosure.move_in(process, job.job.cgroup)
    return Reply("joined")


def _step_out(machine: Machine, errand: errands.StepOut) -> Reply:
    process = vetting.own_process(errand.pid)
    process.close()
    around = _jobs_around(process.pid, machine.census(machine.folder.names()).live)
    for job in around:
        if job.job.pid == process.pid:
            raise UsageError(f"process {process.pid} is the command of job {job.id}, so it cannot leave that job.")
        if job.uid != users.caller():
            raise UsageError(f"--detach would leave job {job.id}, which is not yours.\nRun it outside that job.")
        if enclosure.has_open(process.pid, job):
            raise UsageError(f"process {process.pid} has a GPU of job {job.id} open, so it cannot leave that job.")
    if around:
        with enclosure.explained("leave the job"):
            enclosure.move_out(process.pid, around[0].job.origin, around[0].job.cgroup or "")
    return Reply("outside")


def _jobs_around(pid: int, live: dict[int, Ticket]) -> list[Ticket]:
    """The outermost first."""
    cgroup = cgroups.of(pid)
    return [ticket for ticket in live.values() if cgroups.is_within(cgroup, ticket.job.cgroup)]


_ERRAND: dict[type, Callable[[Machine, Any], Any]] = {
    errands.Count: _count,
    errands.Find: _find,
    errands.Inspect: lambda _, errand: enclosure.inspect(errand.pid),
    errands.Cancel: _cancel,
    errands.Extend: _extend,
    errands.Reserve: _reserve,
    errands.Unreserve: _unreserve,
    errands.SetDrained: _set_drained,
    errands.Join: _join,
    errands.StepOut: _step_out,
}
_SERVED = (Read, *_ERRAND)
