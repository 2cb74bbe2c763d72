"""Closed or full standard streams, and exceptions that no code expected."""

import sys

import pytest

from gpurun import log
from gpurun.cli.completion import subcommands

BUFFERED = {"PYTHONUNBUFFERED": ""}  # Only buffered output can fail again when Python exits.
SLOW_LISTINGS = (
    *("status --json", "why 1", "why 1 --json", "logs 1", "history --json", "history --csv", "report --json"),
    *("report --csv", "config --json", "doctor --json", "shell-init bash", "--help", "--version"),
)
LISTINGS = [
    *(f"gpuctl {name}" for name in ("status", "history", "report", "config", "doctor", "metrics")),
    *(pytest.param(f"gpuctl {words}", marks=pytest.mark.slow) for words in SLOW_LISTINGS),
]


@pytest.fixture
def box(one):
    """A machine on which job 1 has ended and left some output."""
    one.run("gpuctl", "wait", one.detach("echo", "hello"))
    return one


@pytest.mark.parametrize("listing", LISTINGS)
def test_gpuctl_treats_a_closed_stdout_as_dev_null(box, listing):
    expected = box.shell(f"{listing} >/dev/null", status=None)
    closed = box.shell(f"{listing} >&-", status=expected.returncode)
    assert closed.stderr == expected.stderr


@pytest.mark.slow
def test_gpuctl_works_with_every_stream_closed(box):
    closed = "<&- >&- 2>&-"
    for command in ("status", "history --csv", "reserve -t 1h", "release", "drain 0"):
        box.shell(f"gpuctl {command} {closed}")
    assert box.states() == ["drained"]
    for command in ("top", "why 77", "nonsense"):
        box.shell(f"gpuctl {command} {closed}", status=125)
    box.shell(" && ".join(f"gpuctl {name} --help {closed}" for name, _ in subcommands()))


def test_messages_for_a_closed_stderr_do_not_reach_stdout(one):
    assert one.shell("gpuctl reserve -t 1h 2>&-").stdout == "1\n"


@pytest.mark.parametrize("line", [*LISTINGS, "gpurun --help", "gpurun --dry-run true"])
def test_a_full_stdout_is_reported_in_one_line(box, line):
    (message,) = box.shell(f"{line} >/dev/full", env=BUFFERED, status=125).stderr.splitlines()
    assert message.startswith(f"{line.split()[0]}: ")
    assert "cannot write the output: No space left on device" in message


def test_another_tools_name_for_a_command_does_not_suggest_its_opposite(one):
    for typed, meant in (("undrain", "resume"), ("unreserve", "release")):
        assert f"Did you mean {meant}?" in one.run("gpuctl", typed, "0", status=125).stderr


def test_a_full_stderr_gives_the_usual_status(one):
    one.shell("gpuctl drain 0 2>/dev/full", env=BUFFERED, status=125)


@pytest.mark.parametrize("program", ["gpurun", "gpuctl"])
def test_an_unexpected_exception_is_logged_and_called_a_bug(one, program):
    code = f"from gpurun.cli import common, entry; common.invoke = lambda *_: 1 / 0; entry.{program}()"
    # The message goes to stdout here, because the harness fails any command that reports a bug on stderr.
    done = one.run(
        "sh", "-c", '"$@" 2>&1', "sh", sys.executable, "-c", code, env={"XDG_STATE_HOME": str(one.work)}, status=125
    )
    assert done.stdout == f"{program}: internal error (ZeroDivisionError).\nThis is a bug in gpurun. {log.HINT}\n"
    logged = (one.work / "gpurun/gpurun.log").read_text()
    assert "Traceback" in logged
    assert "ZeroDivisionError" in logged
