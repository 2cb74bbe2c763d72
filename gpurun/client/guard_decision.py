"""What the guard does about a process that is starting CUDA: join a lease, take one, warn, or refuse."""

import os
import re
import shlex
import socket
import time
from collections.abc import Mapping
from typing import NamedTuple

from gpurun import log
from gpurun.agent import command, display, environment, options, redaction
from gpurun.agent.requests import lease_request
from gpurun.client import foreground, guard_lock, guard_relatives
from gpurun.client.connection import KeeperConnection
from gpurun.client.mode import open_queue
from gpurun.config import files
from gpurun.control.queue import Queue
from gpurun.driver import mask_fitting, masks
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.host import processes, system
from gpurun.model.request import Request
from gpurun.model.ticket import Ticket
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.state.machine import Machine
from gpurun.text import printable

# Launchers put the number of ranks on this machine in one of these.
_RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_RANK_PER_GPU = r"--nproc[-_]per[-_]node[= ](gpu|auto)\b"
_POLL_INTERVAL = 0.2
_BELOW_FILES = options.MACHINE_FILE + 1  # The rank of the guard's defaults, which any setting overrides.


class Verdict(NamedTuple):
    """The guard's answer. The default lets the program go on unchanged."""

    settings: Mapping[str, str] = {}  # Variables to set in the program.
    lock: int | None = None  # The lease's lock, for the program to hold.
    status: int = 0  # If not 0, the program exits with it.


