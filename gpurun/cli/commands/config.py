"""The command that shows the settings."""

import os

import click

from gpurun import paths
from gpurun.agent import options
from gpurun.batch import gres
from gpurun.cli.commands import params
from gpurun.cli.common import print_json, say
from gpurun.client.mode import open_machine
from gpurun.config import files
from gpurun.errors import GpurunError, UsageError
from gpurun.report import settings
from gpurun.report.documents import VERSION
from gpurun.report.settings import SettingRow
from gpurun.state.poller import read_once
from gpurun.text import printable


@click.command()
@params.as_json
@click.option("--gres", "for_slurm", is_flag=True, help="Print Slurm's configuration lines for this machine instead.")
@click.option("--check", metavar="FILE", help="Check this file instead, before it is put in place.")
def config(as_json: bool, for_slurm: bool, check: str | None) -> None:
    """Show the current settings, and where each one comes from.

    With --check, the exit status is 0 if gpurun can read the file, even if there are warnings, and 125 if it cannot.
    """
    if check is not None:
        if for_slurm:
            raise UsageError("--check and --gres contradict each other. Leave one out.")
        _check(check, as_json)
        return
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


def _check(path: str, as_json: bool) -> None:
    try:
        warnings = _warnings_about(os.path.abspath(path))
    except GpurunError as error:
        if as_json:
            print_json({"version": VERSION, "valid": False, "error": str(error), "warnings": []})
        raise
    if as_json:
        print_json({"version": VERSION, "valid": True, "error": None, "warnings": warnings})
        return
    for warning in warnings:
        say(f"warning: {printable(warning)}")
    click.echo(f"{printable(path)} is valid.")


def _warnings_about(path: str) -> list[str]:
    """Raises an error if gpurun would refuse the file. The users and programs that it names may be set up later."""
    from gpurun.doctor import config_checks

    if not os.path.isfile(path):
        raise UsageError(f"--check {printable(path)} is missing, or is not a file.\nName one TOML file.")
    loaded = files.load(path, partial=True)
    options.request_fields(options.from_files(loaded, options.PERSONAL_FILE))
    if any(not pool.gpus for pool in loaded.policy.pools):  # Only the machine's other files can make such a pool valid.
        in_place = files.policy_files(files.ledger_path(), files.chosen_path())
        files.load(*(other for other in in_place if other != path), path)
    findings = list(config_checks.examine_settings(loaded, for_root=paths.is_enforced()))
    if os.path.basename(path) == "config.toml":
        findings += config_checks.keys_unknown_to_first_release(path)
    return [f"{finding.message}. {finding.fix}" for finding in findings]


def _print_table(rows: list[SettingRow]) -> None:
    from gpurun.cli.views import parts

    table = parts.table(parts.column("Setting"), parts.wrapping_column("Value"), parts.wrapping_column("From"))
    for row in rows:
        style = "dim" if row.source == settings.DEFAULT else ""
        table.add_row(parts.cell(row.key, style), parts.cell(row.text, style), parts.cell(row.source, style))
    parts.console().print(table)
