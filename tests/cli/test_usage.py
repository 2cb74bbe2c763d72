"""Help, usage errors and the command lines that they suggest."""

import re
import shutil

import pytest

from gpurun import __version__
from gpurun.cli.completion import subcommands


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["-m", "10"], "gpurun -m 10G echo ran"),
        (["-w", "--time=30"], "gpurun -w -t 30m echo ran"),
        (["-t1:30"], "gpurun -t 1m30s echo ran\nOr: gpurun -t 1h30m echo ran"),
        (["-t", "30:00"], "could mean 30m, as in Slurm, or 30h"),
        (["-g", "0.5"], "gpurun -f 0.5 echo ran"),
        (["-wg", "0,1"], "gpurun -w --devices 0,1 echo ran"),
        (["-g", "0"], "gpurun --devices 0 echo ran"),
        (["-g", "0,1"], "gpurun --devices 0,1 echo ran"),
        (["-f", "25"], "gpurun -f 25% echo ran"),
        (["-x", "-f", "1/2"], "contradict"),
        (["-f", "1/2", "-m", "1G"], "contradict"),
        (["--no-wait", "--wait-timeout", "1s"], "means waiting"),
        (["--deadline", "24h"], "needs --time"),
        (["--deadline", "2001-01-01", "-t", "1h"], "in the past"),
        (["-o", "log"], "Add -d"),
        (["--wiat"], "--wait"),
        (["-n", "x" * 201], "longer than 200"),
        (["--ids", "\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_bad_usage_names_the_cause_and_the_fix(one, flags, says):
    assert says in one.refusal(*flags)


@pytest.mark.parametrize(
    "flags",
    [
        "-wg 0,1",
        "-qwg0-1",
        "-xg 1/2",
        "-g 50% -m 1G",
        "-wt 30:00 -m 10",
        "-t 0",
        "-t 0:00",
        "-g 1-0",
        "-t 2 hours",
        "-wm10 GB -q",
        "-m 0",
        "-n -t -t 5",
        "--gpus=0 -v --",
    ],
)
def test_a_suggested_command_line_works(two, flags):
    suggestions = re.findall(r"^(?:For example|Or): (.*)", two.refusal(*flags.split()), re.MULTILINE)
    assert suggestions
    assert [two.shell(line).stdout for line in suggestions] == ["ran\n"] * len(suggestions)


@pytest.mark.slow
def test_every_gpuctl_command_typed_after_gpurun_gets_its_hint(one):
    for name, _ in subcommands():
        done = one.run("gpurun", "--dry-run", name, "--help", status=None)
        assert f"gpuctl {name} --help" in done.stderr
        assert done.returncode == (0 if shutil.which(name, path=one.env["PATH"]) else 127)


def test_help_opens_with_examples_and_version_and_no_command(one):
    lines = one.run("gpurun", "--help").stdout.splitlines()
    assert (lines[2], max(map(len, lines)) <= 80) == ("Examples:", True)
    assert one.run("gpurun", "--version").stdout == f"gpurun {__version__}\n"
    assert "no command" in one.run("gpurun", "A=1", status=125).stderr
    assert "Did you mean status?" in one.run("gpuctl", "stats", status=125).stderr
    assert not one.ledger.exists()


@pytest.mark.parametrize(
    "line", ["--help", "words", "_word", "zzz", "_words", "_words --help", "_words nonsense", "_words jobs extra"]
)
def test_gpuctl_never_names_its_hidden_command(one, line):
    done = one.run("gpuctl", *line.split(), status=0 if line == "--help" else 125)
    assert "_words" not in done.stdout + done.stderr


def test_gpurun_does_not_point_to_the_hidden_command(one):
    assert "gpuctl" not in one.run("gpurun", "_words", "jobs", status=127).stderr
