"""Commands that control jobs."""

import os
import sys

import click

from gpurun.agent import display, options, redaction
from gpurun.cli.commands import params
from gpurun.cli.commands import selection as select
from gpurun.cli.common import Parsed, say
from gpurun.client.mode import open_machine, open_queue
from gpurun.control import logs, selecting, suspending, waiting
from gpurun.control.permissions import require_owner_or_operator
from gpurun.control.selecting import Selection
from gpurun.errors import BadValue, GpurunError
from gpurun.host import processes
from gpurun.model.listing import Listing
from gpurun.model.ticket import Record, Reservation, Ticket
from gpurun.state import outcomes
from gpurun.text import job_list
from gpurun.units import whole


def _parse_pid(text: str) -> int:
    pid = whole(text)
    if pid is None:
        raise BadValue("is not a process id", "9120")
    return pid


@click.command(epilog=select.HELP)
@select.jobs()
@params.reason
def cancel(selection: Selection, reason: str) -> None:
    """Remove waiting jobs from the queue, and kill running ones.

    A running job gets SIGTERM, and then SIGKILL after the grace period. The job's owner and root may cancel it. In
    enforced mode, operators may too. The job's history has the reason.
    """
    from gpurun.background import cancelling

    queue = open_queue(lenient=True, create=False)
    targets = selecting.live(queue.machine, selection)
    for job in targets:
        require_owner_or_operator(queue.machine, job, "cancel")
    if not targets:
        say("no job matches.")
    for job in targets:
        if isinstance(job, Record):
            say(outcomes.already_ended(job.id, job))
        elif isinstance(job, Reservation):
            queue.release([job.id], reason)
            say(f"reservation {job.id} released.")
    answers = cancelling.cancel(queue, [job for job in targets if isinstance(job, Ticket | Listing)], reason)
    for answer in dict.fromkeys(answers.values()):
        job_ids = [job_id for job_id, each in answers.items() if each == answer]
        say(f"{job_list(job_ids)} {answer.replace('it started', 'they started') if job_ids[1:] else answer}.")


@click.command(epilog=select.HELP)
@select.jobs()
def wait(selection: Selection) -> int:
    """Wait until jobs have ended.

    The exit status is 0 if all of them succeeded. Otherwise the first failed job in the list decides: the status is
    that job's own, or 128 + N if signal N killed it. It is 125 if gpurun has held a job, as it does after a reboot.
    """
    queue = open_queue(lenient=True, create=False)
    # An unknown id fails now, and not after a long wait for the other jobs. A job cannot wait for itself.
    found = [*selecting.live(queue.machine, selection), *selecting.ended_in_ranges(queue.machine, selection)]
    matching = {job.id for job in found} - {whole(os.environ.get("GPURUN_JOB", ""))}
    if selection.name is not None and not found:
        selecting.require_name_in_history(queue.machine, selection)
    live = {job.id for job in found if not isinstance(job, Record)}
    ended = {job.id: job for job in found if isinstance(job, Record) and job.id not in live and not job.requeued}
    status = 0
    for job_id in dict.fromkeys((*selection.ids, *sorted(matching))):
        record = ended.get(job_id) or waiting.wait(queue, job_id)
        if not record.succeeded:
            say(f"job {job_id} {outcomes.what_happened(record)}.")
        status = status or outcomes.exit_status(record.cause, record.status)
    return status


@click.command("logs")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("-n", "--lines", type=Parsed("n", options.count_from_zero), help="Begin with the last N lines.")
@params.job_id_or_latest
def logs_command(job_id: int | None, follow: bool, lines: int | None) -> None:
    """Print the output of a background job.

    This works for a job that was started with gpurun -d, and for each job of a sweep. With no ID, it is your latest.
    """
    queue = open_queue(lenient=True, create=False)
    job_id = selecting.latest(queue.machine, with_log=True) if job_id is None else job_id
    for chunk in logs.read(queue, job_id, say, follow=follow, last_lines=lines):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


@click.command()
@params.job_id
@click.argument("duration", type=params.DURATION)
@params.reason
def extend(job_id: int, duration: float, reason: str) -> None:
    """Add time to a running job's time limit.

    DURATION is the time to add, such as 30m or 2h. It is refused if that would delay a waiting job or a reservation,
    or exceed a max_time.
    """
    say(f"job {job_id} {open_queue(lenient=True, create=False).extend(job_id, duration, reason)}.")


@click.command(epilog=select.HELP)
@select.jobs()
@params.reason
def suspend(selection: Selection, reason: str) -> int:
    """Move running jobs to host memory, and free their GPUs. This is experimental.

    The jobs must have been started with --suspendable. They stay suspended until gpuctl release. The job's owner and
    root may do this. In enforced mode, operators may too.
    """
    queue = open_queue(create=False)
    tickets, status = suspending.to_suspend(queue.machine, selection), 0
    if not tickets:
        say("no running job with --suspendable matches.")
    for ticket in tickets:
        try:
            queue.set_suspended(ticket.id, True, reason)
            say(f"job {ticket.id} suspended. To resume it: gpuctl release {ticket.id}")
        except GpurunError as error:  # The other jobs may still be suspended.
            say(str(error))
            status = error.status
    return status


@click.command()
@click.argument("pid", type=Parsed("pid", _parse_pid))
@click.option(
    "-n", "--name", type=params.TEXT, default="", help="A name for the job, shown in the status and the history."
)
def adopt(pid: int, name: str) -> None:
    """Turn a process that is already running into a job.

    Use this for a process of yours that was started without gpurun. It gets a lease on the GPUs that it uses, and the
    new job's id is printed. This is not possible in enforced mode.
    """
    from gpurun.client import adoption

    command = redaction.shown(processes.command_line(pid))
    granted = adoption.adopt(open_machine(), pid, redaction.redacted(name), command)
    say(display.started(granted, None))
    click.echo(granted.id)
