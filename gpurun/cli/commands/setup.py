"""Commands about the set-up of this machine."""

import signal
import textwrap
from contextlib import suppress

import click

from gpurun.admin import doctor as checks
from gpurun.admin import sandbox as stand_in
from gpurun.admin import settings
from gpurun.admin.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.admin.overview import read_once
from gpurun.admin.standin import MAX_GPUS
from gpurun.batch import gres
from gpurun.cli.commands import kinds
from gpurun.cli.common import print_json, say
from gpurun.config import files
from gpurun.errors import ConfigError, GpurunError, UsageError
from gpurun.keeper.visitor import this_machine
from gpurun.launch import options
from gpurun.model.settings import Policy
from gpurun.text import printable

_SANDBOX_GPUS = 4
_COLOURS = {OK: "green", WARNING: "yellow", PROBLEM: "red"}


@click.command()
@kinds.as_json
@click.option("--gres", "for_slurm", is_flag=True, help="Print this machine's lines for Slurm's configuration.")
def config(as_json: bool, for_slurm: bool) -> None:
    """The settings in force, and where each comes from."""
    if for_slurm:
        click.echo("\n".join(gres.lines(read_once(this_machine(lenient=True)))))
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


@click.command()
@kinds.as_json
@click.option("--self-test", is_flag=True, help="Also try the mask, release and the guard, with short jobs on a GPU.")
@click.option("--report", metavar="FILE", help="Run the self-test, and save it with the driver's answers in FILE.")
def doctor(as_json: bool, self_test: bool, report: str | None) -> int:
    """What is wrong here, and how to fix it."""
    findings = list(checks.examine())
    wait = False
    try:
        wait = options.request_from(options.merged(options.below_command_line())).wait
    except GpurunError as error:
        findings.append(failure("config", error))
    if report is not None:
        findings += _test_and_report(report, findings, wait)
    elif self_test:
        findings += _self_test(findings, wait)
    findings = list(dict.fromkeys(findings))  # Some checks are made twice.
    if as_json:
        print_json({"version": 1, "findings": [finding._asdict() for finding in findings]})
    else:
        from gpurun.cli.views import parts

        console = parts.console()
        for finding in findings:
            paragraphs = (f"{finding.check}: {finding.message}", *filter(None, [finding.cure]))
            lines = [
                line
                for text in paragraphs
                for line in textwrap.wrap(
                    printable(text), console.width - 9, break_long_words=False, break_on_hyphens=False
                )
            ]
            console.print(parts.cell(finding.level.ljust(9), _COLOURS[finding.level]), end="")
            console.print(f"\n{' ' * 9}".join(lines), soft_wrap=True)
    if report is not None:
        say(f"wrote {printable(report)}. It has the GPUs' UUIDs, and no user names or commands.")
    return int(any(finding.level == PROBLEM for finding in findings))


def _self_test(findings: list[Finding], wait: bool) -> list[Finding]:
    from gpurun.admin import selftest

    if not any(finding.check == "driver" and finding.level == OK for finding in findings):
        return []
    return list(selftest.examine(this_machine(lenient=True), wait))


def _test_and_report(path: str, findings: list[Finding], wait: bool) -> list[Finding]:
    from gpurun.admin import driver_report, recording

    policy = Policy()
    with suppress(ConfigError):
        policy = files.machine().policy
    recorded = recording.record(policy.driver_timeout)
    driver_report.write(path, recorded, [])  # Now, in case the self-test is interrupted.
    results = _self_test(findings, wait)
    driver_report.write(path, recorded, results)
    return results


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-g", "--gpus", type=kinds.COUNT, help=f"How many stand-in GPUs. [default: {_SANDBOX_GPUS}]")
@click.option("--from", "report", metavar="FILE", help="Replay the GPUs in a file from doctor --report.")
@click.argument("words", metavar="[-- COMMAND [ARG ...]]", nargs=-1, type=click.UNPROCESSED)
def sandbox(gpus: int | None, report: str | None, words: tuple[str, ...]) -> int:
    """Run a command, or a shell, on stand-in GPUs.

    They have a ledger of their own, and need a C compiler but no GPU or driver.
    """
    if gpus and report is not None:
        raise UsageError("the report says how many GPUs there are, so --gpus cannot go with --from.")
    if (gpus or 0) > MAX_GPUS:
        raise UsageError(f"a sandbox has at most {MAX_GPUS} GPUs.")
    status = stand_in.run(gpus or _SANDBOX_GPUS, report, words, say)
    if status in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP):  # A shell tells these from an exit status.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
