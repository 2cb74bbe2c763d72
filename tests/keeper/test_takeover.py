"""A killed keeper costs a job nothing, once its owner has a keeper again."""

import signal
import socket
import sys

import pytest
from enforced_site import ANN, PYTHON
from harness import BRIEF_AGENT, HOLD, OTHER_CONTEXT, UNTIL_GO

API = "import gpurun\nwith gpurun.lease():\n    print(flush=True)\n    input()\nprint(flush=True)\ninput()"


def until_kept_by_another(box, job_id, keeper):
    box.until(lambda: box.ticket(job_id)["keeper"] != keeper, "a new keeper")


def test_the_next_launch_takes_over_the_time_limit_and_the_record(two):
    job = two.hold("-t", "3s")
    two.kill_keeper(job.id)
    assert two.mask() == "1"
    assert job.wait(60) == -signal.SIGTERM
    assert two.record(job.id)["cause"] == "time-limit"


def test_a_job_that_is_taken_over_can_be_extended_and_is_recorded_with_its_status(one):
    job = one.spawn("gpurun", "-t", "1h", "sh", "-c", "echo; cat; exit 4")
    job.line()
    keeper = one.ticket(1)["keeper"]
    one.kill_keeper(1)
    one.run("gpurun", "--dry-run", "-w", "true")
    until_kept_by_another(one, 1, keeper)
    one.run("gpuctl", "extend", 1, "1h")
    job.stdin.close()
    assert one.record(1)["outcome"] == "exit 4"


@pytest.mark.slow
def test_a_live_agent_of_another_login_takes_over_by_itself(two):
    two.hold(**OTHER_CONTEXT)
    job = two.hold("-t", "2s")
    two.kill_keeper(job.id)
    assert job.wait(60) == -signal.SIGTERM


@pytest.mark.slow
def test_a_job_that_was_being_ended_is_still_killed(two):
    two.policy(grace="3s")
    job = two.spawn("gpurun", "sh", "-c", "trap '' TERM; echo; exec cat")
    job.line()
    two.run("gpuctl", "cancel", 1)
    two.kill_keeper(1)
    two.run("gpurun", "true")
    assert (job.wait(60), two.record(1)["cause"]) == (-signal.SIGKILL, "cancelled")


def test_a_job_that_another_agent_has_taken_is_handed_back_to_its_supervisor(two):
    job_id = two.detach("sh", "-c", f"{UNTIL_GO}; exit 9")
    (supervisor,) = two.helpers("gpurun-detached")
    two.signal(supervisor.pid, signal.SIGSTOP)
    two.kill_keeper(job_id)
    other = two.ticket(two.hold(**OTHER_CONTEXT).id)["keeper"]
    two.until(lambda: two.ticket(job_id)["keeper"] == other, "the other agent to take it")
    two.signal(supervisor.pid, signal.SIGCONT)
    until_kept_by_another(two, job_id, other)
    (two.work / "go").touch()
    two.run("gpuctl", "wait", job_id, status=9)


def test_a_grant_that_was_written_but_not_sent_is_sent_by_the_next_keeper(one):
    code = "import os, gpurun.keeper.job as job; job.KeptJob.start = lambda *_: os._exit(1)"
    job = one.spawn("gpurun", *HOLD, env=one.patched(code)).started()
    assert (job.id, list(one.jobs()), one.jobs()[1]["state"]) == (1, [1], "running")


def test_a_waiter_keeps_its_terms_though_its_config_has_changed_meanwhile(two):
    config = two.home() / ".config/gpurun/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("[defaults]\ngpus = 2\n")
    holder, waiter = two.hold(), two.queue()
    config.write_text("[")
    two.kill_keeper(waiter.id)
    holder.finish()
    assert (waiter.started().id, waiter.mask) == (2, "0,1")


@pytest.mark.slow
def test_a_waiter_that_is_taken_over_is_not_told_that_the_driver_is_slow(one):
    code = "import gpurun.agent.start as start, gpurun.keeper.waiter as waiter\n"
    env = one.patched(code + "waiter.SLOW = 2; start.in_fresh_python = start.by_fork")
    one.hold(env=env)
    waiter = one.queue("--wait-timeout", "5s", env=env)
    said = waiter.said
    one.kill_keeper(waiter.id)
    assert waiter.wait(60) == 75 and "driver" not in waiter.said.removeprefix(said)


@pytest.mark.slow
def test_a_job_that_is_handed_over_and_not_taken_is_taken_back(one):
    job = one.hold("-t", "3s", env=one.patched(BRIEF_AGENT))
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(str(one.ledger / "1.sock"))
        control.sendall(b'{"verb": "hand-over"}\n')
        assert b"handed over" in control.recv(999)
    assert job.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize("mode", ["one", pytest.param("site", marks=pytest.mark.root)])
def test_a_lease_of_the_api_ends_with_its_block_though_its_keeper_was_killed(request, mode):
    box = request.getfixturevalue(mode)
    if mode == "site":
        program = box.spawn(PYTHON, "-c", API, uid=ANN, env={"PYTHONPATH": box.manifest["release"]}, bufsize=0)
    else:
        program = box.spawn(sys.executable, "-c", API, bufsize=0)
    program.line()
    box.kill_keeper(1)
    program.stdin.write(b"\n")
    program.line()
    assert (box.jobs(), box.record(1)["cause"], program.poll()) == ({}, "exited", None)
    assert "keeps its GPU" not in program.said


@pytest.mark.root
def test_in_enforced_mode_an_agents_launches_share_one_keeper_that_is_replaced_if_it_dies(site):
    jobs = [site.hold("-g", "2", "-t", "1h", uid=ANN), site.hold("-g", "2", uid=ANN), site.queue(uid=ANN)]
    (keeper,) = {site.ticket(job.id)["keeper"] for job in jobs}
    site.kill_keeper(1)
    for job in jobs:
        until_kept_by_another(site, job.id, keeper)
    site.run("gpuctl", "cancel", 1, uid=ANN)
    assert (jobs[0].wait(60), jobs[2].started().id) == (-signal.SIGTERM, 3)
    site.until_said(jobs[0], "ending job 1")


@pytest.mark.root
@pytest.mark.slow
def test_in_enforced_mode_killing_the_agent_escapes_no_time_limit_and_loses_no_place(site):
    holder = site.hold("-g", "all", "-t", "4s", uid=ANN)
    first, second = site.queue("-g", "all", uid=ANN), site.queue("-g", "all", uid=ANN)
    site.kill_agents()
    assert holder.wait(60) == -signal.SIGTERM
    assert first.started().id == 2 and not second.has_output
