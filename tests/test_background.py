"""Detached jobs, and acting on a job by its id."""

import json
import os
import re
import signal
import sys

import pytest
from harness import HOLD, Terminal, is_alive

A, B = 61001, 61002
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def test_a_detached_job_keeps_the_callers_state_and_its_log_and_environment_are_private(one):
    holder = one.hold()
    script = 'echo "$SECRET $CUDA_VISIBLE_DEVICES"; pwd; umask; echo err >&2; cat; exit 7'
    number = one.detach("sh", "-c", script, env={"SECRET": "hunter2"}, umask=0o027)
    assert not [path for path in one.ledger.iterdir() if path.is_file() and b"hunter2" in path.read_bytes()]
    holder.finish()
    assert "exit 7" in one.run("gpuctl", "wait", number, status=7).stderr
    assert one.run("gpuctl", "logs", number).stdout == f"hunter2 0\n{one.work}\n0027\nerr\n"
    assert os.stat(one.record(number)["log"]).st_mode & 0o777 == 0o600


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


def test_the_exit_status_is_recorded_even_if_the_keeper_is_killed(one):
    number = one.detach("sh", "-c", f"{UNTIL_GO}; exit 9")
    keeper = one.ticket(number)["keeper"]
    one.kill_keeper(number)
    one.until(lambda: one.ticket(number)["keeper"] != keeper, "a new keeper")
    one.refusal(status=75)
    (one.work / "go").touch()
    one.run("gpuctl", "wait", number, status=9)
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
    assert f"job {bad} did not succeed (exit 3)" in four.run("gpuctl", "wait", doomed, status=125).stderr
    assert four.record(grandchild)["cause"] == "dependency"
    assert not (four.work / "no").exists()
    assert four.mask("--after", good) == "0"
    assert "no such job" in four.refusal("-d", "--after", "999")


def test_a_preempted_detached_job_queues_again_under_its_id(one):
    number = one.detach("--preemptible", "sh", "-c", f"echo attempt; {UNTIL_GO}")
    waiting = one.spawn("gpuctl", "wait", number)
    one.until(lambda: one.run("gpuctl", "logs", number).stdout, "the first attempt")
    bully = one.hold()
    one.until_state(number, "waiting")
    (one.work / "go").touch()
    bully.finish()
    assert waiting.wait(60) == 0
    assert one.run("gpuctl", "logs", number).stdout.count("attempt") == 2
    attempts = [(job["cause"], job["requeued"]) for job in one.json("history")["jobs"] if job["id"] == number]
    assert attempts == [("preempted", True), ("exited", False)]


def test_jobs_that_a_reboot_took_are_in_the_history_as_lost_with_their_commands(one):
    numbers = [one.detach("sleep", "600"), one.detach("echo", "queued")]
    one.power_cut()
    for _ in ("before anybody has tidied up", "and after"):
        lost = [
            (job["id"], job["outcome"], job["command"]) for job in one.json("history")["jobs"] if job["id"] in numbers
        ]
        assert sorted(lost) == [
            (1, "lost: the machine went down", "sleep 600"),
            (2, "lost: the machine went down", "echo queued"),
        ]
        assert one.mask() == "0"
    one.run("gpuctl", "wait", 1, status=125)


def test_cancel_ends_running_and_waiting_jobs_and_says_so_everywhere(one):
    running, waiting, detached = one.hold(), one.queue(), one.detach("touch", "ran")
    one.run("gpuctl", "cancel", running.id, waiting.id, detached)
    assert (running.wait(30), waiting.wait(30)) == (-signal.SIGTERM, 125)
    assert all("cancelled by" in job.said for job in (running, waiting))
    assert "cancelled by" in one.run("gpuctl", "wait", detached, status=125).stderr
    assert all(one.record(number)["ended_by_gpurun"] for number in (1, 2, 3))
    assert "already ended" in one.run("gpuctl", "cancel", running.id).stderr
    assert not (one.work / "ran").exists()


def test_an_orphan_can_be_cancelled(one):
    one.policy(grace="0.5s")
    job = one.spawn("gpurun", "sh", "-c", "trap '' TERM; echo; exec cat")
    job.line()
    one.kill_keeper(1)
    one.run("gpuctl", "cancel", 1)
    assert not is_alive(job.pid)
    assert one.record(1)["cause"] == "cancelled"


@pytest.mark.parametrize("words", [["cancel", 1], ["wait", 1], ["logs"], ["why"], ["extend"]])
def test_an_unknown_id_fails_at_once_and_touches_nothing(one, words):
    job = one.hold()
    assert "there is no job 77" in one.run("gpuctl", *words, 77, *["1h"] * (words == ["extend"]), status=125).stderr
    assert job.finish() == 0


