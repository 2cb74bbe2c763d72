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
from gpurun.errors import ConfigError, GpurunError, UsageError
from gpurun.report.documents import VERSION
from gpurun.text import printable

_COLOURS = {OK: "green", WARNING: "yellow", PROBLEM: "red"}
_LEVEL_WIDTH = 9


@click.command()
@params.as_json
@click.option("--self-test", is_flag=True, help="Also run a few short jobs on a GPU, to test leases and the guard.")
@click.option(
    "--report", metavar="FILE", help="Run the self-test, and save its results and the driver's answers in FILE."
)
@click.option("--log", "show_log", is_flag=True, help="Print gpurun's own error log instead of running the checks.")
def doctor(as_json: bool, self_test: bool, report: str | None, show_log: bool) -> int:
    """Check this machine, and say how to fix what is wrong.

    The exit status is 1 if a check finds a problem, and 0 if there are only warnings.
    """
    if show_log:
        if self_test or report is not None:
            raise UsageError("--log runs no checks, so it cannot go with --self-test or --report.")
        _print_logs(as_json)
        return 0

    findings = _run_checks(self_test, report)
    if as_json:
        print_json({"version": VERSION, "findings": [finding.to_json() for finding in findings]})
    else:
        _print_findings(findings)
    if report is not None:
        say(f"wrote {printable(report)}. It has the GPUs' UUIDs, and no user names or commands.")
    return 1 if any(finding.level == PROBLEM for finding in findings) else 0


def _run_checks(self_test: bool, report: str | None) -> list[Finding]:
    findings = list(checks.examine())
    wait = False
    try:
        wait = options.request_from(options.merged(options.below_command_line())).wait
    except GpurunError as error:
        findings.append(failure("config", error))
    if report is not None:
        findings += _self_test_with_report(report, findings, wait)
    elif self_test:
        findings += _self_test(findings, wait)
    return list(dict.fromkeys(findings))  # Some checks are made twice.


def _self_test(earlier: list[Finding], wait: bool) -> list[Finding]:
    """The findings of the self-test, which is skipped unless the earlier checks could read the driver."""
    from gpurun.doctor import selftest

    if not any(finding.check == "driver" and finding.level == OK for finding in earlier):
        return []
    return list(selftest.examine(open_machine(lenient=True), wait))


def _self_test_with_report(path: str, earlier: list[Finding], wait: bool) -> list[Finding]:
    from gpurun.driver import recording, report_file

    policy = files.DEFAULT_POLICY
    with suppress(ConfigError):  # The earlier checks have reported it.
        policy = files.machine().policy
    recorded = recording.record(policy.driver_timeout)
    report_file.write(path, recorded, [])  # Write a first version now, in case the self-test is interrupted.
    results = _self_test(earlier, wait)
    # The fixes are left out, because they quote other programs, which may name users and their files.
    summary = [{"check": result.check, "level": result.level, "message": result.message} for result in results]
    report_file.write(path, recorded, summary)
    return results


def _print_findings(findings: list[Finding]) -> None:
    from gpurun.cli.views import parts

    console = parts.console()
    wrapper = textwrap.TextWrapper(console.width - _LEVEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    line_break = "\n" + " " * _LEVEL_WIDTH
    for finding in findings:
        lines = wrapper.wrap(printable(f"{finding.check}: {finding.message}"))
        if finding.fix:
            lines += wrapper.wrap(printable(finding.fix))
        console.print(parts.cell(finding.level.ljust(_LEVEL_WIDTH), _COLOURS[finding.level]), end="")
        console.print(line_break.join(lines), soft_wrap=True)


def _print_logs(as_json: bool) -> None:
    from gpurun.doctor.logs import read_all

    logs = read_all()
    if as_json:
        print_json({"version": VERSION, "logs": [{"path": log.path, "lines": log.lines} for log in logs]})
    else:
        for log in logs:
            if log.lines:
                click.echo(f"==> {printable(log.path)} <==")
                click.echo("\n".join(log.lines))
    if not any(log.lines for log in logs):
        places = " or ".join(printable(log.path) for log in logs)
        say(f"the log is empty. Its entries would be in {places}.\nTo log more, run a command with GPURUN_DEBUG=1.")
