"""Executing a job's command in a client that has interpreted the command line itself."""

import os
from collections.abc import Sequence
from typing import NoReturn

from gpurun.agent import command, container_watcher, containers, display
from gpurun.agent.command import Command
from gpurun.client import execution
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted


def exec_job(job: Command, granted: Granted, locks: Sequence[int], mark: int, request: Request) -> NoReturn:
    """Replace this process with the command, running under its lease."""
    path = job.path or command.locate(job)
    words, variables = command.adapted(job, granted, mark, request)
    if warning := command.warning_after_grant(job, granted, request):
        display.say(warning)
    if run := containers.container_run(words):
        container_watcher.start(run, variables, mark, locks)
    environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    execution.execute(os.fsencode(path), list(map(os.fsencode, words)), environment, mark, granted.cpus, locks)
