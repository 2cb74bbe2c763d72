"""The administrator's [hooks]."""

import json
import os
import sys
import time

import pytest
from enforced_site import ANN, BOB, MINORS
from harness import HOLD, OTHER_CONTEXT, is_alive, wait_until

A, B = 61001, 61002
NAME = "$(touch owned) `touch owned`; \x1b[2J"


def hooks(box, timeout="60s", folder=None, **scripts):
    """Each script runs in the work folder, after it has added its name and the job's id to the file `ran` there."""
    commands = {}
    for name, script in scripts.items():
        path = f"{folder or box.folder}/{name}"
        file = box.path(path) if folder else box.folder / name
        file.write_text(f'#!/bin/sh\ncd {box.work}\necho "$GPURUN_HOOK $GPURUN_JOB$GPURUN_GPU" >>ran\n{script}\n')
        file.chmod(0o755)
        commands[name] = [path]
    (box.work / "ran").touch()
    (box.work / "ran").chmod(0o666)
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (commands | {"timeout": timeout}).items())
    return box.drop_in("hooks.toml", f"[hooks]\n{keys}")


def ran(box):
    return (box.work / "ran").read_text().splitlines()


def until_ran(box, *lines):
    wait_until(lambda: ran(box) == list(lines), lines, lambda: ran(box))


