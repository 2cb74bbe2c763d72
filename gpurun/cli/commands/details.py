"""Commands that tell about one job."""

import click

from gpurun.cli import lookup
from gpurun.cli.commands import params
from gpurun.cli.common import print_json
from gpurun.client.mode import open_machine
from gpurun.control import jobs, selecting
from gpurun.model.ticket import Record, Reservation
from gpurun.report import overview
from gpurun.report.documents import WhyEnded, WhyExpired
from gpurun.report.observer import observe
from gpurun.state.machine import Machine
from gpurun.text import printable


@click.command()
@params.job_id_or_latest
@params.as_json
def show(job_id: int | None, as_json: bool) -> None:
    """Show everything about one job or sweep.

    For a job that has failed, it gives the cause, the end of its log, and the command that runs it again. For a sweep,
    it lists the lines that have failed. With no ID, it is about your latest job.
    """
    machine = open_machine(lenient=True)
    job_id = selecting.latest(machine) if job_id is None else job_id
    details = lookup.details(machine, job_id, lambda: observe(machine).snapshot)
    if as_json:
        print_json(details)
        return
    from gpurun.cli.views import details as view
    from gpurun.cli.views import parts

    console = parts.console()
    for line in view.lines(details, console.width):
        console.print(line, soft_wrap=True)


@click.command()
@params.job_id_or_latest
@params.as_json
def why(job_id: int | None, as_json: bool) -> None:
    """Explain why a job is waiting, or why it has failed.

    It lists who holds the GPUs, which jobs are ahead in the queue, and when the job should start. For a finished job,
    it says how the job ended, and what to change if it ran out of memory or time. With no ID, it is about your latest.
    """
    machine = open_machine()
    document, lines = _answer(machine, selecting.latest(machine) if job_id is None else job_id)
    if as_json:
        print_json(document)
    else:
        click.echo("\n".join(map(printable, lines)))


def _answer(machine: Machine, job_id: int) -> tuple[object, list[str]]:
    """The JSON document, and the same as sentences."""
    from gpurun.cli.views import why as sentences

    if isinstance(jobs.find(machine, job_id), Reservation):
        if answer := overview.why(machine, observe(machine).snapshot, job_id):
            return answer, sentences.live(answer)
        if not isinstance(jobs.find(machine, job_id), Record):
            expired: WhyExpired = {"id": job_id, "outcome": "its reservation is over", "state": "ended"}
            return expired, [f"Reservation {job_id} is over."]
    details = lookup.details(machine, job_id, lambda: observe(machine).snapshot)
    if details["result"]:
        ended: WhyEnded = {**details["result"], "state": "ended"}
        return ended, sentences.ended(ended, details)
    assert details["status"] is not None
    return details["status"], sentences.live(details["status"])
