"""--signal and --requeue."""

import signal
import time

import pytest

# It says which signals it gets, and exits at none of them.
LISTEN = 'trap "echo USR1" USR1; trap "echo TERM" TERM; echo "$GPURUN_JOB"; while :; do sleep 0.05; done 2>/dev/null'


def listener(box, *flags):
    job = box.spawn("gpurun", *flags, "sh", "-c", LISTEN)
    job.id = int(job.line())
    return job


def test_the_signal_comes_before_the_time_limit_and_the_kill_after_it(one):
    one.policy(grace="0.5s")
    job = listener(one, "-t", "3s", "--signal", "USR1@2s")
    assert job.line() == "USR1"
    signalled = time.time()
    assert job.wait(60) == -signal.SIGKILL and job.stdout.read() == b""
    record = one.record(job.id)
    assert record["cause"] == "time-limit" and record["ran"] >= 3.4 and signalled - record["started"] >= 0.9


def test_an_evicted_job_gets_the_time_that_it_asks_for_up_to_max_grace(one):
    one.policy(grace="0.1s", max_grace="2s")
    job = listener(one, "--preemptible", "--signal", "SIGUSR1@1h")
    asked = time.time()
    one.hold()
    assert job.line() == "USR1" and job.wait(60) == -signal.SIGKILL
    assert one.record(job.id)["ended"] - asked >= 2


def test_a_job_that_has_had_its_signal_can_still_be_evicted_but_not_extended(one):
    one.policy(grace="0.1s", max_grace="0.5s")
    job = listener(one, "--preemptible", "-t", "3601s", "--signal", "USR1@1h")
    assert job.line() == "USR1"
    one.run("gpuctl", "extend", job.id, "1h", status=125)
    one.hold()
    assert job.wait(60) == -signal.SIGKILL and job.stdout.read() == b""


def test_a_cancel_sends_term_and_does_not_wait_for_the_limit(one):
    one.policy(grace="0.5s")
    job = listener(one, "-t", "3601s", "--signal", "USR1@1h")
    assert job.line() == "USR1"
    one.run("gpuctl", "cancel", job.id)
    assert job.line() == "TERM" and job.wait(60) == -signal.SIGKILL


@pytest.mark.parametrize("sweep", [(), ("--grid", "x=1")])
def test_a_requeued_job_lets_others_in_and_runs_until_it_finishes(one, sweep):
    script = 'trap "exit 0" USR1; echo "run $GPURUN_ATTEMPT" >> order; [ $GPURUN_ATTEMPT = 3 ] || sleep 1000'
    flags = ("-t", "1h", "--signal", "USR1@3599s", "--requeue")
    job_id = one.detach(*flags, *sweep, "sh", "-c", script, *(["{x}"] if sweep else []))
    one.run("gpuctl", "wait", job_id)
    assert (one.work / "order").read_text().split("\n") == ["run 1", "run 2", "run 3", ""]
    runs = [row for row in one.json("history")["jobs"] if row["labels"]]
    assert [(row["cause"], row["requeued"]) for row in runs] == [("time-limit", True)] * 2 + [("exited", False)]


def test_a_cancelled_job_is_not_requeued(one):
    job_id = one.detach("-t", "1h", "--requeue", "sleep", 1000)
    one.until_state(job_id, "running")
    assert one.json("show", job_id)["options"] == ["-t", "1h", "--requeue"]
    one.run("gpuctl", "cancel", job_id)
    one.run("gpuctl", "wait", job_id, status=143)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--signal USR1@120", "--signal USR1@120s"),
        ("--signal KILL", "one of HUP"),
        ("--signal B:USR1@2m", "--signal USR1@2m"),
        ("--signal USR1@", "--signal USR1@2m"),
        ("--signal USR1@2m -t 1m", "a longer -t"),
        ("--requeue", "Add -d"),
    ],
)
def test_mistakes_are_refused_with_the_fix(one, flags, advice):
    assert advice in one.refusal(*flags.split())


def test_slurm_gets_both(one):
    shown = one.run("gpurun", "--slurm", "--dry-run", "-d", "--signal", "10@2m", "--requeue", "true").stdout.split()
    assert {"--signal=USR1@120", "--requeue", "--open-mode=append"} <= set(shown)


@pytest.mark.parametrize("saving", ["(sleep 1; touch saved) & exit 0", "sleep 1.5 && touch saved; exit 0"])
def test_what_the_job_starts_for_saving_is_not_signalled(one, saving):
    one.run("gpurun", "-t", "2s", "--signal", "USR1@1s", "sh", "-c", f'trap "{saving}" USR1; sleep 100')
    one.until_removed(1)
    assert (one.work / "saved").exists()


def test_a_new_keeper_does_not_repeat_the_signal(one):
    job = listener(one, "-t", "3601s", "--signal", "USR1@1h")
    assert job.line() == "USR1"
    one.until(lambda: one.jobs()[job.id]["reason"] == "told to save its work", "the ticket to show it")
    one.kill_keeper(job.id)
    one.run("gpurun", "true", status=75)
    one.until_state(job.id, "running")
    assert "already being ended" in one.run("gpuctl", "extend", job.id, "1h", status=125).stderr
    one.run("gpuctl", "cancel", job.id)
    assert job.line() == "TERM"
