"""gpuctl cancel, extend, wait, logs and why."""

import json
import re
import signal

import pytest
from harness import HOLD, UNTIL_GO, is_alive

A, B = 61001, 61002


def test_cancel_ends_running_and_waiting_jobs_and_says_so_everywhere(one):
    running, waiting, detached = one.hold(), one.queue(), one.detach("touch", "ran")
    one.run("gpuctl", "cancel", running.id, waiting.id, detached)
    assert (running.wait(30), waiting.wait(30)) == (-signal.SIGTERM, 125)
    assert all("cancelled by" in job.said for job in (running, waiting))
    assert "cancelled by" in one.run("gpuctl", "wait", detached, status=125).stderr
    assert all(one.record(job_id)["ended_by_gpurun"] for job_id in (1, 2, 3))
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


@pytest.mark.parametrize("words", [["cancel", 1, 77], ["wait", 1, 77], ["logs", 77], ["why", 77], ["extend", 77, "1h"]])
def test_an_unknown_id_fails_at_once_and_touches_nothing(one, words):
    job = one.hold()
    assert "there is no job 77" in one.run("gpuctl", *words, status=125).stderr
    assert job.finish() == 0


@pytest.mark.root
def test_only_the_owner_or_root_may_cancel_or_extend(one):
    one.create_ledger()
    job = one.hold("-t", "1h", uid=A)
    for words in (["cancel", 1], ["extend", 1, "1h"]):
        assert "Only its owner or root" in one.run("gpuctl", *words, uid=B, status=125).stderr
    client = "import socket, sys; _, path, text = sys.argv; s = socket.socket(socket.AF_UNIX); s.connect(path); "
    client += "s.send(text.encode()); print(s.recv(999))"
    refusal = one.run("python3", "-c", client, one.ledger / "1.sock", json.dumps({"verb": "cancel"}), uid=B).stdout
    assert "not yours" in refusal  # The keeper asks the kernel, whatever the caller checked.
    one.run("gpuctl", "extend", 1, "1h", uid=A)
    one.run("gpuctl", "cancel", 1)
    assert job.wait(30) == -signal.SIGTERM


def test_logs_can_be_followed_until_the_job_ends(one):
    job_id = one.detach("sh", "-c", f"echo first; {UNTIL_GO}; echo last")
    follower = one.spawn("gpuctl", "logs", "-f", job_id)
    assert follower.line() == "first"
    (one.work / "go").touch()
    assert (follower.line(), follower.wait(30)) == ("last", 0)
    assert "has no log" in one.run("gpuctl", "logs", one.hold().id, status=125).stderr


def test_logs_says_why_it_has_nothing_to_print(one):
    failing = one.detach("--hold", "sh", "-c", "echo output; exit 3")
    dependent = one.detach("--after", failing, "true")
    follower = one.spawn("gpuctl", "logs", "-f", failing)
    one.until_said(follower, f"job {failing} is not running, because its owner has held it.")
    one.run("gpuctl", "release", failing)
    assert (follower.line(), follower.wait(60)) == ("output", 0)
    assert f"job {failing} failed with exit 3." in follower.said
    for flags in (["-f"], []):
        done = one.run("gpuctl", "logs", *flags, dependent)
        assert done.stdout == ""
        assert f"job {dependent} did not run, because job {failing} failed with exit 3." in done.stderr
    assert one.run("gpuctl", "logs", failing).stderr == ""


def test_extend_moves_the_limit_unless_that_delays_a_waiter_that_has_claimed_the_gpu(two):
    short, long = two.hold("-t", "10m"), two.hold("-t", "1h")
    two.run("gpuctl", "extend", long.id, "1h")
    assert two.jobs()[long.id]["time_limit"] == 7200
    wide = two.queue("-g", "2")
    assert f"job {wide.id}" in two.run("gpuctl", "extend", long.id, "1m", status=75).stderr
    assert "What fits: gpuctl extend 1 1h" in two.run("gpuctl", "extend", short.id, "3h", status=75).stderr
    two.run("gpuctl", "extend", short.id, "1h")
    assert "has not started" in two.run("gpuctl", "extend", wide.id, "1h", status=125).stderr


@pytest.mark.slow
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
    holder.stdin.close()  # Before Linux 6.15, the keeper can read the exit status only until the job is reaped.
    one.record(holder.id)
    assert "Job 1 succeeded." in one.run("gpuctl", "why", holder.id).stdout


def test_wait_does_not_call_it_success_when_a_job_exits_0_at_its_time_limit(one):
    job_id = one.detach("-t", "1s", "sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait")
    assert "time limit" in one.run("gpuctl", "wait", job_id, status=128 + signal.SIGTERM).stderr
