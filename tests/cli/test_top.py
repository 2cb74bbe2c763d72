"""The keys of gpuctl top, and what it shows of each job."""

import re
import sys

import pytest
from harness import CUDA_JOB, Terminal

DOWN, END, HOME, ESCAPE = "\x1b[B", "\x1b[F", "\x1b[H", "\x1b"
pytestmark = pytest.mark.slow


def selected(terminal):
    lines = terminal.text.splitlines()
    return next((line for row, line in enumerate(lines) if terminal.screen.buffer[row][0].reverse), "")


def select(box, terminal, keys, text):
    terminal.type(keys)
    box.until(lambda: text in selected(terminal), f"{text} to be selected")


def test_top_shows_each_gpus_user_and_each_jobs_pid_cpu_and_ram_with_its_children(two):
    child = f"{sys.executable} -c 'data = bytes(1) * (300 << 20)\nwhile True: pass'"
    job = two.spawn("gpurun", "-n", "spinner", "sh", "-c", f'{child} & exec "$@"', "sh", *CUDA_JOB, 2048, "busy")
    job.line()
    user, terminal = two.jobs()[1]["user"], Terminal(two, "gpuctl", "top", "-i", "0.5s")
    row = rf"1 {user} +0 +{job.pid} +\S+ +100% +2.1G +[1-9]\d+% +3\d\dM spinner"
    two.until(lambda: re.search(row, terminal.text), "the job's figures")
    assert re.search(rf"^0 +exclusive {user} .* 100% .* 2.1G/24G", terminal.text, re.MULTILINE)


def test_keys_show_details_and_the_log_hold_and_cancel_only_after_a_confirmation(one):
    one.detach("-n", "first", "sh", "-c", "seq 100; until [ -e go ]; do sleep 0.05; done; echo later; sleep 600")
    second = one.detach("-n", "second", "true")
    terminal = Terminal(one, "gpuctl", "top", "-i", "0.2s")
    terminal.expect("second")
    terminal.type("c")
    terminal.expect("Select a job first")
    select(one, terminal, DOWN, "first")
    terminal.type("\r")
    assert str(one.work) in terminal.expect("Job 1 is running.")
    terminal.type("l")
    assert "\n1\n" not in terminal.expect("\n100\n")
    (one.work / "go").touch()
    terminal.expect("100\nlater")
    terminal.type(HOME)
    terminal.expect("\n1\n2\n")

    select(one, terminal, "qj", "second")
    terminal.type("h")
    terminal.expect("Job 2 held")  # Each answer is awaited, or it could replace the message of a later key.
    terminal.expect("its owner has held it")
    terminal.type("h")
    terminal.expect("Job 2 released")
    one.until_state(second, "waiting")
    terminal.type("c")
    terminal.expect("Cancel job 2")
    terminal.type("\r")
    terminal.expect("Job 2 was not cancelled")
    assert second in one.jobs()
    terminal.type("cy")
    terminal.expect("Job 2 cancelled")
    assert one.record(second)["cause"] == "cancelled"
    one.until(lambda: "second" not in terminal.text, "the job to go")
    terminal.type("cy")  # The selection has gone with the job, and has not moved to the other.
    terminal.type("h")
    terminal.expect("Select a job first")
    assert one.jobs()[1]["state"] == "running"


def test_top_scrolls_through_more_gpus_and_jobs_than_fit(machine):
    box = machine(32)
    for number in range(3):
        box.detach("--hold", "-n", f"held-{number}", "true")
    terminal = Terminal(box, "gpuctl", "top")
    assert "held-0" not in terminal.expect("14 more below")
    select(box, terminal, END, "held-2")
    assert terminal.text.splitlines()[1].startswith("GPU") and "\n31 " in terminal.text
    select(box, terminal, HOME, "0   idle")
