"""Executing a job's command in a client that has interpreted the command line itself."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from gpurun.agent import command, container_watcher, containers, display
from gpurun.agent.command import Command
from gpurun.client import execution
from gpurun.host import linux
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted


def exec_job(
    job: Command,
    granted: Granted,
    locks: Sequence[int],
    mark: int,
    request: Request,
    limits: Sequence[tuple[int, int, int]] = (),
) -> NoReturn:
    """Replace this process with the command, running under its lease. `limits` are a background job's."""
    path = job.path or command.locate(job)
    words, variables = command.adapted(job, granted, mark, request)
    if warning := command.warning_after_grant(job, granted, request):
        display.say(warning)
    if run := containers.container_run(words):
        container_watcher.start(run, variables, mark, locks)
    environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    for kind, *wanted in limits:
        _set_limit(kind, *wanted)
    execution.execute(os.fsencode(path), list(map(os.fsencode, words)), environment, mark, granted.cpus, locks)


def _set_limit(kind: int, soft: int, hard: int) -> None:
    """After a reboot, our own hard limit may be lower than the one that the job had."""
    with suppress(OSError):  # A sandbox may forbid it.
        ceiling = linux.prlimit(0, kind)[1]  # conda's Python refuses the limits that it has no name for.
        if ceiling != resource.RLIM_INFINITY:
            soft, hard = (ceiling if limit == resource.RLIM_INFINITY else min(limit, ceiling) for limit in (soft, hard))
        linux.prlimit(0, kind, (soft, hard))
