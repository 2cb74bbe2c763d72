"""gpuctl show, and the filters of status, history and logs."""

import os
import re

import pytest
from harness import UNTIL_GO, Terminal
from rich.cells import cell_len

from gpurun.cli.views import names
from gpurun.host import system
from gpurun.ledger import locks
from gpurun.ledger.backlog import Backlog
from gpurun.ledger.folder import Folder
from gpurun.model.listing import Listing
from gpurun.model.request import Request

TOKEN = "--token=abc123"


@pytest.mark.slow
def test_show_has_the_whole_command_the_attempts_the_processes_and_the_end_of_the_log(one):
    output = "seq 30; printf '1%%\\r9%%\\033[2J\\n'"
    script = f"{output}; [ $GPURUN_ATTEMPT = 2 ] || exit 4; sleep 600 & : >sleeps; wait # {'x' * 500}"
    job = one.detach("--retries", 1, "-t", "1h", "-m", "2G", "--among", 0, "sh", "-c", script, TOKEN)
    one.until((one.work / "sleeps").exists, "the second run")
    found = one.json("show")
    assert (len(found["pids"]), len(found["runs"])) == (2, 1)
    assert found["command"].endswith(f"{'x' * 500}' {TOKEN}")
    assert (found["id"], found["state"], found["directory"]) == (job, "running", str(one.work))
    assert found["options"] == ["-m", "2G", "--among", "0", "-t", "1h", "--retries", "1"]
    assert found["log_tail"][-2:] == ["30", "9%\x1b[2J"] and len(found["log_tail"]) == 10
    text = one.run("gpuctl", "show", job).stdout
    assert re.search(r"Attempt 1 .* on GPU 0: exit 4, queued again", text) and "  9%\\x1b[2J\n" in text
    assert found["log"] in text and str(found["pids"][1]) in text

    one.run("gpuctl", "cancel", job)
    one.until_removed(job)
    one.hardware.init_error = 9  # A job that has ended needs no driver.
    one.hardware.save()
    assert one.run("gpuctl", "show", job).stdout.endswith(f"To run it again: gpuctl retry {job}\n")


def test_show_reads_a_foreground_jobs_command_from_its_process_and_explains_a_wait(one):
    one.spawn("gpurun", "-t", "1h", "sh", "-c", f"echo; {UNTIL_GO}", TOKEN).line()
    found = one.json("show", 1)
    assert (found["command"].endswith(TOKEN), found["directory"], found["log"]) == (True, str(one.work), None)
    one.queue("-t", "1s")
    estimate = r"no GPU is free; should start within (1h|59m)"
    assert re.search(estimate, one.run("gpuctl").stdout)
    assert re.search(estimate, one.run("gpurun", "--dry-run", "-w", "true").stdout)
    assert "Going by the other jobs' time limits, it should start within" in one.run("gpuctl", "show").stdout
    assert "no job 9" in one.run("gpuctl", "show", 9, status=125).stderr


@pytest.mark.slow
@pytest.mark.root
def test_other_users_get_only_what_is_public(one):
    one.create_ledger()
    one.detach("--on-end", "private-hook", "sh", "-c", "echo $0 | tr a-z A-Z; exit 1", TOKEN, uid=61001)
    one.record(1)
    one.spawn("gpurun", "sh", "-c", f"echo; {UNTIL_GO}", TOKEN, uid=61001).line()
    for job in (1, 2):
        assert "abc123" in one.run("gpuctl", "show", job, uid=61001).stdout
        found = one.json("show", job, uid=61002)
        assert (found["directory"], found["log_tail"], found["retry"]) == (None, None, None)
        assert not re.search("abc123|private-hook", str(found), re.IGNORECASE)
    assert one.json("show", 1)["log_tail"] == [TOKEN.upper()]  # Root may read logs, but reads no spool.
    assert "abc123" not in one.json("show", 1)["command"]


@pytest.mark.slow
def test_a_waiting_sweep_is_explained_by_its_first_line_also_after_a_retry(one):
    words = ("-t", "1s", "--grid", "n=0,1,2", "sh", "-c", "[ {n} = 2 ] && sleep 600; exit {n}")
    one.run("gpurun", *words, status=1)
    failed = one.json("show", 1)["failed_lines"]
    assert {one.json("show", job)["retry"] for job in (1, *(line["id"] for line in failed))} == {"gpuctl retry 1 -t 2s"}
    assert os.path.isdir(one.json("show", 1)["log"])
    one.hold("-t", "1h")
    estimate = "should start within"
    assert re.search(f"The first would wait, 1st .*{estimate}", one.run("gpurun", "--dry-run", *words).stdout)
    sweep = int(one.run("gpuctl", "retry", 1).stdout)
    one.until(lambda: one.json("why", sweep)["place"], "its first line to wait")
    said = one.run("gpuctl", "why", sweep).stdout
    assert said.startswith(f"Sweep {sweep} has waited") and "because no GPU is free" in said and estimate in said
    screen = Terminal(one, "gpuctl", "top").expect("Starts in")
    assert re.search(r"<(1h|59m)", screen)


