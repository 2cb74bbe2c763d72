"""Which processes are the job, and what happens when any of ours is killed."""

import os
import random
import resource
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
from harness import CUDA_JOB, HOLD, UNTIL_GO, Terminal, is_alive

# Each leaves one worker behind, and prints its pid. The worker has no descriptor of the job's.
_LEAVE = "import os, resource, subprocess as s; p = s.Popen(['/bin/sleep', '600'], stdout=s.DEVNULL, {}); print(p.pid)"
_UNMARK = "preexec_fn=lambda: resource.setrlimit(10, (-1, -1))"
BY_GROUP = (sys.executable, "-c", _LEAVE.format(_UNMARK))
BY_MARK = (sys.executable, "-c", _LEAVE.format("start_new_session=True, env={}"))
BY_DESCENT = (sys.executable, "-uc", _LEAVE.format(f"start_new_session=True, {_UNMARK}") + "; input()")


def test_a_killed_holder_or_waiter_leaves_nothing_behind(one):
    holder, doomed, waiter = one.hold(), one.queue(), one.queue()
    doomed.kill()
    holder.kill()
    waiter.started().finish()
    one.until(lambda: not list(one.ledger.glob("[0-9]*")), "every ticket to go")
    assert len(one.history()) == 3


@pytest.mark.parametrize("keeper_dies", [False, True])
@pytest.mark.parametrize("job", [BY_GROUP, BY_MARK], ids=["group", "mark"])
def test_the_lease_lasts_until_the_last_process_ends(one, job, keeper_dies):
    process = one.spawn("gpurun", *job)
    worker = int(process.line())
    assert process.wait(30) == 0
    one.until_state(1, "lingering")
    if keeper_dies:
        one.kill_keeper(1)
        one.until_state(1, "orphaned")
    one.refusal(status=75)
    waiter = one.queue()
    one.signal(worker, signal.SIGKILL)
    waiter.started()


def test_a_descendant_is_remembered_after_it_loses_its_mark_and_group(one):
    process = one.spawn("gpurun", *BY_DESCENT)
    worker = int(process.line())
    one.until(lambda: one.ticket(1)["job"].get("members"), "the keeper to see the worker")
    process.kill()
    one.kill_keeper(1)
    one.refusal(status=75)
    one.signal(worker, signal.SIGKILL)
    one.until(lambda: one.states() == ["idle"], "the release")


def test_the_rest_of_a_pipeline_is_not_the_job(one):
    terminal = Terminal(one, "bash", "--norc", "-i")
    terminal.type("gpurun sh -c 'echo go; sleep 1' | { read x; echo ${x}t; sleep 600; }\n")
    terminal.expect("got")
    assert one.record(1)["cause"] == "exited"


def test_an_orphan_holds_its_gpu_while_it_lives_and_ends_up_in_the_history(one):
    holder = one.hold()
    one.kill_keeper(1)
    assert (one.states(), one.jobs()[1]["state"]) == (["exclusive"], "orphaned")
    holder.finish()
    assert one.mask() == "0"
    assert one.record(1)["cause"] == "lost"
    assert not list(one.ledger.glob("1.*"))


def test_a_lease_whose_job_is_gone_is_over_even_if_its_keeper_is_stopped(one):
    holder = one.hold()
    one.until_state(1, "running")
    one.signal(one.ticket(1)["keeper"], signal.SIGSTOP)
    holder.finish()
    assert one.mask() == "0"


def test_the_keeper_looks_like_neither_python_nor_the_job_and_keeps_nothing_busy(one):
    with (one.work / "file").open("w") as file:
        one.hold(pass_fds=[file.fileno()], env={"RUNNER_TRACKING_ID": "github_1"})
    keeper = psutil.Process(one.ticket(1)["keeper"])
    assert (keeper.name(), keeper.cmdline()[0], keeper.cwd()) == ("gpurun-agent", "gpurun-agent", "/")
    assert str(one.work / "file") not in [each.path for each in keeper.open_files()]
    with open(f"/proc/{keeper.pid}/environ", "rb") as environment:
        assert b"RUNNER_TRACKING_ID" not in environment.read()


