"""Putting a process that is already on a GPU under a lease."""

import os
from collections.abc import Sequence

import psutil

from gpurun.client.connection import KeeperConnection
from gpurun.errors import UsageError
from gpurun.host import processes, system, users
from gpurun.model.gpu import Gpu
from gpurun.model.request import EXCLUSIVE, SHARED, Request
from gpurun.protocol.messages import Granted, LeaseRequest, Refused
from gpurun.scheduler.activity import is_work
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot


def adopt(machine: Machine, pid: int, name: str, command: str) -> Granted:
    """Lease the GPUs that `pid` and its descendants use. The lease is exclusive if they are alone on those GPUs."""
    _require_adoptable(machine, pid)
    family = {pid, *_descendants(pid)}
    snapshot = machine.snapshot(read_once(machine))
    gpus = _gpus_used_by(family, snapshot.gpus)
    if not gpus:
        raise UsageError(f"process {pid} uses no GPU, nor do its children.\nTo see what is unmanaged: gpuctl status")
    if job_id := _job_of(family, gpus):
        raise UsageError(f"process {pid} is already a part of job {job_id}.")

    mode = SHARED if any(_has_other_users(gpu, family, snapshot) for gpu in gpus) else EXCLUSIVE
    request = Request(None, mode, devices=tuple(gpu.uuid for gpu in gpus), name=name, command=command)
    asked = LeaseRequest(request, pid, processes.new_mark(), system.now(), adopt=True)
    granted = _ask_keeper(asked)
    _mark_family(machine, pid, asked.mark)
    return granted


def _descendants(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _mark_family(machine: Machine, pid: int, mark: int) -> None:
    """Mark `pid` and the descendants that it has by now, except gpurun's own processes and those of other jobs."""
    processes.set_mark(mark, pid)
    other_marks = {processes.NO_LEASE, *(ticket.job.mark for ticket in machine.scan().live.values())}
    for descendant in _descendants(pid):
        if processes.mark_of(descendant) not in other_marks:
            processes.set_mark(mark, descendant)


def _require_adoptable(machine: Machine, pid: int) -> None:
    """Raise UsageError unless this user may adopt process `pid` on this machine."""
    if machine.folder.root_only:
        raise UsageError(
            "in enforced mode, a process cannot be adopted: that would skip the queue.\n"
            "It keeps running as an unmanaged process, and its GPU is granted to nobody else."
        )
    if processes.process(pid) is None:
        raise UsageError(f"there is no process {pid}.\nTo see what is unmanaged: gpuctl status")
    owner = processes.owner(pid)
    if owner != os.geteuid():
        raise UsageError(f"process {pid} belongs to {users.name_of(owner or 0)}, and only its owner can adopt it.")


def _gpus_used_by(family: set[int], gpus: Sequence[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if any(process.pid in family and process.compute for process in gpu.processes)]


def _job_of(family: set[int], gpus: Sequence[Gpu]) -> int | None:
    """The id of a job that one of the family's processes on `gpus` already belongs to, or None."""
    for gpu in gpus:
        for process in gpu.processes:
            if process.pid in family and process.job:
                return process.job
    return None


def _has_other_users(gpu: Gpu, family: set[int], snapshot: Snapshot) -> bool:
    """Whether `gpu` is leased, or a process outside the family works on it."""
    if any(gpu.uuid in ticket.gpus for ticket in snapshot.tickets.values()):
        return True
    return any(process.pid not in family and is_work(process, gpu, snapshot.policy) for process in gpu.processes)


def _ask_keeper(asked: LeaseRequest) -> Granted:
    """The keeper's grant. Raises its refusal."""
    with open(os.devnull, "wb") as null:  # The job's notices do not belong on our terminal.
        connection = KeeperConnection(asked, null.fileno())
        while not isinstance(answer := connection.receive(), Granted):
            if isinstance(answer, Refused):
                raise answer.error()
    return answer