class _Program(NamedTuple):
    """The process that is starting CUDA."""

    pid: int
    words: list[str]
    environment: dict[str, str]
    too_late: bool  # NVIDIA's management library has already started CUDA in it, so a new mask has no effect.

    @property
    def mask(self) -> str | None:
        return self.environment.get(MASK)

    def changes(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Those of `settings` that the process does not have yet."""
        return {name: value for name, value in settings.items() if self.environment.get(name) != value}


def decide(pid: int, caller: dict[str, str], too_late: bool) -> Verdict:
    """The verdict on process `pid`, whose environment is `caller`. This may wait in the queue for a GPU."""
    if MASK in caller and mask_fitting.hides_all(caller[MASK]):
        log.debug(f"process {pid} needs no lease, because its mask hides every GPU")
        return Verdict()
    queue = open_queue()
    machine = queue.machine
    if processes.program(pid) in (*mask_fitting.MONITORS, *machine.policy.ignore_processes):
        log.debug(f"process {pid} needs no lease, because its program is ignored")
        return Verdict()
    program = _Program(pid, processes.command_line(pid), caller, too_late)
    try:
        asked = lease_request(Request(), caller, system.now(), os.getpid())
    except UsageError as no_allocation:  # A batch job without GPUs may start CUDA just to ask whether there is one.
        cause = str(no_allocation).partition("\n")[0]
        display.say(f"{cause} CUDA will see none.")
        return Verdict({MASK: ""})
    asked = asked._replace(pid=pid, program=guard_relatives.main_process(pid))

    while True:
        with _take_lock(machine) as lock:
            ticket = guard_relatives.find_ticket(asked, program.mask, machine)
            if ticket is None or ticket.may_use_gpus:
                return _decide_under_lock(program, asked, ticket, queue, lock)
        # Another process of this program is waiting in the queue on behalf of all of them.
        if not processes.process(pid):
            return Verdict()
        time.sleep(_POLL_INTERVAL)


def _take_lock(machine: Machine) -> socket.socket:
    """Take the guard's lock. Its holder has no ticket until the driver has answered, so others must wait that long."""
    return guard_lock.take(machine.folder.path, machine.policy.driver_timeout * MAX_ANSWER_FACTOR)


def _decide_under_lock(
    program: _Program, asked: LeaseRequest, lease: Ticket | None, queue: Queue, lock: socket.socket
) -> Verdict:
    """Put the process in `lease` if there is one, and otherwise do what the configuration says."""
    machine = queue.machine
    config = machine.config
    action = config.guard.action
    if action != "warn":
        _check_ranks(program, lease)
    if lease and (verdict := _join(program, asked, lease, queue)):
        log.debug(f"process {program.pid} is part of job {lease.id}")
        return verdict

    log.debug(f"process {program.pid} has no lease, and the guard's action is {action}")
    suggestion = f"gpurun -w {_as_typed(program.words)}"
    if action == "refuse":
        raise UsageError(f"CUDA programs must be started through gpurun here.\nTry: {suggestion}")
    if action == "warn":
        effect = "may find no GPU, as it has no lease" if machine.confinement.exact else "is using CUDA without a lease"
        display.say(f"this program {effect}. Next time: {suggestion}")
        return Verdict()
    if program.too_late:
        display.say(
            "this program used NVIDIA's management library first, which started CUDA before the guard could choose a "
            f"GPU.\nIt runs without a lease. Next time: {suggestion}"
        )
        return Verdict()
    return _take_lease(program, asked, config, lock)


def _check_ranks(program: _Program, lease: Ticket | None) -> None:
    """Raise UsageError for a launch of several ranks, which cannot take their GPUs one at a time."""
    ranks = _rank_count(program.environment)
    lacks_gpus = lease is None or (lease.job.program and len(lease.gpus) < ranks)
    if ranks > 1 and lacks_gpus:
        ancestry = processes.ancestry(program.pid)
        launcher = processes.command_line(ancestry[1]) if len(ancestry) > 1 else []
        raise UsageError(
            f"this is one of {ranks} ranks, which need their GPUs all at once.\n"
            f"Start them as: gpurun -w -g {ranks} {_as_typed(launcher)}"
        )
    # torchrun asks CUDA how many ranks to start. Under a lease that the guard took, the answer would be one.
    if lease is None and program.mask is None and re.search(_RANK_PER_GPU, " ".join(program.words)):
        raise UsageError(f"this starts a rank on every GPU.\nSay how many: gpurun -w -g all {_as_typed(program.words)}")


def _rank_count(variables: Mapping[str, str]) -> int:
    values = [variables.get(name, "") for name in _RANK_COUNT_VARIABLES]
    return max((int(value) for value in values if value.isdecimal()), default=1)


def _as_typed(words: list[str]) -> str:
    """The command as its user probably typed it: `torchrun ...` for `/env/bin/python /env/bin/torchrun ...`."""
    if len(words) > 1:
        folder, script = os.path.split(words[1])
        if folder and folder == os.path.dirname(words[0]):
            words = [script, *words[2:]]
    return printable(shlex.join(words))


def _join(program: _Program, asked: LeaseRequest, lease: Ticket, queue: Queue) -> Verdict | None:
    """Keep the process within `lease`. Returns None if the lease has just ended, or if it is too late to join it."""
    inside = queue.machine.confinement.enclosing_lease(asked, [lease]) is not None
    if program.too_late:
        return Verdict() if inside else None
    fitted = mask_fitting.fit(program.mask, lease)
    if fitted.notice:
        display.say(fitted.notice)
    settings = environment.lease_variables(lease.id, lease.gpus, fitted.mask)
    if inside:
        return Verdict(program.changes(settings))
    # The process is a relative of the job's process, and was started before the lease.
    joined = queue.join(lease.id, program.pid)
    if joined is None:
        return None
    return Verdict(program.changes(settings), joined.descriptor)


def _take_lease(program: _Program, asked: LeaseRequest, config: files.Config, lock: socket.socket) -> Verdict:
    """Wait for a new lease. `lock` is released as soon as the request is in the queue, where relatives can find it."""
    request, quiet = _configured_request(config, program.mask)
    request = request._replace(
        mask=asked.request.mask,
        allocation=asked.request.allocation,
        command=redaction.shown(command.without_folder(program.words)),
        name=redaction.redacted(request.name),
    )

    def retype(*added: str) -> str:
        return printable(shlex.join(["gpurun", *added, *program.words]))

    connection = KeeperConnection(asked._replace(request=request, quiet=quiet))
    granted = foreground.await_grant(connection, retype, lambda _: lock.close())
    processes.set_mark(asked.mark, program.pid)
    job_lock = next(iter(connection.keeper.take_fds()), None)
    return Verdict(program.changes(_job_settings(program, granted, request)), job_lock)


def _configured_request(config: files.Config, mask: str | None) -> tuple[Request, bool]:
    """The request that the settings make, and whether to be quiet. A program's own mask gives the number of GPUs."""

    def layer(rank: int, **values: object) -> options.Layer:
        return {name: options.Setting(value, str(value), "[guard]", rank) for name, value in values.items()}

    from_environment, *from_files = options.below_command_line()
    from_mask = layer(options.COMMAND_LINE, gpus=len(masks.entries(mask))) if mask else {}
    mode = layer(options.PERSONAL_FILE, **{config.guard.mode: True}) if config.guard.mode else {}
    return options.request_for_process([from_mask, from_environment, mode, *from_files, layer(_BELOW_FILES, wait=True)])


def _job_settings(program: _Program, granted: Granted, request: Request) -> dict[str, str]:
    """The job's environment. If the program's own mask names exactly the granted GPUs, it keeps their order."""
    own_mask = program.mask or ""
    own_names = own_mask.split(",")
    if sorted(own_names) == sorted(granted.labels):
        granted = granted.in_order([granted.labels.index(label) for label in own_names])
    settings = environment.for_job(program.environment, granted, request)
    if sorted(own_names) == sorted(granted.uuids):
        settings[MASK] = own_mask
    return settings