@pytest.mark.root
def test_only_the_owner_or_root_may_cancel_or_extend(one):
    one.run("gpuctl")
    job = one.hold("-t", "1h", uid=A)
    for words in (["cancel", 1], ["extend", 1, "1h"]):
        assert "Only its owner or root" in one.run("gpuctl", *words, uid=B, status=125).stderr
    knock = "import socket, sys; _, path, text = sys.argv; s = socket.socket(socket.AF_UNIX); s.connect(path); "
    knock += "s.send(text.encode()); print(s.recv(999))"
    refusal = one.run("python3", "-c", knock, one.ledger / "1.sock", json.dumps({"verb": "cancel"}), uid=B).stdout
    assert "not yours" in refusal  # The keeper asks the kernel, whatever the caller checked.
    one.run("gpuctl", "extend", 1, "1h", uid=A)
    one.run("gpuctl", "cancel", 1)
    assert job.wait(30) == -signal.SIGTERM


def test_logs_can_be_followed_until_the_job_ends(one):
    number = one.detach("sh", "-c", f"echo first; {UNTIL_GO}; echo last")
    follower = one.spawn("gpuctl", "logs", "-f", number)
    assert follower.line() == "first"
    (one.work / "go").touch()
    assert (follower.line(), follower.wait(30)) == ("last", 0)
    assert "has no log" in one.run("gpuctl", "logs", one.hold().id, status=125).stderr


def test_extend_moves_the_limit_unless_that_delays_the_waiter_that_is_drained_for(two):
    short, long = two.hold("-t", "10m"), two.hold("-t", "1h")
    two.run("gpuctl", "extend", long.id, "1h")
    assert two.jobs()[long.id]["time_limit"] == 7200
    wide = two.queue("-g", "2")
    assert f"job {wide.id}" in two.run("gpuctl", "extend", long.id, "1m", status=75).stderr
    assert "What fits: gpuctl extend 1 1h" in two.run("gpuctl", "extend", short.id, "3h", status=75).stderr
    two.run("gpuctl", "extend", short.id, "1h")
    assert "has not started" in two.run("gpuctl", "extend", wide.id, "1h", status=125).stderr


def test_an_extended_job_is_ended_at_its_new_limit(one):
    job = one.spawn("gpurun", "-t", "5s", *HOLD).started()
    one.run("gpuctl", "extend", job.id, "1s")
    assert "time limit of 6s" in one.run("gpuctl", "wait", job.id, status=None).stderr
    assert one.record(job.id)["ran"] >= 6


def test_why_says_what_behind_whom_and_until_when(one):
    holder, first, second = one.hold("-t", "1h", "-n", "resnet"), one.queue("-t", "1h"), one.queue()
    said = one.run("gpuctl", "why", second.id).stdout
    for pattern in ("2nd in line", "no GPU is free", '"resnet"', rf"Ahead of it: {first.id} \(", "within 2h"):
        assert re.search(pattern, said), said
    assert [each["id"] for each in one.json("why", second.id)["ahead"]] == [first.id]
    assert "running on GPU 0" in one.run("gpuctl", "why", holder.id).stdout
    holder.finish()
    one.record(holder.id)
    assert "has ended" in one.run("gpuctl", "why", holder.id).stdout


def test_wait_does_not_call_it_success_when_a_job_exits_0_at_its_time_limit(one):
    number = one.detach("-t", "1s", "sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait")
    assert "time limit" in one.run("gpuctl", "wait", number, status=128 + signal.SIGTERM).stderr


def test_a_keeper_that_is_replaced_while_the_policy_is_broken_comes_back_when_it_is_mended(one):
    running, waiter = one.detach("sleep", "600"), one.queue()
    one.configure("[")
    keepers = {number: one.ticket(number)["keeper"] for number in (running, waiter.id)}
    for number in keepers:
        one.kill_keeper(number)
    one.refusal()
    one.configure("")
    one.until(lambda: all(one.ticket(number)["keeper"] != pid for number, pid in keepers.items()), "new keepers")
    one.run("gpuctl", "cancel", running)
    assert waiter.started().id == 2


def test_what_a_background_python_job_prints_reaches_its_log_at_once_unless_the_caller_chose(two):
    words = (sys.executable, "-c", "import time; print('epoch 1'); time.sleep(600)")
    number = two.detach(*words)
    two.until(lambda: two.run("gpuctl", "logs", number).stdout == "epoch 1\n", "the line to be logged")
    show = ("sh", "-c", 'echo "[${PYTHONUNBUFFERED-unset}]"')
    assert two.run("gpurun", *show).stdout == "[unset]\n"
    assert two.run("gpurun", "--each-line", "-", *show, input="a").stdout == "[1] [1]\n"
    assert two.run("gpurun", "--each-line", "-", *show, input="a", env={"PYTHONUNBUFFERED": ""}).stdout == "[1] []\n"
