"""Interpreting a thin client's command line. Everything about the client comes as a value, not from this process."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpurun.agent import (
    command,
    command_line,
    containers,
    environment,
    hints,
    options,
    redaction,
    requests,
    submissions,
)
from gpurun.agent.command import Command
from gpurun.agent.display import Retype
from gpurun.protocol.messages import LeaseRequest
from gpurun.protocol.submission import Submission

# With one of these the client does more than wait and execute. A time of day is in the client's own time zone.
_FOR_THE_CLIENT = ("each_line", "grid", "slurm", "dry_run", "deadline", "begin", "on_end", "notify")
_READ_FILES = ("accelerate", "deepspeed")  # The launchers whose options gpurun also looks for in files.


class Invocation(NamedTuple):
    """How a client was started."""

    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    directory: str
    pid: int


class Foreground(NamedTuple):
    """A command that is to wait for a lease, and then replace its client."""

    command: Command
    asked: LeaseRequest
    verbose: bool
    retype: Retype
    environment: Mapping[str, str]  # The client's own.


def job_of(invocation: Invocation, arrived: float) -> Foreground | Submission | None:
    """The job, or None if the client must interpret the line itself. The client also does that if this raises."""
    line = command_line.split(invocation.arguments)
    if line is None:
        return None
    job = command.split(line.command, invocation.environment)
    if not job.words or _needs_more_than_an_exec(job, invocation.environment):
        return None
    layers = options.below_command_line(invocation.environment, invocation.directory)
    settings = options.merged([options.from_command_line(line.values, _retype(line)), *layers])
    if any(options.value(settings, name) not in (None, False) for name in _FOR_THE_CLIENT):
        return None
    request = redaction.for_listings(options.request_from(settings), line.command)
    if command.warnings(job, request.gpus):
        return None
    asked = requests.lease_request(request, job.environment, arrived, invocation.pid)
    asked = asked._replace(quiet=bool(options.value(settings, "quiet")))
    path = command.locate(job, invocation.directory)
    if not options.value(settings, "detach"):
        return resumed(invocation, asked, path, bool(options.value(settings, "verbose")))
    new = submissions.submission(
        asked, settings, line.before_command, line.command, invocation.environment, invocation.directory
    )
    return None if new.sends_directory or new.sends_output else new


def resumed(invocation: Invocation, asked: LeaseRequest, path: str, verbose: bool) -> Foreground | None:
    """The job, from what `job_of` has worked out. This reads no file."""
    line = command_line.split(invocation.arguments)
    if line is None:
        return None
    job = command.split(line.command, invocation.environment)._replace(path=path)
    return Foreground(job, asked, verbose, _retype(line), invocation.environment)


def _retype(line: command_line.CommandLine) -> Retype:
    return partial(hints.retyped, line.before_command, line.command)


def _needs_more_than_an_exec(job: Command, caller: Mapping[str, str]) -> bool:
    """Containers need a watcher. Some launchers and batch jobs need files read after the grant, which may hang."""
    words: Sequence[str] = job.words
    if containers.container_run(words) or any(name in word for name in _READ_FILES for word in words):
        return True
    return hints.gpuctl_command(words) is not None or environment.in_batch_job({**caller, **job.environment})