def test_the_reader_of_a_gpuctl_that_a_job_ran_is_not_a_leftover_of_that_job(one):
    (one.work / "sitecustomize.py").write_text(
        "import time\nfrom gpurun.ledger import readings\nreadings.publish = lambda *_: time.sleep(600)\n"
    )
    one.run("gpurun", "env", f"PYTHONPATH={one.work}", "gpuctl", "status")
    one.until_removed(1)
    assert [reader for reader in one.helpers("gpurun-reader") if reader.ppid() == os.getpid()]


def test_kill_leftovers_ends_the_rest_of_the_job(one):
    worker = int(one.run("gpurun", "--kill-leftovers", *BY_GROUP).stdout)
    one.record(1)
    assert not is_alive(worker)


def daemonize(box, flags, script, *words):
    """Start a job that runs `script` as a daemon, while its keeper is not looking. A file `end` ends it."""
    daemon = (
        'exec 7<&0; echo; read; (setsid sh -c "$0" - "$@" <&7 &); echo >&2 loose; until [ -e end ]; do sleep 0.05; done'
    )
    job = box.spawn("gpurun", *flags, "bash", "-c", daemon, script, *words)
    job.line()
    box.until_state(1, "running")
    keeper = box.ticket(1)["keeper"]
    box.signal(keeper, signal.SIGSTOP)
    os.write(job.stdin.fileno(), b"\n")
    box.until_said(job, "loose")
    box.signal(keeper, signal.SIGCONT)
    return job


def test_a_process_known_only_by_its_mark_is_never_signalled_unless_it_uses_the_gpu(one):
    job = daemonize(one, ["--kill-leftovers"], 'echo $$; "$@"; exec sleep 600', *CUDA_JOB)
    innocent, user = int(job.line()), int(job.line().split()[0])
    (one.work / "end").touch()
    one.until(lambda: not is_alive(user), "the GPU's user to be ended")
    assert is_alive(innocent)


def test_leftovers_lose_the_gpu_after_linger_but_only_to_somebody(one):
    one.policy(linger="1s")
    worker = int(one.spawn("gpurun", *BY_MARK).line())
    one.until(lambda: one.ticket(1).get("yields") == "linger", "linger to pass")
    assert one.states() == ["exclusive"]
    assert one.mask() == "0"
    assert is_alive(worker)
    assert one.record(1)["cause"] == "exited"


def test_leftovers_that_use_the_gpu_keep_it(one):
    one.policy(linger="0s")
    job = one.spawn("gpurun", "bash", "-c", 'exec 7<&0; ("$@" <&7 &) | head -1', "-", *CUDA_JOB)
    job.line()
    one.until_state(1, "lingering")
    one.refusal("--wait-timeout", "3s", status=75)
    waiter = one.queue()
    job.finish()
    waiter.started()


def test_nested_calls_divide_their_parents_gpus(four):
    four.hold("--devices", "0")
    inner = "gpurun -w sh -c 'flock -n $GPURUN_UUIDS sleep 0.3 && echo $CUDA_VISIBLE_DEVICES'"
    masks = four.run("gpurun", "-g", "2", "bash", "-c", f"for _ in 1 2 3 4 5 6; do {inner} & done; wait").stdout.split()
    assert len(masks) == 6
    assert set(masks) == {"1", "2"}
    four.until_removed(2)
    assert four.mask("gpurun", "gpurun") == "1"
    assert "inside" in four.refusal("gpurun", "-g", "2")


def test_a_nested_call_does_not_wait_for_its_parents_own_use_or_behind_the_queue(one):
    parent = one.spawn("gpurun", "bash", "-c", 'sleep 600 | "$@" & read; gpurun echo inner', "-", *CUDA_JOB)
    parent.line()
    one.queue()
    parent.stdin.write(b"\n")
    parent.stdin.flush()
    assert parent.line() == "inner"


def test_a_nested_job_keeps_its_parents_lease(one):
    start = f"import subprocess as s; s.Popen({['gpurun', *HOLD]}, start_new_session=True); input()"
    parent = one.spawn("gpurun", sys.executable, "-c", start).started()
    assert one.jobs()[parent.id]["parent"] == 1
    parent.kill()
    one.until_state(1, "lingering")
    one.refusal(status=75)
    parent.stdin.close()
    one.record(1)


