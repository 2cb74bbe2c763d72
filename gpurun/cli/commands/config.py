"""The command that shows the settings."""

import click

from gpurun.agent import options
from gpurun.batch import gres
from gpurun.cli.commands import params
from gpurun.cli.common import print_json
from gpurun.client.mode import open_machine
from gpurun.config import files
from gpurun.report import settings
from gpurun.report.documents import VERSION
from gpurun.report.settings import SettingRow
from gpurun.state.poller import read_once


@click.command()
@params.as_json
@click.option("--gres", "for_slurm", is_flag=True, help="Print Slurm's configuration lines for this machine instead.")
def config(as_json: bool, for_slurm: bool) -> None:
    """Show the current settings, and where each one comes from."""
    if for_slurm:
        click.echo("\n".join(gres.lines(read_once(open_machine(lenient=True)))))
        return
    rows = []
    for name, default in options.merged(options.below_command_line()).items():
        value, text = ("***", "***") if name == "notify" else (default.value, default.text)  # A URL is a secret.
        rows.append(SettingRow(f"defaults.{name}", value, text, default.source))
    rows += settings.current(files.machine())
    if as_json:
        by_key = {row.key: {"value": row.value, "text": row.text, "source": row.source} for row in rows}
        print_json({"version": VERSION, "settings": by_key})
    else:
        _print_table(rows)


def _print_table(rows: list[SettingRow]) -> None:
    from gpurun.cli.views import parts

    table = parts.table(parts.column("Setting"), parts.wrapping_column("Value"), parts.wrapping_column("From"))
    for row in rows:
        style = "dim" if row.source == settings.DEFAULT else ""
        table.add_row(parts.cell(row.key, style), parts.cell(row.text, style), parts.cell(row.source, style))
    parts.console().print(table)
