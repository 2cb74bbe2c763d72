"""`gpuctl config`."""

import click

from gpurun.agent import options
from gpurun.batch import gres
from gpurun.cli.commands import params
from gpurun.cli.common import print_json
from gpurun.client.mode import open_machine
from gpurun.config import files
from gpurun.report import settings
from gpurun.state.poller import read_once


@click.command()
@params.as_json
@click.option("--gres", "for_slurm", is_flag=True, help="Print this machine's lines for Slurm's configuration.")
def config(as_json: bool, for_slurm: bool) -> None:
    """The settings in force, and where each comes from."""
    if for_slurm:
        click.echo("\n".join(gres.lines(read_once(open_machine(lenient=True)))))
        return
    defaults = options.merged(options.below_command_line())
    found = [
        *(settings.Shown(f"defaults.{name}", each.value, each.text, each.source) for name, each in defaults.items()),
        *settings.in_force(files.machine()),
    ]
    if as_json:
        values = {each.key: {"value": each.value, "text": each.text, "source": each.source} for each in found}
        print_json({"version": 1, "settings": values})
        return
    from gpurun.cli.views import parts

    rows = parts.table(parts.column("Setting"), parts.wrapping("Value"), parts.wrapping("From"))
    for each in found:
        style = "dim" if each.source == settings.DEFAULT else ""
        rows.add_row(parts.cell(each.key, style), parts.cell(each.text, style), parts.cell(each.source, style))
    parts.console().print(rows)
