"""The ways round the rules that users have tried, with real processes."""

import csv
import io
import json
import sys

import pytest
from harness import CUDA_JOB

from gpurun.driver.standin import Process
from gpurun.units import GIB

A, B = 61001, 61002
STUDENT = {"uid": A, "groups": [7000]}
COURSE = """
[pools.debug]
gpus = [0]
mode = "shared"
max_time = "30m"
[pools.staff]
gpus = [1, 2]
allow = ["root"]
"""


@pytest.fixture
def three(machine):
    box = machine(3)
    box.create_ledger()
    return box


def test_evicted_jobs_wait_while_the_driver_frees_their_memory(three):
    """On TERM, the victim of GPU 0 stays until the test has made its memory look as if it were still in use."""
    script = "trap 'touch term; until [ -e go ]; do sleep 0.05; done; exit' TERM; echo >>runs; sleep 600 & wait"
    slow = three.detach("--preemptible", "--devices", "0", "sh", "-c", script)
    quick = [three.detach("--preemptible", "sh", "-c", "echo >>runs; exec sleep 600") for _ in range(2)]
    runs = three.work / "runs"
    three.until(lambda: runs.exists() and runs.read_text() == "\n" * 3, "the three jobs to run")
    assert "Would start after ending" in three.run("gpurun", "--dry-run", "-g", "3", "true").stdout
    wide = three.queue("-g", "3")
    three.until((three.work / "term").exists, "TERM")
    three.gpus[0].processes = [Process(0, 8 * GIB)]
    three.hardware.save()
    (three.work / "go").touch()
    for job_id in (slow, *quick):
        three.until_state(job_id, "waiting")
    assert three.states()[0] == "unmanaged"
    three.gpus[0].processes = []
    three.hardware.save()
    wide.started()
    assert runs.read_text() == "\n" * 3
    assert [job["cause"] for job in three.json("history")["jobs"]] == ["preempted"] * 3
    wide.finish()
    three.until(lambda: runs.read_text() == "\n" * 6, "the three jobs to run again")


@pytest.mark.root
def test_pool_rules_hold_inside_a_reservation_and_a_guest_must_end_with_it(three):
    three.configure(COURSE)
    assert "pools debug, staff" in three.run("gpuctl", "reserve", "-g", "all", "-t", "1h", "--for", "@7000").stderr
    three.refusal("-d", "-x", "-g", "3", **STUDENT)
    assert "can never be granted" in three.refusal("-g", "3", **STUDENT)
    assert "only shared jobs" in three.refusal("-x", "--pool", "debug", **STUDENT)
    short, guest = three.hold(**STUDENT), three.hold("-v", "-x", "-g", "2", "-t", "9h", **STUDENT)
    jobs = three.jobs()
    assert (short.mask, jobs[short.id]["mode"], jobs[short.id]["time_limit"]) == ("0", "shared", 1800)
    assert (guest.mask, 3000 < jobs[guest.id]["time_limit"] <= 3600) == ("1,2", True)
    assert "only while it is reserved" in guest.said
    assert "only while that is reserved" in three.run("gpuctl", "extend", guest.id, "1h", status=75, **STUDENT).stderr


@pytest.mark.root
def test_a_groups_reservation_does_not_lift_its_members_quotas(three):
    three.policy(max_gpus_per_user=1)
    three.run("gpuctl", "reserve", "-g", "all", "-t", "1h", "--for", "@7000")
    assert "max_gpus_per_user" in three.refusal("-g", "3", **STUDENT)
    three.hold(**STUDENT)
    assert "may hold 1 GPU" in three.refusal(status=75, **STUDENT)


def test_a_tiny_booking_is_charged_a_floor_and_then_what_the_job_uses(three):
    three.policy(max_gpus_per_user=1, idle_warn="1s")  # Samples come often.
    assert "max_gpus_per_user" in three.refusal("-g", "3", "-m", "1M")
    job = three.spawn("gpurun", "-m", "1M", *CUDA_JOB, 19 * 1024, "busy")
    three.until_said(job, "but booked 1M")
    three.until(lambda: three.ticket(1)["weight"] > 0.5, "its use to be charged")
    assert "may hold 1 GPU" in three.refusal("-f", "1/4", status=75)
    job.finish()
    three.record(1)
    small = three.hold("-m", "1M")
    small.finish()
    three.record(small.id)
    trace = list(csv.DictReader(io.StringIO(three.run("gpuctl", "history", "--trace").stdout)))
    assert (float(trace[0]["fraction"]) > 0.5, trace[1]["fraction"]) == (True, "0.125")


