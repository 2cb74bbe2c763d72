"""Commands that show past jobs and usage."""

import math
from contextlib import suppress
from typing import Any

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_csv, print_json
from gpurun.client.mode import open_machine
from gpurun.errors import DriverError, UsageError
from gpurun.host import alarm
from gpurun.model.ticket import Record
from gpurun.report import records, trace, usage, usage_keys
from gpurun.report.documents import VERSION, HistoryRow, Usage
from gpurun.report.observer import observe
from gpurun.state.machine import Machine

_READING_TIMEOUT = 3.0
_DEFAULT_TABLE_ROWS = 20
_MAX_SEARCHED = 2000  # For that table, which leaves some records out.


@click.command()
@click.option(
    "-n",
    "--last",
    type=params.COUNT,
    help=f"List only the last N jobs. [default: {_DEFAULT_TABLE_ROWS}, or all with --since, --sweep, --json, --csv or "
    "--trace]",
)
@params.of_user
@params.of_name
@params.of_sweep
@click.option("--failed", is_flag=True, help="List only the jobs that did not succeed.")
@params.since
@params.as_json
@params.as_csv
@click.option("--trace", "as_trace", is_flag=True, help="Print an anonymous CSV trace, for the scheduling benchmark.")
def history(last: int | None, since: float | None, as_json: bool, as_csv: bool, as_trace: bool, **filters: Any) -> None:
    """List past jobs, and why each one ended.

    Busy is the part of its GPU time in which the job did work, or ? if that is unknown. Peak is the most memory that it
    used on one GPU, which tells how much to book next time with gpurun -m.
    """
    if as_trace and as_json:
        raise UsageError("--trace prints CSV, so it cannot be used with --json. Leave one out.")
    machine, wanted = open_machine(lenient=True), records.Filter(**filters)
    if not (as_json or as_csv or as_trace):
        _print_table(machine, last, since, wanted)
        return
    found = records.latest(machine, last, since or 0, wanted)
    if as_trace:
        print_csv(trace.COLUMNS, trace.rows(found))
    elif as_json:
        print_json({"version": VERSION, "jobs": list(map(records.row, found))})
    else:
        print_csv(list(HistoryRow.__annotations__), map(records.row, found))


def _print_table(machine: Machine, last: int | None, since: float | None, wanted: records.Filter) -> None:
    from gpurun.cli.views import history as views
    from gpurun.cli.views import parts

    notes: list[str] = []
    if last is not None or since is not None or wanted.sweep is not None:
        found = records.latest(machine, last, since or 0, wanted)
    else:
        found, notes = _recent(records.latest(machine, _MAX_SEARCHED, 0, wanted), wanted)
    if found:
        views.history(parts.console(), list(map(records.row, found)), notes)
    else:
        is_filtered = since is not None or wanted != records.Filter()
        click.echo("\n".join(notes) or ("No job matches." if is_filtered else "No job has ended yet."))


def _recent(found: list[Record], wanted: records.Filter) -> tuple[list[Record], list[str]]:
    """The last few records, and notes about the rest. A sweep's successes would push its failures off the screen."""
    is_by_name = wanted.name is not None
    hidden = [] if is_by_name else [record for record in found if record.sweep and record.succeeded]
    others = [record for record in found if is_by_name or not (record.sweep and record.succeeded)]
    shown, earlier, notes = others[-_DEFAULT_TABLE_ROWS:], others[:-_DEFAULT_TABLE_ROWS], []
    if hidden and (not earlier or hidden[-1].ended >= shown[0].ended):
        notes.append(f"Lines that succeeded are left out. To list them: gpuctl history --sweep {hidden[-1].sweep}")
    if earlier:
        narrower = "" if wanted.failed else " For failures only, add --failed."
        notes.append(f"For earlier jobs, add -n N or --since WHEN.{narrower}")
    return shown, notes


@click.command()
@params.since
@click.option("--until", type=params.PAST, help="End at this time: 1d (ago), 'Mon 00:00' or 2030-02-01.")
@click.option("--by", type=click.Choice(usage_keys.KINDS), default="user", show_default=True, help="What a row is.")
@params.as_json
@params.as_csv
def report(since: float | None, until: float | None, by: str, as_json: bool, as_csv: bool) -> None:
    """Show GPU-hours, waiting times and peak memory, by user, group, pool, GPU or day.

    Held is the GPU-hours that jobs had, and Busy is those in which the GPUs did work. Unmanaged is those in which
    gpurun saw processes without a lease. Wait is the mean time in the queue, and Worst is the longest. Running jobs
    count up to now.
    """
    if until is not None and until <= (since or 0):
        raise UsageError("--until is not after --since, so the period is empty.\nFor example: --since 14d --until 7d")
    machine = open_machine(lenient=True)
    if until is None and machine.folder.exists:
        with suppress(DriverError, TimeoutError), alarm.deadline(_READING_TIMEOUT):  # The past needs no driver.
            observe(machine)  # This notes the unmanaged use up to now.
    found = usage.report(machine, by, since or 0, math.inf if until is None else until)
    if as_json:
        period = {"since": since, "until": until}
        print_json({"version": VERSION, **period, "by": by, f"{by}s": found.rows, "total": found.total})
    elif as_csv:
        print_csv([*(("user", "uid") if by == "user" else (by,)), *Usage.__annotations__], found.rows)
    else:
        from gpurun.cli.views import usage as view

        view.show(found, by, since, until)