def test_a_mask_inherited_from_an_ended_lease_is_ignored(two):
    saved = two.run("gpurun", "env", "-0").stdout
    env = dict(entry.split("=", 1) for entry in saved.split("\0") if entry)
    assert two.hold().mask == "0"
    assert two.mask(env=env) == "1"


def test_it_works_on_a_python_that_was_built_against_an_old_c_library(one):
    names = "time.CLOCK_BOOTTIME fcntl.F_OFD_GETLK fcntl.F_OFD_SETLK os.O_PATH resource.prlimit os.pidfd_open"
    lines = (f"vars(__import__('{name.split('.')[0]}')).pop('{name.split('.')[1]}', 0)\n" for name in names.split())
    (one.work / "sitecustomize.py").write_text("".join(lines))
    one.env["PYTHONPATH"] = str(one.work)
    holder, waiter = one.hold(), one.queue()
    assert "anon_inode:[pidfd]" in one.shell(f"ls -l /proc/{one.ticket(holder.id)['keeper']}/fd").stdout
    one.run("gpuctl", "cancel", holder.id)
    assert (holder.wait(60), waiter.started().finish()) == (-signal.SIGTERM, 0)


def test_it_works_without_marks_or_pidfds(one):
    (one.work / "sitecustomize.py").write_text("import gpurun.host.linux as linux; linux._SYS_PIDFD_OPEN = 9999")
    old = {"env": {"PYTHONPATH": str(one.work)}, "preexec_fn": lambda: resource.setrlimit(10, (100, 100))}
    holder, waiter = one.hold(**old), one.queue(**old)
    holder.finish()
    waiter.started().finish()
    assert one.mask("gpurun", **old) == "0"


@pytest.mark.slow
def test_killing_anything_at_any_moment_neither_frees_a_gpu_in_use_nor_leaks_one(two):
    dice = random.Random(1)
    job = 'exec 9>"$GPURUN_UUIDS"; flock -n 9; [ $? != 1 ] || touch collision; touch ran.$$; exec sleep 0.2'
    jobs = []
    while len(jobs) < 50 or len(list(two.work.glob("ran.*"))) < 5:  # On a slow machine, most die before they run.
        jobs.append(two.spawn("gpurun", "-w", "sh", "-c", job))
        time.sleep(dice.uniform(0, 0.25))  # Not a wait: it picks the moment.
        victims = [child for child in psutil.Process().children(recursive=True) if is_alive(child.pid)]
        if victims:  # Every job may have ended already.
            with suppress(psutil.NoSuchProcess):
                dice.choice(victims).kill()
    assert {job.wait(120) for job in jobs} <= {0, -9, 125}
    assert not (two.work / "collision").exists()
    two.until(lambda: two.states() == ["idle", "idle"], "every lease to end")
    assert two.mask("-g", "2") == "0,1"


def test_a_worker_that_escaped_a_cancel_keeps_the_gpu_through_grace_and_is_killed_if_it_uses_it(one):
    one.policy(grace="5s")
    job = daemonize(one, [], f'{UNTIL_GO}; exec "$@"', *CUDA_JOB)
    one.run("gpuctl", "cancel", 1)
    assert job.wait(30) == -signal.SIGTERM
    (one.work / "go").touch()
    worker = int(job.line().split()[0])
    one.hold("-w")
    assert not is_alive(worker)


def test_a_job_started_from_a_server_that_an_old_job_left_is_not_ended_with_that_job(one):
    one.policy(grace="0.5s")
    inner = daemonize(one, [], 'gpurun "$@"', *HOLD).started()
    one.run("gpuctl", "cancel", 1)
    one.record(1)
    assert one.jobs()[inner.id]["state"] == "running"
    one.refusal(status=75)


@pytest.mark.root
@pytest.mark.slow
def test_a_keeper_that_cannot_fork_still_keeps_the_time_limit(one):
    one.create_ledger()
    job = one.hold("-t", "4s", uid=61009)
    one.run("prlimit", "--pid", one.ticket(1)["keeper"], "--nproc=1", uid=61009)
    assert job.wait(30) == -signal.SIGTERM
