"""Commands that show the past."""

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_csv, print_json
from gpurun.client.mode import open_machine
from gpurun.errors import UsageError
from gpurun.host import users
from gpurun.model.ticket import Record
from gpurun.report import records
from gpurun.text import printable

VERSION = 1


@click.command()
@click.option("-n", "--last", type=params.COUNT, help="Only the last N. [default: 20 in a table, without --since]")
@click.option("-u", "--user", metavar="USER", help="Only this user's.")
@params.since
@params.as_json
@params.as_csv
def history(last: int | None, user: str | None, since: float | None, as_json: bool, as_csv: bool) -> None:
    """Past jobs, and why each ended."""
    uid = None if user is None else users.uid_of(user)
    if user is not None and uid is None:
        raise UsageError(f"there is no user {printable(user)} here. A uid will do too.")
    if last is None and since is None and not (as_json or as_csv):
        last = 20
    rows = map(records.row, records.latest(open_machine(lenient=True), last, since or 0, uid))
    if as_json:
        print_json({"version": VERSION, "jobs": list(rows)})
    elif as_csv:
        print_csv(list(records.row(Record(0, 0, "", 0, 0))), rows)
    else:
        from gpurun.cli.views import history as views
        from gpurun.cli.views import parts

        views.history(parts.console(), list(rows))


@click.command()
@params.since
@params.as_json
@params.as_csv
def report(since: float | None, as_json: bool, as_csv: bool) -> None:
    """Each user's GPU-hours, how busy they were, and their waits."""
    rows = records.report(open_machine(lenient=True), since or 0)
    if as_json:
        print_json({"version": VERSION, "since": since, "users": rows})
    elif as_csv:
        print_csv(list(records.Sum().row(0)), rows)
    else:
        from gpurun.cli.views import history as views
        from gpurun.cli.views import parts

        views.report(parts.console(), rows, since or 0)