def until(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"


def test_they_run_before_and_after_a_job_with_its_facts_as_variables(one):
    hooks(one, job_start="env >start.env", job_end="env >end.env")
    script = "echo job >>ran; gpurun true; exit 3"
    one.run("gpuctl", "wait", one.detach("-n", NAME, "sh", "-c", script, env={"SECRET": "1"}), status=3)
    one.run("gpurun", "--no-gpu", "true")
    one.run("gpurun", "--dry-run", "true")
    assert ran(one) == ["job_start 1", "job", "job_end 1"]
    end = dict(line.split("=", 1) for line in (one.work / "end.env").read_text().splitlines())
    assert (end["GPURUN_EXIT_STATUS"], end["GPURUN_END_CAUSE"], end["GPURUN_UUIDS"]) == (
        "3",
        "exited",
        one.gpus[0].uuid,
    )
    assert end["GPURUN_JOB_NAME"] == NAME.replace("\x1b", "\\x1b") and end["GPURUN_LOG"].endswith(".log")
    assert "SECRET" not in end and not (one.work / "owned").exists()


def test_a_failing_job_start_keeps_the_job_off_the_gpu_and_says_why(one):
    hooks(one, job_start="[ -e fixed ] || { echo checking; echo 'scratch is full' >&2; exit 4; }", job_end="")
    assert "job_start hook failed (exit 4): scratch is full." in one.refusal()
    record = one.record(1)
    assert (record["cause"], record["started"], record["uuids"]) == ("hook", None, [])
    assert "scratch is full" in record["outcome"]
    assert ran(one) == ["job_start 1", "job_end 1"] and "checking" in one.run("gpuctl", "doctor", "--log").stdout

    job = one.detach("--hold", "touch", "done")
    one.run("gpuctl", "release", job)
    assert "scratch is full" in one.run("gpuctl", "wait", job, status=125).stderr
    (one.work / "fixed").touch()
    one.run("gpuctl", "wait", one.run("gpuctl", "retry", job).stdout.strip())
    assert (one.work / "done").exists()


@pytest.mark.slow
def test_a_failing_job_start_holds_a_sweep_and_loses_no_line(one):
    hooks(one, job_start="[ -e fixed ]")
    sweep = one.detach("--grid", "n=1,2,3,4,5,6", "sh", "-c", "echo {n} >>lines")
    one.until_state(sweep, "held")
    (one.work / "fixed").touch()
    one.run("gpuctl", "release", sweep)
    one.run("gpuctl", "wait", sweep)
    assert sorted((one.work / "lines").read_text().split()) == list("123456")


def test_a_hook_is_killed_with_its_children_at_its_deadline(one):
    hooks(one, "1s", job_start="sleep 600 & echo $! >child; wait", job_end="yes")
    assert "job_start hook was killed at its deadline of 1s" in one.refusal()
    wait_until(lambda: not is_alive(int((one.work / "child").read_text())), "the hook's child to die")
    one.until_removed(1)
    assert one.states() == ["idle"]


def test_the_gpu_is_held_through_both_hooks_and_the_time_limit_begins_with_the_job(one):
    hooks(one, job_start=until("start"), job_end=until("end"))
    first = one.spawn("gpurun", "-t", "1h", *HOLD)
    one.until_said(first, "job_start hook is running")
    second = one.queue(**OTHER_CONTEXT)
    assert not first.has_output
    (one.work / "start").touch()
    first.started().finish()
    until_ran(one, "job_start 1", "job_end 1")
    during_hook = time.time()
    assert one.states(**OTHER_CONTEXT) == ["exclusive"] and not second.has_output
    (one.work / "end").touch()
    second.started()
    record = one.record(1)
    assert record["waited"] >= 0.5 and record["ended"] < during_hook


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_job_that_leaves_during_job_start_lets_it_finish_and_gets_job_end(one, how):
    hooks(one, job_start=f"{until('start')}; echo finished >>ran", job_end="")
    job = one.spawn("gpurun", "touch", "started")
    until_ran(one, "job_start 1")
    if how == "cancel":
        assert "before it started" in one.run("gpuctl", "cancel", 1).stderr
    else:
        job.kill()
    job.wait(60)
    assert one.states(**OTHER_CONTEXT) == ["exclusive"]
    (one.work / "start").touch()
    assert one.record(1)["started"] is None
    assert ran(one) == ["job_start 1", "finished", "job_end 1"] and not (one.work / "started").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-d"]])
def test_a_keeper_that_dies_during_job_start_does_not_let_the_job_skip_it(one, flags):
    hooks(one, job_start=f"{until('start')}; exit 1")
    one.spawn("gpurun", *flags, "touch", "started")
    until_ran(one, "job_start 1")
    one.kill_keeper(1)
    until_ran(one, "job_start 1", "job_start 1")
    (one.work / "start").touch()
    assert "hook failed" in one.record(1)["outcome"] and not (one.work / "started").exists()


@pytest.mark.slow
def test_a_job_that_is_taken_over_or_preempted_gets_both_hooks_for_each_run(one):
    hooks(one, job_start="", job_end="")
    job = one.detach("--preemptible", "sh", "-c", "echo run >>ran; exec sleep 600")
    until_ran(one, "job_start 1", "run")
    one.kill_keeper(job)
    one.until_state(job, "running")
    one.run("gpurun", "true")
    until_ran(one, "job_start 1", "run", "job_end 1", "job_start 2", "job_end 2", "job_start 1", "run")


@pytest.mark.slow
def test_a_preempted_job_that_is_held_during_job_end_is_not_lost(one):
    hooks(one, job_end=until("end"))
    job = one.detach("--preemptible", "sh", "-c", "echo run >>ran; [ -e end ] || exec sleep 600")
    until_ran(one, "run")
    other = one.spawn("gpurun", "-w", "true")
    until_ran(one, "run", "job_end 1")
    one.run("gpuctl", "hold", job)
    (one.work / "end").touch()
    assert other.wait(60) == 0
    one.until_state(job, "held")
    one.run("gpuctl", "release", job)
    one.run("gpuctl", "wait", job)
    assert ran(one).count("run") == 2


@pytest.mark.slow
def test_a_job_that_does_not_wait_still_waits_for_job_end_of_the_job_that_it_evicts(one):
    one.policy(grace="1s")
    hooks(one, job_end='[ "$GPURUN_JOB" != 1 ] || sleep 10')
    one.hold("--preemptible")
    assert one.mask() == "0"


@pytest.mark.slow
def test_a_keeper_that_dies_during_job_end_loses_neither_the_result_nor_the_gpu(two):
    hooks(two, job_end=until("end"))
    two.detach("sh", "-c", "exit 3")
    until_ran(two, "job_end 1")
    two.kill_keeper(1)
    two.run("gpuctl", "wait", 1, status=3)

    lives_on = two.spawn(sys.executable, "-c", "import gpurun\nwith gpurun.lease(): pass\ninput()")
    until_ran(two, "job_end 1", "job_end 2")
    two.kill_keeper(2)
    (two.work / "end").touch()
    two.until(lambda: two.states() == ["idle"] * 2, "the lease to be over")
    assert lives_on.poll() is None


@pytest.mark.slow
def test_the_time_of_a_hook_is_not_taken_from_the_budget(one):
    def left():
        return one.json("status")["limits"]["gpu_hours_left"] * 3600

    one.configure(f"[limits.{os.geteuid()}]\ngpu_hours_per_week = 1")
    hooks(one, job_start=until("start"), job_end=until("end"))
    one.spawn("gpurun", "true")
    until_ran(one, "job_start 1")
    assert left() == 3600
    (one.work / "start").touch()
    until_ran(one, "job_start 1", "job_end 1")
    meanwhile = left()
    (one.work / "end").touch()
    assert 3600 - one.record(1)["ran"] == pytest.approx(meanwhile, abs=0.01)


def test_under_the_guard_no_worker_gets_the_gpu_before_job_start_has_finished(one):
    hooks(one, job_start="sleep 1; echo prepared >>ran")
    guard = one.shell('eval "$(gpuctl shell-init bash --guard)"; printenv CUDA_INJECTION64_PATH').stdout.strip()
    worker = "ctypes.CDLL('libcuda.so.1').cuInit(0); os.system('echo works in $GPURUN_JOB >>ran'); os.read(0, 1)"
    code = f"import ctypes, os; os.fork(); os.fork(); {worker}"
    one.spawn(sys.executable, "-c", code, env={"CUDA_INJECTION64_PATH": guard})
    until_ran(one, "job_start 1", "prepared", *["works in 1"] * 4)


def test_gpu_fault_runs_once_for_each_fault_whoever_finds_it(two):
    def set_fault(action):
        two.gpus[1].recovery_action = action
        two.hardware.save()

    hooks(two, gpu_fault='echo "$GPURUN_FAULT" >fault')
    set_fault(1)
    assert two.mask() == "0"
    until_ran(two, "gpu_fault 1")
    two.until(lambda: (two.work / "fault").exists() and "reset" in (two.work / "fault").read_text(), "the fault's text")
    two.mask(**OTHER_CONTEXT)
    set_fault(0)
    two.states()
    two.gpus[0].lost = True
    set_fault(1)
    two.run("gpuctl", "metrics")
    two.until(lambda: sorted(ran(two)) == ["gpu_fault 0", "gpu_fault 1", "gpu_fault 1"], "both faults")


@pytest.mark.root
def test_in_cooperative_mode_they_run_as_the_owner_and_not_from_another_users_file(one):
    one.create_ledger()
    path = hooks(one, job_start="id -u >>ran")
    one.mask(uid=A)
    assert ran(one) == ["job_start 1", str(A)]
    os.chown(path, A, A)
    for uid in (B, None, A):
        one.mask("-w", uid=uid)
    assert ran(one)[2:] == ["job_start 4", str(A)]
    assert "is ignored for your jobs" in one.finding("hooks", "warning", uid=B)["message"]
    path.chmod(0o666)
    one.mask("-w", uid=A)
    assert len(ran(one)) == 4


@pytest.mark.root
@pytest.mark.slow
def test_in_enforced_mode_they_are_roots_and_the_job_cannot_open_the_gpu_before_them(site):
    hooks(site, folder="/etc/gpurun", job_start=f"id -u >>ran; {until('start')}", job_end="")
    job = site.spawn("gpurun", "--devices", "0", "-n", NAME, "openable", uid=ANN)
    until_ran(site, "job_start 1", "0")
    assert not list(site.cgroup("").rglob("gpurun-job-*"))
    (site.work / "start").touch()
    assert job.line() == str(MINORS[0])
    site.record(1)

    site.run("chown", BOB, "/etc/gpurun/job_start")
    assert f"was not run, because /etc/gpurun/job_start belongs to {BOB}" in site.refusal(uid=ANN)
    assert f"belongs to {BOB}" in site.finding("hooks", "problem", uid=ANN)["message"]
    assert "could become root" in site.install(status=125).stderr
    site.record(2)
    site.drop_in("hooks.toml", f'[hooks]\njob_start = ["/bin/sh", "{site.work}/openable"]')
    assert "can be written by anyone" in site.refusal(uid=ANN)
    assert ran(site) == ["job_start 1", "0", "job_end 1", "job_end 2"] and not (site.work / "owned").exists()


@pytest.mark.root
@pytest.mark.slow
def test_in_enforced_mode_job_end_can_drain_the_gpu_before_the_next_job_gets_it(site):
    hooks(site, folder="/etc/gpurun", job_end='gpuctl drain "$GPURUN_UUIDS" --reason "failed the check"')
    first = site.hold("--devices", "0", uid=ANN)
    second = site.queue("--devices", "0", uid=BOB)
    first.finish()
    site.until_removed(first.id)
    assert (site.states()[0], site.jobs()[second.id]["state"]) == ("drained", "waiting")


@pytest.mark.root
@pytest.mark.slow
def test_in_enforced_mode_a_job_outlives_its_agent_during_job_start_and_users_need_not_see_the_hook(site):
    site.path("/etc/gpurun/closed").mkdir(0o700)
    hooks(site, folder="/etc/gpurun/closed", job_start=until("start"), job_end="")
    site.run("gpuctl", "doctor", uid=ANN)
    job = site.spawn("gpurun", "-w", "--devices", "0", *HOLD, uid=ANN)
    site.until_said(job, "hook is running")
    (agent,) = (agent for agent in site.helpers("gpurun-agent") if agent.uids().real == ANN)
    site.signal(agent.pid, 9)
    wait_until(lambda: not is_alive(agent.pid), "the agent to die")
    (site.work / "start").touch()
    assert job.started().id == 2 and ran(site) == ["job_start 1", "job_end 1", "job_start 2"]
