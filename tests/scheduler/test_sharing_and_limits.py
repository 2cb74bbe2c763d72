"""Sharing, time limits, preemption, quotas and pools, with real processes."""

import signal
import sys

import pytest
from harness import CUDA_JOB, HOLD, is_alive

A, B, C = 61001, 61002, 61003
POOLS = """
[pools.debug]
gpus = [0]
mode = "shared"
max_time = "30m"
[pools.bench]
gpus = [1, 2]
mode = "exclusive"
allow = ["@7000", "61002"]
default = true
"""


@pytest.fixture
def shared(machine):
    def make(gpus):
        box = machine(gpus)
        box.create_ledger()
        return box

    return make


def test_a_whole_gpu_job_starts_once_the_thirds_that_were_running_have_ended(one):
    thirds = [one.hold("-f", "1/3") for _ in range(3)]
    whole, stream = one.queue(), []
    for third in thirds:
        stream.append(one.queue("-f", "1/3"))
        assert not whole.has_output
        third.finish()
    whole.started()
    assert not any(third.has_output for third in stream)
    whole.finish()
    assert [third.started().mask for third in stream] == ["0"] * 3


def test_seven_jobs_of_7g_run_three_at_a_time_on_24g(one):
    jobs = [one.spawn("gpurun", "-w", "-m", "7G", *HOLD) for _ in range(7)]
    while jobs:
        expected = ["running"] * min(len(jobs), 3) + ["waiting"] * (len(jobs) - 3)
        one.until(lambda want=expected: [job["state"] for job in one.jobs().values()] == want, "three to run")
        done = one.until(lambda: next((job for job in jobs if job.has_output), None), "a job to print")
        jobs.remove(done)
        assert done.finish() == 0


def test_bookings_are_packed_so_that_whole_gpus_stay_free(two):
    assert [two.hold(*flags).mask for flags in (["-f", "25%"], ["-m", "6G"], ["-f", "0.5"], [])] == ["0", "0", "0", "1"]


def test_memory_hints_never_replace_the_callers_own(one):
    def hints(*flags, **env):
        lines = one.run("gpurun", "-w", *flags, "env", env=env).stdout.splitlines()
        return dict(
            line.split("=") for line in lines if line.startswith(("XLA_", "TF_FORCE", "CUPY_", "GPURUN_MEM", "PYTORCH"))
        )

    assert hints("-s") == {}
    assert hints("-m", "6G") == {
        "GPURUN_MEMORY_FRACTION": "0.25",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": "25%",
    }
    own = hints("-f", "1/2", XLA_CLIENT_MEM_FRACTION="0.1", CUPY_GPU_MEMORY_LIMIT="5")
    assert (own["CUPY_GPU_MEMORY_LIMIT"], "XLA_PYTHON_CLIENT_MEM_FRACTION" in own) == ("5", False)
    assert hints("-f", "1/2", "gpurun", "-f", "1/4") == hints("-f", "1/4") == hints("-f", "1/4", "gpurun")
    assert "at most 6G" in one.refusal("-f", "1/4", "gpurun", "-f", "1/2")


def test_a_job_that_outgrows_its_booking_is_warned_once_and_counts_at_its_real_size(one):
    one.policy(idle_warn="1s")  # Samples come often.
    job = one.spawn("gpurun", "-m", "2G", *CUDA_JOB, 20 * 1024, "busy")
    one.until_said(job, "but booked 2G")
    one.refusal("-m", "8G", status=75)
    assert one.jobs()[1]["outgrown"]
    assert "booked 2G" in one.run("gpuctl").stdout
    assert job.said.count("booked") == 1


def test_a_job_that_strays_is_warned_and_counts_where_it_is(two):
    job = two.spawn("gpurun", "env", "CUDA_VISIBLE_DEVICES=1", *CUDA_JOB)
    two.until_said(job, "is using GPU 1, outside its lease")
    assert two.jobs()[1]["strayed"] == [1]
    assert "outside its lease" in two.refusal(status=75)


def test_a_request_kept_off_an_idle_gpu_is_told_which_limit_would_start_it(two):
    two.hold("-t", "1h")
    wide = two.queue("-g", "2")
    assert "should start within 1h" in wide.said
    suggestion = two.refusal("-t", "2h", status=75).splitlines()[-1].partition(": ")[2]
    assert suggestion == "gpurun -t 59m echo ran"
    assert two.shell(suggestion).stdout == "ran\n"


def test_a_job_that_ignores_term_is_gone_after_grace_with_its_children(one):
    one.policy(grace="1s")
    script = "trap '' TERM; setsid env -i sleep 600 & echo $!; gpurun sleep 600 & echo $!; while :; do sleep 1; done"
    job = one.spawn("gpurun", "-t", "2s", "bash", "-c", script)
    children = [int(job.line()), int(job.line())]
    assert job.wait(60) == -signal.SIGKILL
    record = one.record(1)
    assert not any(map(is_alive, children))
    assert (record["cause"], record["ran"] >= 3) == ("time-limit", True)
    assert "ending job 1: time limit of 2s" in job.said


@pytest.mark.slow
def test_a_job_is_warned_before_its_time_limit(one):
    job = one.hold("-t", "30s")  # The warning is due in the last tenth of the limit, and a late keeper skips it.
    assert job.wait(90) == -signal.SIGTERM
    assert job.said.index("will be ended in") < job.said.index("ending job 1: time limit of 30s")


def test_a_job_can_save_its_work_on_term_even_if_it_was_stopped(one):
    save = "import os, signal; signal.signal(15, lambda *_: exit(print('saved'))); os.kill(os.getpid(), signal.SIGSTOP)"
    done = one.run("gpurun", "-q", "-t", "2s", sys.executable, "-c", save)
    assert (done.stdout, done.stderr) == ("saved\n", "gpurun: ending job 1: time limit of 2s.\n")


