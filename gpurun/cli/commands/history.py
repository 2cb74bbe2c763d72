"""Commands that show past jobs and usage."""

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_csv, print_json
from gpurun.client.mode import open_machine
from gpurun.errors import UsageError
from gpurun.host import users
from gpurun.report import records, trace, usage
from gpurun.report.documents import VERSION, HistoryRow, UsageRow
from gpurun.text import printable

_DEFAULT_TABLE_ROWS = 20


@click.command()
@click.option(
    "-n",
    "--last",
    type=params.COUNT,
    help=f"List only the last N jobs. [default: {_DEFAULT_TABLE_ROWS}, or all with --since, --json, --csv or --trace]",
)
@click.option("-u", "--user", metavar="USER", help="List only the jobs of this user name or uid.")
@params.since
@params.as_json
@params.as_csv
@click.option("--trace", "as_trace", is_flag=True, help="Print an anonymous CSV trace, for the scheduling benchmark.")
def history(
    last: int | None, user: str | None, since: float | None, as_json: bool, as_csv: bool, as_trace: bool
) -> None:
    """List past jobs, and why each one ended.

    Busy is the part of the run in which the job's GPUs did work. Peak is the most memory that it used on one GPU,
    which tells how much to book next time with gpurun -m.
    """
    if as_trace and as_json:
        raise UsageError("--trace prints CSV, so it cannot be used with --json. Leave one out.")
    uid = None
    if user is not None:
        uid = users.uid_of(user)
        if uid is None:
            raise UsageError(f"there is no user {printable(user)} here. Give a user name or a numeric uid.")
    if last is None and since is None and not (as_json or as_csv or as_trace):
        last = _DEFAULT_TABLE_ROWS
    found = records.latest(open_machine(lenient=True), last, since or 0, uid)
    rows = map(records.row, found)
    if as_trace:
        print_csv(trace.COLUMNS, trace.rows(found))
    elif as_json:
        print_json({"version": VERSION, "jobs": list(rows)})
    elif as_csv:
        print_csv(list(HistoryRow.__annotations__), rows)
    else:
        from gpurun.cli.views import history as views
        from gpurun.cli.views import parts

        views.history(parts.console(), list(rows))


@click.command()
@params.since
@params.as_json
@params.as_csv
def report(since: float | None, as_json: bool, as_csv: bool) -> None:
    """Show each user's GPU-hours, waiting times and peak memory.

    Held is the GPU-hours that the user's jobs had, and Busy is those in which the GPUs did work. Wait is the mean time
    in the queue, and Worst is the longest. Running jobs count up to now.
    """
    rows = usage.by_user(open_machine(lenient=True), since or 0)
    if as_json:
        print_json({"version": VERSION, "since": since, "users": rows})
    elif as_csv:
        print_csv(list(UsageRow.__annotations__), rows)
    else:
        from gpurun.cli.views import history as views
        from gpurun.cli.views import parts

        views.report(parts.console(), rows, since or 0)