@pytest.mark.slow
def test_status_finds_a_sweep_that_is_far_down_the_queue(one):
    for _ in range(30):
        one.detach("--hold", "true")
    sweep = one.detach("--hold", "-n", "last", "--grid", "n=1,2", "echo", "{n}")
    assert "last" in one.run("gpuctl", "status", "--sweep", sweep).stdout


@pytest.mark.slow
def test_a_sweep_is_one_row_and_the_filters_list_its_lines(two):
    script = f"[ {{n}} -le 2 ] || {UNTIL_GO}; [ {{n}} = 0 -o {{n}} = 2 ]"
    two.detach("-n", "lr", "--grid", "n=0,1,2,3,4,5,6", "sh", "-c", script)
    counts = {"total": 7, "done": 2, "failed": 1, "running": 2, "left": 2}
    two.until(lambda: two.jobs()[1]["lines"] == counts, "two lines to run")
    _, rows = two.run("gpuctl").stdout.strip().split("\n\n")
    assert re.fullmatch(r"Job.*\n +1 +\S+ +0,1 +running .* lr  2 done, 1 failed, 4 left; 2 running", rows)
    assert two.run("gpuctl", "status", "--sweep", 1).stdout.count("lr [") == 4
    assert [line["line"] for line in two.json("show", 1)["failed_lines"]] == [2]
    other = two.detach("--hold", "-n", "other", "true")
    assert [job["id"] for job in two.json("status", "--name", "oth*")["jobs"]] == [other]
    assert two.json("status", "-u", 61001)["jobs"] == []
    assert "no user nobody-here" in two.run("gpuctl", "status", "-u", "nobody-here", status=125).stderr

    (two.work / "go").touch()
    assert two.record(1)["outcome"] == "exit 1 (2 of 7 lines done, 5 failed)"
    two.until_no_tickets()
    failed = two.json("history", "--failed", "--sweep", 1)["jobs"]
    assert sorted(job["line"] for job in failed) == [2, 4, 5, 6, 7]
    assert [job["id"] for job in two.json("history", "--name", "lr")["jobs"]] == [1]
    table = two.run("gpuctl", "history").stdout
    assert "exit 0" not in table and "gpuctl history --sweep 1" in table
    assert two.run("gpuctl", "history", "--sweep", 1).stdout.count("exit 0") == 2
    assert two.run("gpuctl", "history", "--sweep", 99).stdout == "No job matches.\n"


@pytest.mark.parametrize("ending", ["", "\n"])
def test_logs_n_prints_what_tail_does(one, ending):
    (one.work / "text").write_text("\n".join(["", *map(str, range(30_000))]) + ending)
    one.run("gpuctl", "wait", one.detach("cat", "text"))
    for count in (0, 2, 20_000, 40_000):
        assert one.run("gpuctl", "logs", "-n", count).stdout == one.run("tail", "-n", count, "text").stdout


def queue_jobs(box, count):
    """List jobs for a user who has no spool, so that nothing runs them. Every tenth is held, and one is promoted."""
    folder = Folder(str(box.ledger), follow=True)
    with locks.mutex(folder) as mutex:
        listings = [
            Listing(
                job_id,
                0,
                Request(name=f'run-{job_id} "held": "started":', log="log", promoted=int(job_id == count - 1)),
                boot=system.boot_id(),
                held=None if job_id % 10 else "owner",
            )
            for job_id in range(101, count + 1)
        ]
        Backlog(folder).change(mutex, os.geteuid(), listings)


@pytest.mark.slow
def test_status_with_10000_queued_jobs_on_a_full_server_fits_24_lines_and_counts_the_rest(machine):
    box = machine(8)
    for _ in range(8):
        box.hold("-n", "train")
    queue_jobs(box, 10_100)
    terminal = Terminal(box, "gpuctl", "status")
    terminal.process.wait()
    screen = terminal.text
    assert screen.startswith("Driver") and re.search(r"Queue: 9000 waiting \S+, 1000 held", screen)
    terminal = Terminal(box, "gpuctl", "status", rows=40)
    terminal.process.wait()
    screen = terminal.text
    assert screen.startswith("Driver") and "run-10099" in screen
    waiting, held = map(int, re.search(r"Not shown: (\d+) waiting \S+, (\d+) held", screen).groups())
    assert (waiting + screen.count("run-"), held) == (9000, 1000)
    assert len(box.run("gpuctl").stdout.splitlines()) <= 24
    assert len(box.jobs()) == 10_008


def test_names_are_cut_where_they_are_alike():
    template = (
        "python3 train.py --config configs/imagenet/resnet50.yaml --lr {} --epochs 90 --seed {} --output runs/all"
    )
    runs = [template.format(rate, seed) for rate in (0.1, 0.01, 1, 2) for seed in (1, 2, 3)]
    others = ["notebook", "x" * 99 + "a", "x" * 99 + "b", "実験" * 40, "\x1b[2J" * 30]
    for width in range(12, 120):
        short = names.shortened(runs + others, width)
        assert len(set(short.values())) == len(short)
        assert all(cell_len(name) <= width and name.isprintable() for name in short.values())
    assert names.shortened(runs, 44)[runs[3]] == "python3 train….yaml --lr 0.01… 90 --seed 1…"
    assert names.shortened(runs, 200)[runs[0]] == runs[0]
