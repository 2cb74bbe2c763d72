"""Commands that show the current state of the GPUs and the queue."""

from collections import Counter
from fnmatch import fnmatchcase

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_json
from gpurun.client.mode import open_machine
from gpurun.errors import GpurunError, UsageError
from gpurun.host import users
from gpurun.ledger import totals
from gpurun.report import metrics, overview
from gpurun.report.documents import VERSION, JobStatus, Status
from gpurun.report.observer import observe

_MIN_INTERVAL = 0.1
_HOSTS_TIMEOUT = 15.0


@click.command()
@params.of_user
@params.of_name
@params.of_sweep
@click.option("-a", "--all", "whole", is_flag=True, help="List the whole queue, and each line of a sweep.")
@click.option("--hosts", metavar="A,B", multiple=True, help="Show which of these servers have a free GPU, using ssh.")
@click.option("--timeout", type=params.DURATION, help="With --hosts, how long each may take to answer. [default: 15s]")
@params.as_json
def status(
    uid: int | None,
    name: str | None,
    sweep: int | None,
    whole: bool,
    hosts: tuple[str, ...],
    timeout: float | None,
    as_json: bool,
) -> None:
    """Show the GPUs, the jobs that hold them, and the queue.

    Processes that use a GPU without gpurun are listed too. A sweep has one row, and a long queue is cut to fit the
    screen. Your limits and your budget are shown if you have any. This is what gpuctl does if no command is given.
    """
    if hosts:
        if whole or (uid, name, sweep) != (None, None, None):
            raise UsageError("--hosts lists no jobs, so it cannot go with -u, --name, --sweep or -a. Leave those out.")
        _show_hosts(hosts, timeout or _HOSTS_TIMEOUT, as_json)
    elif timeout:
        raise UsageError("--timeout is for --hosts. Leave it out.")
    else:
        _show_machine(uid, name, sweep, whole, as_json)


def _show_hosts(words: tuple[str, ...], timeout: float, as_json: bool) -> None:
    from gpurun.report import hosts

    found = hosts.survey(hosts.names_in(words), timeout)
    if as_json:
        print_json({"version": VERSION, "hosts": found})
    else:
        from gpurun.cli.views import hosts as view

        view.show(found)
    if all(host["state"] != hosts.UP for host in found):
        raise GpurunError("no server has given its status.\nCheck that this needs no password: ssh HOST gpuctl status")


def _show_machine(uid: int | None, name: str | None, sweep: int | None, whole: bool, as_json: bool) -> None:
    machine = open_machine()
    observation = observe(machine)
    if observation.snapshot.scan.keeperless:
        from gpurun.client.revival import revive_keeper

        if revive_keeper(machine, observation.snapshot.scan):
            observation = observe(machine)
    if as_json:
        document = overview.overview(machine, observation, limits_of=uid)
        print_json({**document, "jobs": _matching(document, uid, name, sweep)})
        return
    from gpurun.cli.views import parts, sweeps
    from gpurun.cli.views import status as view

    console, left_out = parts.console(), overview.LeftOut()
    if whole or name is not None or sweep is not None:
        document = overview.overview(machine, observation, limits_of=uid)
    else:
        rows = max(console.height, view.MAX_QUEUE_ROWS)
        document, left_out = overview.brief(machine, observation, rows, limits_of=uid)
    jobs = _matching(document, uid, name, sweep)
    if uid is not None:
        left_out = Counter({key: count for key, count in left_out.items() if key[0] == users.name_of(uid)})
    if sweep is None and not whole:
        jobs = sweeps.folded(jobs, keep_running=False)
    view.show(console, document, jobs, left_out, whole=whole)


def _matching(document: Status, uid: int | None, name: str | None, sweep: int | None) -> list[JobStatus]:
    """A sweep that matches the pattern includes its lines."""
    jobs = [job for job in document["jobs"] if uid in (None, job["uid"]) and sweep in (None, job["sweep"], job["id"])]
    named = {job["id"] for job in jobs if name is None or fnmatchcase(job["name"], name)}
    return [job for job in jobs if job["id"] in named or job["sweep"] in named]


@click.command()
@click.option("-i", "--interval", type=params.DURATION, default="2s", show_default=True, help="Time between updates.")
def top(interval: float) -> None:
    """Show the status live, with graphs of load and memory.

    The arrow keys select a job, and scroll. Enter shows its details, l shows its log, h holds or releases it, and c
    cancels it after a confirmation. Press q to go back, or to quit.
    """
    from gpurun.cli.top.loop import run

    run(open_machine(), max(interval, _MIN_INTERVAL))


@click.command("metrics")
def metrics_command() -> None:
    """Print the status, and counters of past use, in Prometheus text format.

    The output is meant for node_exporter's textfile collector.
    """
    machine = open_machine()
    document = overview.overview(machine, observe(machine))
    usage = {users.name_of(uid): seconds for uid, seconds in machine.snapshot(None).usage.items()}
    counters = {users.name_of(uid): own for uid, own in totals.load(machine.folder, machine.folder.names()).items()}
    click.echo(metrics.exposition(document, usage, counters).encode(), nl=False)
