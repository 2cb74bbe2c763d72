"""gpuctl history and gpuctl report."""

import csv
import io
import time

import pytest
from harness import CUDA_JOB, HOLD

from gpurun.ledger import history, journal
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Record
from gpurun.units import GIB


def test_history_tells_what_to_book_next_time(two):
    busy, idle = two.spawn("gpurun", *CUDA_JOB, 5000, "busy"), two.spawn("gpurun", *HOLD).started()
    busy.line()
    job_id = 3 - idle.id
    two.until(lambda: two.ticket(job_id).get("busy"), "a sample")
    two.until(lambda: "busy" in two.ticket(idle.id), "a sample")
    idle.finish()
    busy.finish()
    assert (two.record(job_id)["suggested_booking"], two.record(idle.id)["busy"]) == (6 * GIB, 0)
    assert "-m 6G" in two.run("gpuctl", "history").stdout


def test_the_report_sums_hours_waits_and_peaks_across_rotated_files(one, monkeypatch):
    folder, now = Folder(str(one.ledger), follow=True), time.time()
    monkeypatch.setattr(journal, "ROTATE_AT", 1000)
    for job_id in range(1, 101):  # Back to back for 100 hours, each on half a GPU, having waited `job_id` seconds.
        end = now - (100 - job_id) * 3600
        record = Record(job_id, 0, "exited", end - 3600 - job_id, end, end - 3600, status=job_id % 10 // 9)
        history.append(folder, record._replace(gpus=("GPU-0",), weight=0.5, busy=0.2, peak_memory=job_id))
    history.append(folder, record._replace(id=101, gpus=("GPU-0",), weight=1, parent=100))
    assert len(list(one.ledger.glob("history*"))) > 10
    (row,) = one.json("report")["users"]
    expected = {"jobs": 100, "failed": 10, "gpu_hours": 50, "busy_hours": 10, "mean_wait": 50.5, "peak_memory": 100}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert one.json("report", "--since", "10h30m")["users"][0]["gpu_hours"] == pytest.approx(5.25, abs=0.02)
    assert next(csv.DictReader(io.StringIO(one.run("gpuctl", "report", "--csv").stdout)))["gpu_hours"] == "50.0"
    assert "█░" in one.run("gpuctl", "report").stdout
    assert [job["id"] for job in one.json("history", "-n", "30")["jobs"]] == list(range(72, 102))
    assert one.json("history", "--user", "61001")["jobs"] == []

    monkeypatch.setattr(history, "KEEP", 3)
    for _ in range(10):
        history.append(folder, record)
    assert len(list(one.ledger.glob("history*"))) == 4
