"""benchmarks/policy.py --trace, and the export from gpuctl history that it reads."""

import json
import subprocess
import sys

import pytest
import trace_files
from harness import ROOT

from gpurun.ledger import history
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import EXPIRED, Record

HEADER = "submit_s,duration_s,gpus,user"
SWITCHING = ("gpurun, suspending", "gpurun, 2h slices")


def benchmark(*words):
    command = [sys.executable, ROOT / "benchmarks/policy.py", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_scheduler_gives_the_waits_that_follow_from_its_rule(tmp_path):
    """The last job fits beside the first at once. Strict order holds it back, and so does gpurun without limits."""
    path = tmp_path / "small.csv"
    path.write_text(f"{HEADER}\n0,1000,1,a\n10,100,8,b\n20,200,1,c\n")
    results = json.loads(benchmark("--trace", path, "--json").stdout)
    assert set(results[0]) == {
        "trace",
        "scheduler",
        "limits",
        "mean_wait",
        "worst_wait",
        "wide_mean_wait",
        "utilization",
        "longest_suspension",
    }
    waits = {(row["scheduler"], row["limits"]): (row["mean_wait"], row["worst_wait"]) for row in results}
    passes, waits_behind = (330, 990), (690, 1080)
    # The wide job waits 30 s for the first to be suspended, which then loses those, 100 s and another 30 s.
    switches = pytest.approx(((160 + 30 + 120) / 3, 160))
    assert waits == {
        **{(name, limits): switches for name in SWITCHING for limits in ("absent", "overestimated")},
        ("gpurun", "absent"): waits_behind,
        ("gpurun", "overestimated"): passes,
        ("first-fit", "absent"): passes,
        ("first-fit", "overestimated"): passes,
        ("strict", "absent"): waits_behind,
        ("strict", "overestimated"): waits_behind,
    }
    plain = [row for row in results if row["scheduler"] not in SWITCHING]
    assert {(row["trace"], row["wide_mean_wait"], row["utilization"]) for row in plain} == {("small", 990, 1 / 8)}
    assert "| gpurun | absent | 2.09x | 1.09x | 1.00x |" in benchmark("--trace", path).stdout


def test_a_sites_history_is_exported_without_names_and_replays(one, tmp_path):
    folder = Folder(str(one.ledger), follow=True)
    job = Record(1, 0, "exited", 1000, 1700, started=1100, name="secret", gpus=("GPU-0", "GPU-1"), weight=2)
    for record in (
        job,
        job._replace(id=2, submitted=900, gpus=("GPU-0",), weight=1 / 3),
        job._replace(started=1800, ended=1900),
        job._replace(id=3, parent=1),
        job._replace(id=4, started=None),
        job._replace(id=5, cause=EXPIRED),
        job._replace(id=6, gpus=()),
    ):
        history.append(folder, record)
    exported = one.run("gpuctl", "history", "--trace").stdout
    assert exported == f"{HEADER},fraction\n0,600,1,u1,0.3333\n100,600,2,u1,1\n800,100,2,u1,1\n"
    (tmp_path / "site.csv").write_text(exported)
    assert trace_files.read(tmp_path / "site.csv", 2)[0].request.fraction == (1, 3)
    results = json.loads(benchmark("--trace", tmp_path / "site.csv", "--gpus", "2", "--json").stdout)
    assert {row["wide_mean_wait"] for row in results if row["scheduler"] not in SWITCHING} == {450}


def test_a_file_as_a_spreadsheet_saves_it_is_read(tmp_path):
    path = tmp_path / "saved.csv"
    path.write_bytes(
        b'\xef\xbb\xbfUser, gpus,duration_s,submit_s,fraction\r\n\r\n"a, b",1,5,70,1/3\r\nc,2.0,6,60\r\n,,,\r\n'
    )
    jobs = [(job.uid, job.submitted, job.duration, job.weight) for job in trace_files.read(path, 8)]
    assert jobs == [(0, 10, 5, 1 / 3), (1, 0, 6, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no column submit_s"),
        (HEADER, "has no jobs"),
        (f"{HEADER}\n0,nan,1,a", 'line 2: duration_s is "nan"'),
        (f"{HEADER}\n\n0,1", 'line 3: gpus is ""'),
        (f"{HEADER}\n0,1,1.5,a", "whole number"),
        (f"{HEADER}\n0,1,9,a", "--gpus"),
        (f"{HEADER}\n0,1,1,", "user is missing"),
        (f"{HEADER}\n0,1,1,a,b", "more values than columns"),
        (f"{HEADER},fraction\n0,1,1,a,1/0", "fraction is"),
        (f"{HEADER}\n0,1,1,\udcff", "UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, message):
    path = tmp_path / "bad.csv"
    path.write_text(text, errors="surrogateescape")
    with pytest.raises(trace_files.TraceError, match=message):
        trace_files.read(path, 8)


def test_a_missing_trace_gets_one_line(tmp_path):
    done = benchmark("--trace", tmp_path / "none.csv")
    assert (done.returncode, done.stderr.count("\n"), "cannot read" in done.stderr) == (1, 1, True)
