"""`gpuctl report`."""

import grp
import json
import os
import pwd
from datetime import datetime

import pytest
from harness import CUDA_JOB

ME = os.geteuid()


def at(text):
    return datetime.fromisoformat(f"2020-01-{text}").timestamp()


@pytest.fixture
def past(two):
    """A job on both GPUs from 22:00 to 02:00, of which one was idle, and a failed one on half a GPU on the next day."""
    first, second = (gpu.uuid for gpu in two.gpus)
    wide = {"id": 1, "submitted": at("01T21:00"), "started": at("01T22:00"), "ended": at("02T02:00"), "status": 0}
    wide |= {"gpus": [first, second], "labels": ["0", "1"], "weight": 2, "busy": 0.5, "gpu_busy": [1, 0]}
    half = {"id": 2, "submitted": at("02T10:00"), "started": at("02T10:00"), "ended": at("02T12:00"), "status": 1}
    half |= {"gpus": [second], "labels": ["1"], "weight": 0.5, "busy": 1, "request": {"pool": "old"}}
    two.create_ledger()
    (two.ledger / f"history.{ME}").write_text(
        "".join(json.dumps({"cause": "exited"} | job) + "\n" for job in (wide, half))
    )
    return two


def rows(box, by, *flags):
    found = box.json("report", "--by", by, *flags)[f"{by}s"]
    return [(row[by], row["jobs"], row["gpu_hours"], row["busy_hours"]) for row in found]


def test_hours_are_divided_among_days_gpus_pools_and_groups(past):
    group = grp.getgrgid(pwd.getpwuid(ME).pw_gid).gr_name
    past.configure(f'[pools.debug]\ngpus = [0]\n[limits."@{group}"]\nmax_gpus = 9')
    assert rows(past, "day") == [("2020-01-01", 0, 4, 2), ("2020-01-02", 2, 5, 3)]
    assert rows(past, "gpu") == [("0", 1, 4, 4), ("1", 2, 5, 1)]
    assert rows(past, "pool") == [(None, 1, 4, 2), ("debug", 1, 4, 2), ("old", 1, 1, 1)]
    assert (group, 2, 9, 5) in rows(past, "group")
    total = past.json("report", "--by", "gpu")["total"]
    assert (total["jobs"], total["failed"], total["gpu_hours"], total["longest_wait"]) == (2, 1, 9, 3600)
    assert past.run("gpuctl", "report", "--by", "day", "--csv").stdout.startswith("day,jobs,failed,gpu_hours,")
    assert "Total" in past.run("gpuctl", "report", "--by", "pool").stdout


def test_a_period_counts_only_its_own_part_of_each_job(past):
    assert rows(past, "user", "--since", "2020-01-01T23:00", "--until", "2020-01-02")[0][1:] == (0, 2, 1)
    assert rows(past, "user", "--since", "2020-01-02", "--until", "2020-01-02T09:00")[0][1:] == (1, 4, 2)
    assert rows(past, "user", "--until", "2020-01-01") == []
    assert "period is empty" in past.run("gpuctl", "report", "--since", "1d", "--until", "2d", status=125).stderr


def test_unmanaged_use_counts_once_for_each_gpu_and_stays_after_its_processes(two):
    def hours():
        return {row["gpu"]: row["unmanaged_hours"] for row in two.json("report", "--by", "gpu")["gpus"]}

    job = two.spawn("gpurun", "--devices", "0", *CUDA_JOB)
    job.line()
    strays = [two.spawn(*CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": "1"}) for _ in range(3)]
    for stray in strays:
        stray.line()
    two.until(lambda: hours().get("1", 0) > 2 / 3600, "two seconds of unmanaged use")
    for stray in strays:
        stray.finish()
    two.spawn(*CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": "1"}).line()
    two.until(lambda: two.states() and (two.ledger / f"unmanaged.{ME}").exists(), "the ended processes to be stored")
    (row,) = two.json("report")["users"]
    assert 2 / 3600 < row["unmanaged_hours"] < row["gpu_hours"] and hours()["0"] == 0
    assert "Unmanaged" in two.run("gpuctl", "report").stdout


def test_the_time_between_two_stays_of_a_process_on_a_gpu_is_not_counted(one):
    one.create_ledger()
    span = {"process": "boot 1 1", "uuid": one.gpus[0].uuid, "label": "0", "user": ME}
    stays = [span | {"first": at(f"{day}T10:00"), "last": at(f"{day}T11:00")} for day in ("01", "03")]
    (one.ledger / f"unmanaged.{ME}").write_text("".join(json.dumps(stay) + "\n" for stay in stays))
    assert one.json("report")["total"]["unmanaged_hours"] == 2
