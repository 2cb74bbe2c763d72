"""Commands that show the current state of the GPUs and the queue."""

from collections.abc import Callable
from typing import TypeVar

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_json, say
from gpurun.client.mode import open_machine
from gpurun.control import jobs, selecting
from gpurun.host import users
from gpurun.model.ticket import Record
from gpurun.report import metrics, overview, records
from gpurun.report.documents import WhyEnded, WhyExpired
from gpurun.report.observer import observe
from gpurun.text import printable

T = TypeVar("T")

_MIN_INTERVAL = 0.1


@click.command()
@params.as_json
def status(as_json: bool) -> None:
    """Show the GPUs, the jobs that hold them, and the queue.

    Processes that use a GPU without gpurun are listed too. This is what gpuctl does if no command is given.
    """
    machine = open_machine()
    document = overview.overview(machine, observe(machine))
    if as_json:
        print_json(document)
        return
    from gpurun.cli.views import parts
    from gpurun.cli.views.status import show

    show(parts.console(), document)


@click.command()
@click.option("-i", "--interval", type=params.DURATION, default="2s", show_default=True, help="Time between updates.")
def top(interval: float) -> None:
    """Show the status live, with graphs of load and memory.

    Press q to quit.
    """
    from gpurun.cli.top import run

    run(open_machine(), max(interval, _MIN_INTERVAL))


@click.command()
@params.job_id_or_latest
@params.as_json
def why(job_id: int | None, as_json: bool) -> None:
    """Explain why a job is waiting, and when it may start.

    It lists who holds the GPUs, and which jobs are ahead in the queue. For a finished job, it says how the job ended.
    With no ID, it is about your latest job.
    """
    from gpurun.cli.views import why as sentences

    machine = open_machine()
    job_id = selecting.latest(machine) if job_id is None else job_id
    job = jobs.find(machine, job_id)
    if not isinstance(job, Record):
        if answer := overview.why(machine, job_id):
            _print_answer(answer, sentences.live, as_json)
            return
        job = jobs.find(machine, job_id)  # It may have ended while the GPUs were being read.
    if isinstance(job, Record):
        ended: WhyEnded = {**records.row(job), "state": "ended"}
        _print_answer(ended, sentences.ended, as_json)
        if job.log and not job.succeeded:
            from gpurun.background import steering

            steering.say_if_retried(job_id, say)
    else:
        expired: WhyExpired = {"id": job_id, "outcome": "its reservation is over", "state": "ended"}
        _print_answer(expired, sentences.outcome, as_json)


def _print_answer(answer: T, lines_of: Callable[[T], list[str]], as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(printable, lines_of(answer))))


@click.command("metrics")
def metrics_command() -> None:
    """Print the status in Prometheus text format.

    The output is meant for node_exporter's textfile collector.
    """
    machine = open_machine()
    document = overview.overview(machine, observe(machine))
    usage = {users.name_of(uid): seconds for uid, seconds in machine.snapshot(None).usage.items()}
    click.echo(metrics.exposition(document, usage).encode(), nl=False)
