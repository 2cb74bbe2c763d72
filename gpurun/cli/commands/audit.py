"""`gpuctl audit`."""

import click

from gpurun.cli.commands import params
from gpurun.cli.common import print_csv, print_json
from gpurun.client.mode import open_machine
from gpurun.control import auditing
from gpurun.host import users
from gpurun.ledger import audit
from gpurun.report.documents import VERSION, AuditRow
from gpurun.text import shorten

_DEFAULT_TABLE_ROWS = 40
_MAX_CELL = 400


@click.command("audit")
@click.option(
    "-n",
    "--last",
    type=params.COUNT,
    help=f"List only the last N changes. [default: {_DEFAULT_TABLE_ROWS}, or all with --since, --json or --csv]",
)
@click.option(
    "-u", "--user", "uid", type=params.USER, help="List only what this user did, or what was done to their jobs."
)
@params.since
@params.as_json
@params.as_csv
def audit_command(last: int | None, uid: int | None, since: float | None, as_json: bool, as_csv: bool) -> None:
    """List who changed what, when and why.

    It covers drain, resume, reserve, release, extend, cancel, hold, install and uninstall. Each of those commands
    takes --reason. Enforced mode also writes the entries to syslog.
    """
    entries = audit.read(open_machine(lenient=True).trusted_ledgers(), since or 0)
    entries = [entry for entry in entries if uid is None or uid in (entry.uid, entry.sudo_uid, entry.owner)]
    if last is None and not (as_json or as_csv or since is not None):
        last = _DEFAULT_TABLE_ROWS
    shown = entries[-last:] if last else entries
    if as_json:
        print_json({"version": VERSION, "entries": list(map(_row, shown))})
    elif as_csv:
        print_csv(list(AuditRow.__annotations__), map(_row, shown))
    elif shown:
        _print_table(shown, len(entries) - len(shown))
    else:
        click.echo("Nothing has been changed yet." if uid is None and since is None else "No change matches.")


def _row(entry: audit.Entry) -> AuditRow:
    return {
        "time": entry.time,
        "user": users.name_of(entry.uid),
        "uid": entry.uid,
        "sudo_user": None if entry.sudo_uid is None else users.name_of(entry.sudo_uid),
        "action": entry.action,
        "subject": entry.subject,
        "reason": entry.reason or None,
        "owner": None if entry.owner is None else users.name_of(entry.owner),
        "ids": list(entry.ids),
        "labels": list(entry.gpus),
    }


def _print_table(entries: list[audit.Entry], earlier: int) -> None:
    from gpurun.cli.views import parts

    when, who = parts.column("When", "right"), parts.column("Who", max_width=28)
    table = parts.table(when, who, parts.wrapping_column("What"), parts.wrapping_column("Why"))
    for entry in entries:
        texts = (parts.local_time(entry.time), auditing.actor(entry), f"{entry.action} {entry.subject}", entry.reason)
        table.add_row(*(parts.cell(shorten(text, _MAX_CELL)) for text in texts))
    console = parts.console()
    console.print(table)
    if earlier:
        console.print(parts.cell(f"For {earlier} earlier ones, add -n N or --since WHEN.", "dim"))
