"""A researcher's terminal session, on the morning after a sweep."""

import re
import sys

import pytest
from harness import ROOT, Terminal

from gpurun.units import GIB


@pytest.mark.slow
def test_one_message_arrives_one_command_names_the_causes_and_one_runs_the_lines_again(two, inbox):
    for gpu in two.gpus:
        gpu.memory = 80 * GIB
    two.hardware.save()
    runs = [f"run{number}" for number in range(1, 41)]
    runs[6], runs[11], runs[29] = "large", "buggy", "slow"
    (two.work / "runs.txt").write_text("\n".join(runs))
    (two.work / "train.py").write_text((ROOT / "tests/support/programs/experiment.py").read_text())
    shell = Terminal(two, "bash", "--norc", columns=100, rows=50, env={"PS1": "$ ", "GPURUN_NOTIFY": inbox.url})

    def command(line):
        shell.type(f"clear; {line}; echo status $?.\n")
        two.until(lambda: re.search(r"status \d+\.\n\$$", shell.text), line)
        screen = shell.text
        shell.type("clear\n")
        two.until(lambda: shell.text == "$", "a clear screen")
        return screen

    command(f"gpurun -d -m 4G -t 8s --each-line runs.txt {sys.executable} train.py {{}}")
    two.until(lambda: inbox.messages, "the message")
    assert inbox.titles == ["sweep 1 has failed"]
    assert "37 of 40 lines done, 3 failed" in inbox.messages[0]["message"]

    screen = command("gpuctl show")
    causes = re.findall(r"Line (\d+) \(job \d+\): (.*)", screen)
    assert causes == [("7", "exit 1 (out of GPU memory)"), ("12", "exit 1"), ("30", "time limit of 8s")]
    assert "It needed at least 33G" in screen
    (retry,) = re.findall("gpuctl retry .*", screen)
    assert retry == "gpuctl retry 1 -m 37G -t 16s" and retry in inbox.messages[0]["message"]
    assert command("gpuctl history").count("train.py") == 4  # The three, and the sweep.

    (two.work / "fixed").touch()
    assert "runs again as job 42" in command(retry)
    assert "status 0." in command("gpuctl wait 42")
    two.until_no_tickets()
    again = two.json("history", "--sweep", 42)["jobs"]
    assert sorted(job["line"] for job in again) == [7, 12, 30]
    assert two.json("show", again[0]["id"])["options"] == ["-m", "37G", "-t", "16s"]
    two.until(lambda: len(inbox.messages) > 1 and not two.helpers("gpurun-hooks"), "the second message")
    assert inbox.titles == ["sweep 1 has failed", "sweep 42 has succeeded"]
