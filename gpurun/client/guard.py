"""The guard's decisions: what to do about a process that is starting CUDA. `native/guard.c` only asks, and obeys."""

import json
import os
import re
import shlex
import socket
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from gpurun.agent import environment, options, redaction
from gpurun.client import display, foreground, guard_lock
from gpurun.client.connection import KeeperConnection, lease_request
from gpurun.client.mode import open_queue
from gpurun.config import files
from gpurun.control.queue import Queue
from gpurun.driver import masks
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.driver.variables import INDEX_ORDER, MASK
from gpurun.errors import GpurunError, UsageError
from gpurun.host import processes, system
from gpurun.model.request import Request
from gpurun.model.ticket import Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.machine import Machine
from gpurun.text import counted, printable

_RANKS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_WORKER_SIGNS = ("multiprocessing.spawn", "multiprocessing.forkserver", "loky.backend")


class Verdict(NamedTuple):
    settings: Mapping[str, str] = {}
    lock: int | None = None
    status: int = 0  # If not 0, the program exits with it.


def main() -> None:
    """Our stdout is a socket that the program made. If that has died already, our parent is some other process."""
    program = socket.socket(fileno=1)
    (pid,) = struct.unpack("i", program.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    if pid != os.getppid():
        return
    try:
        verdict = _decide(pid, environment.inherited(), too_late="too-late" in sys.argv)
    except GpurunError as error:
        if pid != os.getppid():  # It died while it waited.
            return
        display.say(f"{error}\nThe program runs without a lease." if error.transient else str(error))
        verdict = Verdict(status=0 if error.transient else error.status)
    records = [f"E{name}={value}" for name, value in verdict.settings.items()]
    if verdict.settings:
        records.append(f"P__import__('os').environ.update({json.dumps(dict(verdict.settings))})")
    data = b"".join(os.fsencode(record) + b"\0" for record in (*records, f"X{verdict.status}"))
    with suppress(OSError), program:
        socket.send_fds(program, [data], [] if verdict.lock is None else [verdict.lock])


def _decide(pid: int, caller: dict[str, str], too_late: bool) -> Verdict:
    """It is `too_late` to set a mask if NVML has started CUDA in the program."""
    entries = masks.entries(caller[MASK]) if MASK in caller else None
    if entries is not None and not 0 < len(set(entries)) == len(entries):  # CUDA will see no GPU.
        return Verdict()
    queue = open_queue()
    machine = queue.machine
    if processes.program(pid) in ("nvidia-smi", *machine.policy.ignore_processes):
        return Verdict()
    words = processes.command_line(pid)
    try:
        ask = lease_request(Request(), caller, system.now())._replace(pid=pid, program=_program(pid))
    except UsageError as no_allocation:  # A batch job on CPUs may well ask whether there is a GPU.
        display.say(str(no_allocation).partition("\n")[0] + " CUDA will see none.")
        return Verdict({MASK: ""})
    turn = _take_turn(machine)
    while (lease := _lease_around(ask, entries, machine)) and not lease.gpus:
        turn.close()
        if not processes.process(pid):
            return Verdict()
        time.sleep(0.2)  # Another process of this program is in the queue for all of them.
        turn = _take_turn(machine)
    config = machine.config
    if config.guard.action != "warn":
        _check_ranks(pid, words, caller, lease)
    if lease and too_late and machine.confinement.enclosing_lease(ask, [lease]):
        return Verdict()
    if lease and not too_late and (verdict := _join(lease, ask, caller, entries, queue)):
        return verdict

    retyped = _as_typed(words)
    if config.guard.action == "refuse":
        raise UsageError(f"CUDA programs must be started through gpurun here.\nTry: gpurun -w {retyped}")
    if config.guard.action == "warn":
        effect = "may find no GPU, as it has no lease" if machine.confinement.exact else "is using CUDA without a lease"
        display.say(f"this program {effect}. Next time: gpurun -w {retyped}")
        return Verdict()
    if too_late:
        display.say(
            "this program used NVML first, and NVML started CUDA before the guard could choose a GPU.\n"
            f"It runs without a lease. Next time: gpurun -w {retyped}"
        )
        return Verdict()
    return _take_lease(ask, _request(config, entries), words, caller, turn)


def _program(pid: int) -> int:
    """The process that `pid` is a worker of, or else itself. A forked worker has its parent's command line."""
    while (found := processes.process(pid)) and found.parent > 1:
        words = processes.command_line(pid)
        if words != processes.command_line(found.parent) and not any(s in w for s in _WORKER_SIGNS for w in words):
            break
        pid = found.parent
    return pid


def _take_turn(machine: Machine) -> socket.socket:
    """Its holder has no ticket until the driver has answered, so the others must wait that long."""
    return guard_lock.take(machine.folder.path, machine.policy.driver_timeout * MAX_ANSWER_FACTOR)


def _lease_around(ask: LeaseRequest, entries: list[str] | None, machine: Machine) -> Ticket | None:
    """The lease that this process is in, or else the guard's lease or request for a process of the same program."""
    live = [ticket for ticket in machine.scan().live.values() if not ticket.opaque]
    if around := machine.confinement.enclosing_lease(ask, [ticket for ticket in live if ticket.gpus]):
        return around
    mine = processes.ancestry(ask.pid)
    for ticket in live:
        if ticket.job.program and ticket.uid == os.geteuid() and not ticket.hidden:
            related = ticket.job.program in mine or ask.program in processes.ancestry(ticket.job.pid)
            # One that has picked other GPUs for itself waits for nothing that its relatives hold.
            elsewhere = (
                entries is not None
                and ticket.gpus
                and not any(_position(entry, ticket._replace(renumbered=False)) is not None for entry in entries)
            )
            if related and not elsewhere and ticket.job.pid != ask.pid:
                return ticket
    return None


def _check_ranks(pid: int, words: list[str], caller: Mapping[str, str], lease: Ticket | None) -> None:
    ranks = max((int(caller[name]) for name in _RANKS if caller.get(name, "").isdecimal()), default=1)
    if ranks > 1 and (lease is None or (lease.job.program and len(lease.gpus) < ranks)):
        launcher = [word for parent in processes.ancestry(pid)[1:2] for word in processes.command_line(parent)]
        raise UsageError(
            f"this is one of {ranks} ranks, which need their GPUs all at once.\n"
            f"Start them as: gpurun -w -g {ranks} {_as_typed(launcher)}"
        )
    # torchrun asks CUDA how many ranks to start, and would be told one.
    if lease is None and MASK not in caller and re.search(r"--nproc[-_]per[-_]node[= ](gpu|auto)\b", " ".join(words)):
        raise UsageError(f"this starts a rank on every GPU.\nSay how many: gpurun -w -g all {_as_typed(words)}")


def _as_typed(words: list[str]) -> str:
    """`torchrun ...` for `/env/bin/python /env/bin/torchrun ...`."""
    if len(words) > 1 and os.path.dirname(words[1]) == os.path.dirname(words[0]) != "":
        words = [os.path.basename(words[1]), *words[2:]]
    return printable(shlex.join(words))


def _position(entry: str, lease: Ticket) -> int | None:
    names = enumerate(zip(lease.ordinals, lease.gpus, strict=False))
    return next((at for at, (label, uuid) in names if entry == label or uuid.startswith(entry)), None)


def _join(
    lease: Ticket, ask: LeaseRequest, caller: dict[str, str], entries: list[str] | None, queue: Queue
) -> Verdict | None:
    """Keep the process within `lease`. None if that has just ended."""
    inside = queue.machine.confinement.enclosing_lease(ask, [lease]) is not None
    positions = [_position(entry, lease) for entry in entries or lease.ordinals]
    if entries and None in positions and lease.renumbered:  # A mask from outside the fence, by nvidia-smi's indices.
        positions = [_position(entry, lease._replace(renumbered=False)) for entry in entries]
    if entries and None in positions:
        where = f"job {lease.id} has {counted(len(lease.gpus), 'GPU')} ({','.join(lease.labels)})"
        if not all(entry.isdigit() and int(entry) < len(lease.gpus) for entry in entries):
            raise UsageError(
                f"the program set {MASK}={printable(caller[MASK])}, but {where}.\n"
                "Remove that setting, count from 0 within the job, or ask for more with -g."
            )
        positions = [int(entry) for entry in entries]
        display.say(f"{where}, so {MASK}={printable(caller[MASK])} is read as positions among them.")
    elif (
        entries
        and len(entries) < len(lease.gpus)
        and any(
            entry.isdigit() and at != int(entry) < len(lease.gpus) for entry, at in zip(entries, positions, strict=True)
        )
    ):
        display.say(
            f"{MASK}={printable(caller[MASK])} is read as nvidia-smi's index, not as a position among job {lease.id}'s "
            f"GPUs ({','.join(lease.labels)}). To divide them, nest gpurun calls."
        )
    names = lease.gpus if lease.by_uuid else lease.ordinals
    settings = {
        MASK: ",".join(names[at or 0] for at in positions),
        **INDEX_ORDER,
        "GPURUN_JOB": str(lease.id),
        "GPURUN_UUIDS": ",".join(lease.gpus),
    }
    lock = None
    if not inside:  # A relative of the job's process, from before the lease.
        joined = queue.join(lease.id, ask.pid)
        if joined is None:
            return None
        lock = joined.descriptor
    return Verdict({name: value for name, value in settings.items() if caller.get(name) != value}, lock)


def _request(config: files.Config, entries: list[str] | None) -> tuple[Request, bool]:
    def layer(rank: int, **values: object) -> options.Layer:
        return {name: options.Setting(value, str(value), "[guard]", rank) for name, value in values.items()}

    from_environment, *from_files = options.below_command_line()
    mode = layer(2, **{config.guard.mode: True}) if config.guard.mode else {}
    own_choice = layer(0, gpus=len(entries)) if entries else {}
    return options.request_for_process([own_choice, from_environment, mode, *from_files, layer(4, wait=True)])


def _take_lease(
    ask: LeaseRequest, wanted: tuple[Request, bool], words: list[str], caller: dict[str, str], turn: socket.socket
) -> Verdict:
    request, quiet = wanted
    command = redaction.shown([os.path.basename(words[0]), *words[1:]] if words else [])
    request = request._replace(
        mask=ask.request.mask, allocation=ask.request.allocation, command=command, name=redaction.redacted(request.name)
    )
    ask = ask._replace(request=request, quiet=quiet, live=os.isatty(2))
    connection = KeeperConnection(ask)
    news = foreground.await_grant(
        connection, lambda *added: printable(shlex.join(["gpurun", *added, *words])), turn.close
    )
    processes.set_mark(ask.mark, ask.pid)
    if sorted(own := caller.get(MASK, "").split(",")) == sorted(news.labels):
        news = news.in_order([news.labels.index(label) for label in own])
    settings = environment.for_job(caller, news, request)
    if sorted(own) == sorted(news.uuids):
        settings[MASK] = caller[MASK]
    return Verdict(
        {name: value for name, value in settings.items() if caller.get(name) != value}, connection.keeper.take_fd()
    )
