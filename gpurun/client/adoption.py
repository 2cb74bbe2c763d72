"""Putting a process that is already on a GPU under a lease."""

import os

import psutil

from gpurun.client.start import start_keeper
from gpurun.errors import UsageError
from gpurun.host import processes, system, users
from gpurun.model.request import EXCLUSIVE, SHARED, Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Refused
from gpurun.scheduler.activity import is_work
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once


def adopt(machine: Machine, pid: int, name: str, command: str) -> Granted:
    """The lease is for the GPUs that `pid` and its descendants use: exclusive if they are alone there."""
    if machine.folder.root_only:
        raise UsageError(
            "in enforced mode, a process cannot be adopted: that would skip the queue.\n"
            "It runs on as unmanaged use, and its GPU is granted to nobody else."
        )
    if processes.process(pid) is None:
        raise UsageError(f"there is no process {pid}.\nTo see what is unmanaged: gpuctl status")
    if (owner := processes.owner(pid)) != os.geteuid():
        raise UsageError(f"process {pid} belongs to {users.name_of(owner or 0)}, and only its owner can adopt it.")
    family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    snapshot = machine.snapshot(read_once(machine))
    used = [gpu for gpu in snapshot.gpus if any(each.pid in family and each.compute for each in gpu.processes)]
    if not used:
        raise UsageError(f"process {pid} uses no GPU, nor do its children.\nTo see what is unmanaged: gpuctl status")
    on_them = [each for gpu in used for each in gpu.processes]
    if job := next((each.job for each in on_them if each.pid in family and each.job), None):
        raise UsageError(f"process {pid} is already a part of job {job}.")
    leased = any(gpu.uuid in ticket.gpus for gpu in used for ticket in snapshot.tickets.values())
    crowded = leased or any(
        each.pid not in family and is_work(each, gpu, snapshot.policy) for gpu in used for each in gpu.processes
    )
    request = Request(
        None, SHARED if crowded else EXCLUSIVE, devices=tuple(gpu.uuid for gpu in used), name=name, command=command
    )
    ask = LeaseRequest(request, pid, processes.new_mark(), system.now(), adopt=True)

    with open(os.devnull, "wb") as nowhere:  # The job's notices do not belong on our terminal.
        keeper: Channel = start_keeper(nowhere.fileno())
    keeper.send(ask)
    news: Granted | Refused = keeper.receive(Granted, Refused)
    if isinstance(news, Refused):
        raise news.error()
    for member in family:
        processes.set_mark(ask.mark, member)
    return news