def test_a_preemptible_job_uses_a_gap_and_gives_way_even_to_a_request_that_will_not_wait(two):
    holder, wide = two.hold(), two.queue("-g", "2")
    filler = two.hold("--preemptible")
    holder.finish()
    wide.started().finish()
    assert filler.wait(30) == -signal.SIGTERM
    assert f"preempted by job {wide.id}" in filler.said

    old, young = two.hold("--preemptible"), two.hold("--preemptible")
    assert two.mask() == young.mask
    assert (old.poll(), young.wait(30)) == (None, -signal.SIGTERM)


def test_an_idle_lease_is_marked_but_ended_only_while_somebody_waits_for_that_gpu(two):
    two.policy(idle_warn="2s", idle_reclaim="2s")
    busy = two.spawn("gpurun", *CUDA_JOB, 16, "busy")
    busy.line()
    idle = two.hold()
    two.until(lambda: two.ticket(idle.id).get("yields") == "idle", "idle_reclaim to pass")
    two.queue("--devices", "0")
    assert [job["idle"] for job in two.jobs().values()][:2] == [False, True]
    assert (idle.poll(), idle.said) == (None, "")
    assert two.mask("-w") == "1"
    assert "ending job 2: no GPU work" in idle.said
    assert (two.record(idle.id)["cause"], busy.poll()) == ("idle", None)


def test_without_idle_reclaim_an_idle_lease_is_only_told_that_others_wait(one):
    one.policy(idle_warn="1s")
    idle, waiter = one.hold(), one.queue()
    one.until_said(idle, "has done no GPU work")
    assert "idle for" in one.run("gpuctl").stdout
    assert (idle.poll(), waiter.has_output) == (None, False)


def test_quotas_hold_back_a_users_own_jobs(four):
    four.policy(max_gpus_per_user=2, max_jobs_per_user=2)
    assert "max_gpus_per_user" in four.refusal("-w", "-g", "3")
    first = four.hold()
    assert "may hold 2 GPUs" in four.refusal("-g", "2", status=75)
    four.hold("-f", "1/2")
    waiter = four.queue("-f", "1/2")
    assert "may run 2 jobs" in waiter.said
    first.finish()
    waiter.started()


def test_a_deadline_goes_ahead_and_one_that_is_missed_still_runs_marked_late(one):
    holder, plain = one.hold("-t", "1h"), one.queue("-t", "5h")
    urgent, hopeless = one.queue("-t", "1h", "--deadline", "3h"), one.queue("-t", "1h", "--deadline", "1s")
    assert list(one.jobs()) == [holder.id, urgent.id, plain.id, hopeless.id]
    one.until(lambda: one.jobs()[hopeless.id]["deadline"] < one.json("status")["time"], "the deadline to pass")
    holder.finish()
    for job in (urgent, plain, hopeless):
        job.started().finish()
    assert [one.record(job.id)["late"] for job in (urgent, hopeless)] == [False, True]


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("slow_keeper", [False, True])
def test_a_user_who_has_used_nothing_goes_before_one_with_a_backlog(shared, slow_keeper):
    box = shared(1)
    running, backlog = box.hold(uid=A), [box.queue(uid=A) for _ in range(3)]
    newcomer = box.queue(uid=B)
    if slow_keeper:  # The job's usage must count before its keeper has recorded it.
        box.signal(box.ticket(running.id)["keeper"], signal.SIGSTOP)
    running.finish()
    newcomer.started()
    assert not any(job.has_output for job in backlog)


@pytest.mark.root
def test_priority_high_is_for_those_listed_and_shares_weigh_usage(shared):
    box = shared(1)
    box.configure('[policy]\nhigh_priority = ["@7000"]\nshares = { "61002" = 1000000 }')
    assert "high_priority" in box.refusal("--priority", "high", uid=A)
    box.run("gpurun", "sleep", "0.1", uid=A)
    box.run("gpurun", "sleep", "1", uid=B)
    box.hold()
    low, light, heavy = box.queue("--priority", "low", uid=C), box.queue(uid=A), box.queue(uid=B)
    high = box.queue("--priority", "high", uid=61004, groups=[7000])
    assert list(box.jobs())[1:] == [high.id, heavy.id, light.id, low.id]


@pytest.mark.root
def test_pools_have_modes_access_lists_and_time_limits(shared):
    box = shared(3)
    box.configure(POOLS)
    guests = [box.hold(uid=A), box.hold(uid=A)]
    assert [(job["gpus"], job["mode"], job["time_limit"]) for job in box.jobs().values()] == [([0], "shared", 1800)] * 2
    assert box.mask(uid=B) == box.mask(uid=C, groups=[7000]) == "1"
    assert box.mask("-s", uid=B) == box.mask("--pool", "debug", uid=B) == "0"
    assert "open only to" in box.refusal("--pool", "bench", uid=A)
    assert "open only to" in box.refusal("--devices", "1", uid=A)
    assert "only shared jobs" in box.refusal("-x", uid=A)
    assert "at most 30m" in box.refusal("-t", "1h", uid=A)
    assert "Did you mean debug?" in box.refusal("--pool", "debgu", uid=A)
    assert "allows 30m in all" in box.run("gpuctl", "extend", guests[0].id, "1h", uid=A, status=75).stderr


def test_gpus_in_no_pool_are_open_to_all_and_come_first_where_no_pool_is_the_default(two):
    two.configure('[pools.debug]\ngpus = [0]\nmode = "shared"\nmax_time = "30m"')
    assert (two.mask(), two.mask("--pool", "debug"), two.mask("--devices", "0")) == ("1", "0", "0")
