"""Weekly budgets and a group's quota, with real jobs."""

import json
import os
import re
import signal

import pytest

ME = os.geteuid()
A, B = 61001, 61002


def give(box, seconds, more=""):
    box.configure(f'[policy]\ngrace = "1s"\n[limits.{ME}]\ngpu_hours_per_week = {seconds / 3600}\n{more}')


def left(box):
    return box.json("status")["limits"]["gpu_hours_left"] * 3600


def test_jobs_are_ended_when_the_budget_runs_out_and_then_only_preemptible_ones_run(two):
    give(two, 8, 'max_time = "1h"')
    assert left(two) == pytest.approx(8, abs=0.01)
    jobs = [two.hold(), two.hold()]
    assert [job.wait(60) for job in jobs] == [-signal.SIGTERM] * 2
    assert "will be ended in" in jobs[0].said and "budget of" in jobs[0].said
    records = [two.record(job.id) for job in jobs]
    assert [(record["cause"], record["ended_by_gpurun"]) for record in records] == [("budget", True)] * 2
    assert sum(record["ran"] for record in records) >= 7.99
    assert left(two) == 0 and "Only jobs with --preemptible run" in two.run("gpuctl").stdout
    assert re.search("is used up, so only .*\n.*: gpurun --preemptible echo ran\n", two.refusal(status=75))
    assert two.mask("--preemptible") == "0" and two.mask("--no-gpu") == ""
    assert "at most 1h" in two.refusal("--preemptible", "-t", "2h")


def test_a_job_is_charged_its_part_and_a_preemptible_or_nested_one_nothing(one):
    one.hold("-f", "1/4", "-t", "1s").wait(60)  # Before there is a budget.
    one.until_removed(1)
    give(one, 100)
    one.run("gpurun", "--preemptible", "gpurun", "sleep", "0.3")
    one.until_no_tickets()
    assert left(one) == pytest.approx(100 - one.record(1)["ran"] / 4, abs=0.01)


@pytest.mark.slow
def test_a_waiter_is_passed_over_once_the_budget_is_gone_and_starts_in_the_next_week(one):
    give(one, 3)
    first = one.hold()
    waiter = one.detach("true")
    first.wait(60)
    one.until(lambda: "is used up" in one.jobs()[waiter]["reason"], "the waiter to be passed over")
    one.run("gpuctl", "wait", one.detach("--preemptible", "true"))
    path = one.ledger / f"totals.{ME}"
    one.until(lambda: not list(one.ledger.glob("3.*")), "the preemptible job to be counted")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {key: stored[key] - 7 * 86400 for key in ("week_start", "week_end")}))
    one.run("gpuctl", "wait", waiter)


@pytest.mark.slow
def test_a_new_limit_reaches_a_running_job_even_while_the_driver_fails(one):
    job = one.hold("-t", "1h")
    give(one, 3000, 'max_time = "90m"')
    assert "What fits: gpuctl extend 1 30m" in one.run("gpuctl", "extend", job.id, "1h", status=75).stderr
    one.hardware.init_error = 9
    one.hardware.save()
    give(one, 1)
    assert job.wait(60) == -signal.SIGTERM


@pytest.mark.root
def test_members_past_their_budget_do_not_keep_the_groups_quota_from_the_others(two):
    two.create_ledger()
    two.configure(f'[limits."@7000"]\ngroup_max_gpus = 1\n[limits.{A}]\ngpu_hours_per_week = 0')
    ann, bob = {"uid": A, "groups": [7000]}, {"uid": B, "groups": [7000]}
    assert "cannot reserve" in two.run("gpuctl", "reserve", "-t", "1m", status=125, **ann).stderr
    spare = two.hold("--preemptible", **ann)
    assert "@7000 together may hold 1 GPU" in two.refusal("--preemptible", status=75, **bob)
    two.hold(**bob)
    assert spare.wait(60) == -signal.SIGTERM
    assert two.json("status", "-u", A)["limits"]["gpu_hours_left"] == 0
    assert two.json("status")["limits"] is None
