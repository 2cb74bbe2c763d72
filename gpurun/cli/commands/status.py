"""Commands that show the present."""

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_json
from gpurun.client.display import safe_limit
from gpurun.client.mode import open_machine
from gpurun.control import jobs
from gpurun.host import users
from gpurun.model.ticket import Record
from gpurun.report import metrics, overview
from gpurun.report.records import row
from gpurun.state import poller
from gpurun.text import ordinal, printable
from gpurun.units import format_duration, format_size

_SHOWN_AHEAD = 5


@click.command()
@params.as_json
def status(as_json: bool) -> None:
    """GPUs, who holds them, and the queue. [default]"""
    machine = open_machine()
    state = overview.overview(machine, poller.read_once(machine))
    if as_json:
        print_json(state)
        return
    from gpurun.cli.views import parts
    from gpurun.cli.views.status import show

    show(parts.console(), state)


@click.command()
@click.option("-i", "--interval", type=params.DURATION, default="2s", show_default=True, help="Time between readings.")
def top(interval: float) -> None:
    """The same, live, with load history."""
    from gpurun.cli.top import run

    run(open_machine(), max(interval, 0.1))


@click.command()
@click.argument("number", metavar="ID", type=params.JOB)
@params.as_json
def why(number: int, as_json: bool) -> None:
    """Why a job waits, behind whom, and until about when."""
    machine = open_machine()
    found = jobs.find(machine, number)
    answer = None if isinstance(found, Record) else overview.why(machine, number)
    if answer is None:
        found = jobs.find(machine, number)
        answer = row(found) if isinstance(found, Record) else {"id": number, "outcome": "its reservation is over"}
        answer["state"] = "ended"
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(printable, _ended(answer) if answer["state"] == "ended" else _live(answer))))


def _ended(job: overview.Json) -> list[str]:
    lines = [f"Job {job['id']} has ended: {job['outcome']}."]
    if job.get("peak_memory"):
        peak, booking = format_size(job["peak_memory"]), format_size(job["suggested_booking"])
        lines.append(f"It used at most {peak} of a GPU. To share one next time: -m {booking}")
    return lines


def _live(job: overview.Json) -> list[str]:
    from gpurun.cli.views.parts import moment

    number, now = job["id"], job["time"]
    if job["state"] != "waiting":
        where = f" on GPU {','.join(job['labels'])}" if job["labels"] else ""
        return [
            f"Job {number} does not wait: it is {job['state']}{where}"
            + (f" ({job['reason']})." if job["reason"] else ".")
        ]
    place = f" and is {ordinal(job['place'])} in line" if job["place"] else ""
    lines = [f"Job {number} wants {job['wants']}, has waited {format_duration(int(now - job['submitted']))}{place}."]
    lines += [f"It waits because {job['reason']}.", *(f"  {line}" for line in job["holders"])]
    if ahead := [f"{other['id']} ({other['user']})" for other in job["ahead"]]:
        more = f" and {len(ahead) - _SHOWN_AHEAD} more" if len(ahead) > _SHOWN_AHEAD else ""
        lines.append(f"Ahead of it: {', '.join(ahead[:_SHOWN_AHEAD])}{more}.")
    if (start := job["estimated_start"]) is not None:
        lines.append(f"It should start by {moment(start)}, within {format_duration(max(start - now, 1))}.")
    elif job["place"]:
        lines.append("Time limits give no estimate of when it will start.")
    if limit := safe_limit(job["fits_within"]):
        lines.append(f"With -t {limit} it would start now.")
    return lines


@click.command("metrics")
def metrics_command() -> None:
    """The state of the machine as Prometheus text."""
    machine = open_machine()
    state = overview.overview(machine, poller.read_once(machine))
    usage = {users.name_of(uid): seconds for uid, seconds in machine.snapshot(None).usage.items()}
    click.echo(metrics.exposition(state, usage).encode(), nl=False)
