"""`gpuctl doctor`."""

import textwrap
from contextlib import suppress

import click

from gpurun.agent import options
from gpurun.cli.commands import params
from gpurun.cli.common import print_json, say
from gpurun.client.mode import open_machine
from gpurun.config import files
from gpurun.doctor import checks
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.errors import ConfigError, GpurunError
from gpurun.model.settings import Policy
from gpurun.text import printable

_COLOURS = {OK: "green", WARNING: "yellow", PROBLEM: "red"}


@click.command()
@params.as_json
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
        print_json({"version": 1, "findings": [finding.to_json() for finding in findings]})
    else:
        from gpurun.cli.views import parts

        console = parts.console()
        for finding in findings:
            paragraphs = (f"{finding.check}: {finding.message}", *filter(None, [finding.fix]))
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
    from gpurun.doctor import selftest

    if not any(finding.check == "driver" and finding.level == OK for finding in findings):
        return []
    return list(selftest.examine(open_machine(lenient=True), wait))


def _test_and_report(path: str, findings: list[Finding], wait: bool) -> list[Finding]:
    from gpurun.driver import recording, report_file

    policy = Policy()
    with suppress(ConfigError):
        policy = files.machine().policy
    recorded = recording.record(policy.driver_timeout)
    report_file.write(path, recorded, [])  # Now, in case the self-test is interrupted.
    results = _self_test(findings, wait)
    # The fixes are left out, because they quote other programs, which may name users and their files.
    summary = [{"check": each.check, "level": each.level, "message": each.message} for each in results]
    report_file.write(path, recorded, summary)
    return results