def test_a_refusal_for_lack_of_memory_shows_what_the_holder_really_uses(one):
    one.spawn("gpurun", "-m", "6G", *CUDA_JOB, 18 * 1024).line()
    assert "booked 6G but uses 18" in one.refusal("-m", "12G", status=75)


def test_a_refusal_at_a_quota_names_the_quota_even_if_the_users_reserved_gpus_are_busy(three):
    three.policy(max_gpus_per_user=1)
    three.run("gpuctl", "reserve", "-t", "1h")
    three.hold()
    refusal = three.refusal(status=75)
    assert ("may hold 1 GPU" in refusal, "no GPU is free" in refusal) == (True, False)


@pytest.mark.root
def test_only_the_listed_users_go_ahead_for_a_deadline_and_pay_double_for_it(one):
    one.create_ledger()
    one.drop_in("queue.toml", '[policy]\ndeadlines = ["@7000"]')
    holder, plain = one.hold("-t", "1h"), one.queue("-t", "5h", uid=61003)
    unlisted = one.queue("-t", "1h", "--deadline", "3h", uid=B)
    listed = one.queue("-t", "1h", "--deadline", "3h", **STUDENT)
    assert list(one.jobs()) == [holder.id, listed.id, plain.id, unlisted.id]
    assert ("listed under deadlines" in unlisted.said, "listed under deadlines" in listed.said) == (True, False)
    holder.finish()
    listed.started().finish()
    plain.started()
    record = one.record(listed.id)
    one.until_removed(listed.id)
    code = "from gpurun.client.mode import open_machine; print(open_machine().snapshot(None).usage[61001])"
    assert float(one.run(sys.executable, "-c", code).stdout) == pytest.approx(2 * record["ran"], rel=0.05)


def test_max_time_is_every_jobs_limit_and_the_longest_that_it_can_get(two):
    two.drop_in("time.toml", '[policy]\nmax_time = "2h"\n[pools.long]\ngpus = [1]\nmax_time = "3d"')
    assert "at most 2h here (max_time). Use -t 2h." in two.refusal("-t", "3h")
    plain, pooled = two.hold(), two.hold("--pool", "long")
    assert [job["time_limit"] for job in two.jobs().values()] == [7200, 7200]
    assert "max_time" in two.run("gpuctl", "extend", pooled.id, "1m", status=75).stderr
    plain.finish()
    two.run("gpuctl", "reserve", "-t", "3h")  # It is max_reservation that limits a reservation.
    two.drop_in("time.toml", '[policy]\nmax_time = "1s"')
    background = two.detach("-w", "sleep", "600")
    assert two.record(background)["cause"] == "time-limit"


def test_a_nested_job_that_escapes_its_parent_is_still_bound_by_max_time(one):
    one.policy(max_time="3s", grace="1s", idle_warn="1s")  # Samples come often.
    outer = one.spawn("gpurun", "sh", "-c", "(setsid gpurun sleep 600 &); exec sleep 600")
    assert [one.record(job_id)["cause"] for job_id in (1, 2)] == ["time-limit"] * 2
    assert "gpuctl extend" not in outer.said


def test_a_keeper_that_takes_a_job_over_does_not_charge_its_past_again(one):
    one.policy(idle_warn="1s")  # Samples come often.
    one.spawn("gpurun", "-m", "1M", *CUDA_JOB, 20 * 1024, "busy").line()
    one.until(lambda: one.ticket(1)["weight"] > 0.3, "its use to be charged")
    one.kill_keeper(1)
    ticket = one.ticket(1)
    long_ago = ticket | {"started": ticket["started"] - 36000, "weight": 0.125, "busy": 0.51}
    (one.ledger / "1.json").write_text(json.dumps(long_ago))
    one.run("gpurun", "--no-gpu", "true")
    one.until(lambda: one.ticket(1).get("busy") != 0.51, "a sample by the new keeper")
    assert one.ticket(1)["weight"] == 0.125


def test_an_evicted_job_that_goes_straight_back_to_the_spool_gets_no_failed_run(four):
    """Only three similar jobs have tickets, so the last victim is withdrawn as soon as it has asked again."""
    four.policy(grace="1s")
    runs = four.work / "runs"
    for trap in ("", "", "", "trap '' TERM;"):
        four.detach("--preemptible", "sh", "-c", f"{trap} echo >>runs; exec sleep 600")
    four.until(lambda: runs.exists() and runs.read_text() == "\n" * 4, "the four jobs to run")
    wide = four.hold("-g", "4")
    four.record(4)
    wide.finish()
    four.until(lambda: runs.read_text() == "\n" * 8, "the four jobs to run again")
    assert [job["cause"] for job in four.json("history")["jobs"] if job["id"] != wide.id] == ["preempted"] * 4
