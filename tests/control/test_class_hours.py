"""Reservations that repeat, and that end other users' jobs."""

import os
import signal

import pytest

pytestmark = pytest.mark.root
STUDENT, OTHER = {"uid": 61001, "groups": [7000]}, {"uid": 61002}


@pytest.fixture
def box(two):
    two.create_ledger()
    return two


def reserve(box, *flags, **options):
    return box.run("gpuctl", "reserve", "--for", "@7000", *flags, **options)


def test_a_class_that_is_days_away_blocks_jobs_without_a_limit_unless_it_may_end_them(box):
    weekly = ("-t", "1h", "--at", "3d", "--every", "1w")
    assert "jobs without -t cannot start" in reserve(box, *weekly, "--devices", "0").stderr
    assert "warning" not in reserve(box, *weekly, "--devices", "1", "--end-jobs", "--until", "4w").stderr
    box.power_cut()
    assert "repeats every 7d, 3 more times" in box.jobs()[2]["reason"]
    assert "reserved for @7000 in 2d23h" in box.refusal("-t", "4d", status=75, **OTHER)
    box.policy(max_time="5d")
    job = box.hold(**OTHER)
    assert job.mask == "1"
    box.until_said(job, "when reservation 2 for @7000 begins")
    assert "will be ended in 2d23h" in box.jobs()[job.id]["reason"]
    box.run("gpuctl", "release", 2)
    assert box.jobs()[job.id]["reason"] is None


@pytest.mark.slow
def test_each_occurrence_ends_the_others_jobs_and_no_job_of_the_class(box):
    own, earlier = box.hold(**STUDENT), box.hold("-t", "9h", **OTHER)
    made = reserve(box, "-g", "all", "-t", "4s", "--at", "3s", "--every", "15s", "--until", "25s", "--end-jobs")
    assert "will be ended" in made.stderr
    lab = int(made.stdout)
    assert earlier.wait(60) == -signal.SIGTERM and "will be ended in" in earlier.said
    between = box.hold("-w", **OTHER)
    assert between.wait(60) == -signal.SIGTERM
    box.mask("-w", **OTHER)
    assert own.poll() is None

    box.mask("-w")  # Its owner's next job records the reservation, which is over.
    assert not list(box.ledger.glob("*.reservation"))
    records = box.json("history")["jobs"]
    first, second = [record for record in records if record["id"] == lab]
    assert (second["started"] - first["started"], first["ran"], second["ran"]) == pytest.approx((15, 4, 4))
    ended = [record for record in records if record["cause"] == "reservation"]
    assert [record["id"] for record in ended] == [earlier.id, between.id]
    assert ended[0]["ended"] >= first["started"] and ended[1]["started"] >= first["ended"] - 0.01
    assert ended[1]["ended"] >= second["started"]
    assert box.json("report")["total"]["reserved_hours"] == pytest.approx(16 / 3600, abs=1e-5)


def test_a_clash_with_any_occurrence_and_options_that_make_no_sense_are_refused(box):
    reserve(box, "-g", "all", "-t", "2h", "--at", "1d", "--every", "1w")
    for clash in (("--at", "15d1h"), ("--at", "3d", "--every", "1d")):
        assert "already are" in reserve(box, "-t", "1h", *clash, status=75).stderr
    reserve(box, "-t", "1h", "--at", "3d", "--every", "1d", "--until", "7d")
    for flags, message in (
        (("--every", "30m"), "overlap itself"),
        (("--until", "2d"), "Add --every"),
        (("--at", "2d", "--every", "1d", "--until", "1d"), "not after"),
        (("--every", "1d", "--until", "9999-01-01"), "too far ahead"),
    ):
        assert message in reserve(box, "-t", "1h", *flags, status=125).stderr
    for flags in (("--every", "1d"), ("--end-jobs",)):
        assert "only an administrator" in box.run("gpuctl", "reserve", "-t", "1h", *flags, status=125, **OTHER).stderr


def test_a_user_who_names_themselves_an_operator_cannot_end_the_jobs_of_others(box):
    job = box.hold(**STUDENT)
    own = box.work / "own.toml"
    own.write_text(f"[policy]\noperators = [{OTHER['uid']}]")
    os.chown(own, OTHER["uid"], OTHER["uid"])
    flags = ("-g", "all", "-t", "1h", "--at", "1h", "--end-jobs")
    box.run("gpuctl", "reserve", *flags, env={"GPURUN_CONFIG": str(own)}, **OTHER)
    assert box.jobs(**STUDENT)[job.id]["reason"] is None


def test_a_default_time_counts_as_no_time_limit_and_a_job_too_long_for_any_gap_keeps_no_gpu_idle(box):
    box.configure('[defaults]\ntime = "9h"')
    reserve(box, "--devices", "0", "-t", "10m", "--at", "20m", "--every", "1h", "--end-jobs")
    assert box.mask("--devices", "0", **OTHER) == "0"
    wide = box.queue("-g", "2", "-t", "2h", **OTHER)
    assert "too long to fit between" in box.jobs()[wide.id]["reason"]
    assert box.mask("--devices", "1", "-t", "1h", **STUDENT) == "1"
