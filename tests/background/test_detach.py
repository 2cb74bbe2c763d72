"""Detached jobs."""

import os
import signal
import sys

import pytest
from harness import UNTIL_GO, Terminal


def test_a_detached_job_keeps_the_callers_state_and_its_log_and_environment_are_private(one):
    holder = one.hold()
    script = 'echo "$SECRET $CUDA_VISIBLE_DEVICES"; pwd; umask; echo err >&2; cat; exit 7'
    job_id = one.detach("sh", "-c", script, env={"SECRET": "hunter2"}, umask=0o027)
    assert f"{job_id}.json" in one.ledger_files_with("$SECRET")
    assert one.ledger_files_with("hunter2") == []
    holder.finish()
    assert "exit 7" in one.run("gpuctl", "wait", job_id, status=7).stderr
    assert one.run("gpuctl", "logs", job_id).stdout == f"hunter2 0\n{one.work}\n0027\nerr\n"
    assert os.stat(one.record(job_id)["log"]).st_mode & 0o777 == 0o600


def test_it_survives_the_closing_of_its_terminal(one):
    holder = one.hold()
    terminal = Terminal(one, "bash", "--norc", "-i")
    terminal.type("gpurun -d -o out echo survived\n")
    terminal.expect("gpuctl logs -f 2")
    terminal.hang_up()
    terminal.process.wait(30)
    holder.finish()
    one.run("gpuctl", "wait", 2)
    assert (one.work / "out").read_text() == "survived\n"


def test_output_is_appended_and_a_log_that_cannot_be_written_fails_at_once(one):
    (one.work / "out").write_text("before\n")
    one.run("gpuctl", "wait", one.detach("-o", "out", "echo", "after"))
    assert (one.work / "out").read_text() == "before\nafter\n"
    assert "No such file or directory" in one.refusal("-d", "-o", "missing/out")
    assert "XDG_STATE_HOME" in one.refusal("-d", env={"HOME": "/dev/null"})
    assert "never be granted" in one.refusal("-d", "-o", "new", "-g", "2")
    assert not (one.work / "new").exists()


@pytest.mark.parametrize("flags", ["", "--each-line lines"])
def test_if_the_id_cannot_be_written_the_error_gives_it_and_the_job_stays_queued(one, flags):
    (one.work / "lines").write_text("ran\n")
    holder = one.hold()
    stderr = one.shell(f"gpurun -d {flags} touch ran >/dev/full", status=125).stderr
    assert "job 2 was submitted" in stderr
    assert "No space left on device" in stderr
    assert "Exception ignored" not in stderr
    assert 2 in one.jobs()
    holder.finish()
    one.run("gpuctl", "wait", 2)
    assert (one.work / "ran").exists()


@pytest.mark.parametrize("flags", ["", "--each-line lines"])
def test_with_stdout_closed_a_job_is_detached_without_an_error(one, flags):
    (one.work / "lines").write_text("ran\n")
    assert one.shell(f"gpurun -d {flags} touch ran >&-").stderr == ""
    one.run("gpuctl", "wait", 1)
    assert (one.work / "ran").exists()


def test_the_exit_status_is_recorded_even_if_the_keeper_is_killed(one):
    job_id = one.detach("sh", "-c", f"{UNTIL_GO}; exit 9")
    keeper = one.ticket(job_id)["keeper"]
    one.kill_keeper(job_id)
    one.until(lambda: one.ticket(job_id)["keeper"] != keeper, "a new keeper")
    one.refusal(status=75)
    (one.work / "go").touch()
    one.run("gpuctl", "wait", job_id, status=9)
    one.run("gpuctl", "wait", one.detach("sh", "-c", "kill -USR2 $$"), status=128 + signal.SIGUSR2)


def test_detaching_inside_a_job_queues_at_the_top_level_and_does_not_keep_that_job(one):
    inner = int(one.run("gpurun", "gpurun", "-d", "sleep", "600").stdout)
    one.until_state(inner, "running")
    assert (one.jobs()[inner]["parent"], one.record(1)["cause"]) == (None, "exited")


def test_after_waits_for_success_and_is_cancelled_by_failure(four):
    good, bad = four.detach("sh", "-c", UNTIL_GO), four.detach("sh", "-c", f"{UNTIL_GO}; exit 3")
    follower, doomed = (
        four.detach("--after", good, "touch", "ran"),
        four.detach("--after", f"{good},{bad}", "touch", "no"),
    )
    grandchild = four.detach("--after", doomed, "touch", "no")
    assert f"job {good} must succeed first" in four.jobs()[follower]["reason"]
    assert four.mask("-g", "2") == "2,3"  # They keep nothing from others.
    assert not (four.work / "ran").exists()
    (four.work / "go").touch()
    four.run("gpuctl", "wait", follower)
    assert (
        f"job {doomed} did not run, because job {bad} failed with exit 3."
        in four.run("gpuctl", "wait", doomed, status=125).stderr
    )
    assert four.record(grandchild)["cause"] == "dependency"
    assert not (four.work / "no").exists()
    assert four.mask("--after", good) == "0"
    assert "no such job" in four.refusal("-d", "--after", "999")


def test_a_preempted_detached_job_queues_again_under_its_id(one):
    job_id = one.detach("--preemptible", "sh", "-c", f"echo attempt; {UNTIL_GO}")
    waiting = one.spawn("gpuctl", "wait", job_id)
    one.until(lambda: one.run("gpuctl", "logs", job_id).stdout, "the first attempt")
    preemptor = one.hold()
    one.until_state(job_id, "waiting")
    (one.work / "go").touch()
    preemptor.finish()
    assert waiting.wait(60) == 0
    assert one.run("gpuctl", "logs", job_id).stdout.count("attempt") == 2
    attempts = [(job["cause"], job["requeued"]) for job in one.json("history")["jobs"] if job["id"] == job_id]
    assert attempts == [("preempted", True), ("exited", False)]


@pytest.mark.slow
def test_a_keeper_that_is_replaced_while_the_policy_is_broken_comes_back_when_it_is_fixed(one):
    running, waiter = one.detach("sleep", "600"), one.queue()
    one.configure("[")
    keepers = {job_id: one.ticket(job_id)["keeper"] for job_id in (running, waiter.id)}
    for job_id in keepers:
        one.kill_keeper(job_id)
    one.refusal()
    one.configure("")
    one.until(lambda: all(one.ticket(job_id)["keeper"] != pid for job_id, pid in keepers.items()), "new keepers")
    one.run("gpuctl", "cancel", running)
    assert waiter.started().id == 2


def test_what_a_background_python_job_prints_reaches_its_log_at_once_unless_the_caller_chose(two):
    words = (sys.executable, "-c", "import time; print('epoch 1'); time.sleep(600)")
    job_id = two.detach(*words)
    two.until(lambda: two.run("gpuctl", "logs", job_id).stdout == "epoch 1\n", "the line to be logged")
    show = ("sh", "-c", 'echo "[${PYTHONUNBUFFERED-unset}]"')
    assert two.run("gpurun", *show).stdout == "[unset]\n"
    assert two.run("gpurun", "--each-line", "-", *show, input="a").stdout == "[1] [1]\n"
    assert two.run("gpurun", "--each-line", "-", *show, input="a", env={"PYTHONUNBUFFERED": ""}).stdout == "[1] []\n"
