"""Commands on one's own jobs."""

import sys

import click

from gpurun.agent import redaction
from gpurun.cli.commands import params
from gpurun.cli.common import Parsed, say
from gpurun.client import display
from gpurun.client.mode import open_machine, open_queue
from gpurun.control import jobs, waiting
from gpurun.control.permissions import require_owner_or_operator
from gpurun.errors import BadValue
from gpurun.host import processes
from gpurun.model.ticket import Record, Reservation
from gpurun.state import explain
from gpurun.units import whole

_IDS = click.argument("numbers", metavar="ID...", type=params.JOB, nargs=-1, required=True)
_ID = click.argument("number", metavar="ID", type=params.JOB)


def _pid(text: str) -> int:
    if (pid := whole(text)) is None:
        raise BadValue("is not a process id", "9120")
    return pid


@click.command()
@_IDS
def cancel(numbers: tuple[int, ...]) -> None:
    """End jobs: TERM, then KILL after the grace period."""
    queue = open_queue(lenient=True)
    found = [jobs.find(queue.machine, number) for number in dict.fromkeys(numbers)]
    for job in found:
        require_owner_or_operator(queue.machine, job, "cancel")
    # Waiters first, or one would start on the GPU of a job that is cancelled just before it.
    for job in sorted(found, key=lambda job: bool(job.gpus)):
        if isinstance(job, Record):
            say(f"job {job.id} had already ended ({explain.outcome(job)}).")
        elif isinstance(job, Reservation):
            queue.release([job.id])
            say(f"reservation {job.id} released.")
        else:
            say(f"job {job.id} {queue.cancel(job.id)}.")


@click.command()
@_IDS
def wait(numbers: tuple[int, ...]) -> int:
    """Wait for jobs, and exit as the first that failed did."""
    queue = open_queue(lenient=True)
    for number in numbers:
        jobs.find(queue.machine, number)
    status = 0
    for number in numbers:
        record = waiting.wait(queue, number)
        if not record.succeeded:
            say(f"job {number}: {explain.outcome(record)}.")
        status = status or waiting.exit_status(record)
    return status


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@_ID
def logs(number: int, follow: bool) -> None:
    """Print a detached job's output."""
    for chunk in waiting.read_log(open_queue(lenient=True), number, follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


@click.command()
@_ID
@click.argument("duration", type=params.DURATION)
def extend(number: int, duration: float) -> None:
    """Add to a running job's time limit, if that delays nobody."""
    say(f"job {number} {open_queue(lenient=True).extend(number, duration)}.")


@click.command()
@click.argument("pid", type=Parsed("pid", _pid))
@click.option("-n", "--name", type=params.TEXT, default="", help="A label for listings.")
def adopt(pid: int, name: str) -> None:
    """Put a running process of yours under a lease, and print the id."""
    from gpurun.client import adoption

    command = redaction.shown(processes.command_line(pid))
    granted = adoption.adopt(open_machine(), pid, redaction.redacted(name), command)
    say(display.started(granted, None))
    click.echo(granted.id)
