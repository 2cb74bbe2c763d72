"""A sweep goes on, and holds no GPU idle, whatever happens to its output, its process or its disk."""

import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from enforced_site import ANN
from harness import UNTIL_GO, Terminal, delete_folder, wait_until


def ran(box):
    path = box.work / "ran"
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def write_lines(box, count):
    (box.work / "lines").write_text("".join(f"{number}\n" for number in range(1, count + 1)))


def test_output_that_nobody_reads_delays_no_line_and_arrives_in_full_later(two):
    write_lines(two, 9)
    sweep = two.spawn("gpurun", "--each-line", "lines", "-t", "30s", "sh", "-c", "seq 30000; echo $0 >>ran")
    two.until(lambda: len(ran(two)) == 9 and not two.jobs(), "every line to run")
    assert (sweep.stdout.read().count(b"\n"), sweep.wait(60)) == (9 * 30000, 0)


def test_every_row_of_a_large_output_reaches_the_sweeps_output(one):
    printed = one.run("gpurun", "--each-line", "-", "seq", input="1000000\n").stdout
    assert printed == "".join(f"[1] {number}\n" for number in range(1, 1_000_001))


@pytest.mark.slow
def test_a_terminal_that_is_stopped_with_ctrl_s_delays_no_line(two):
    write_lines(two, 6)
    terminal = Terminal(two, "gpurun", "--each-line", "lines", "sh", "-c", f"{UNTIL_GO}; seq 9999; echo $0 >>ran")
    terminal.expect("2 running")
    terminal.type("\x13")
    (two.work / "go").touch()
    two.until(lambda: len(ran(two)) == 6 and not two.jobs(), "every line to run")
    terminal.type("\x11")
    terminal.expect("6 of 6 lines done")


def test_the_lines_of_a_stopped_sweep_are_passed_over(one):
    write_lines(one, 3)
    holder = one.hold()
    sweep = one.spawn("gpurun", "--each-line", "lines", "sh", "-c", "echo $0 >>ran")
    one.until(lambda: len(one.jobs()) == 5, "its lines to queue")
    one.signal(sweep.pid, signal.SIGSTOP)
    one.until(lambda: psutil.Process(sweep.pid).status() == psutil.STATUS_STOPPED, "the sweep to stop")
    holder.finish()
    one.run("gpurun", "-w", "true")
    assert ran(one) == []
    one.signal(sweep.pid, signal.SIGCONT)
    assert (sweep.wait(60), ran(one)) == (0, [1, 2, 3])


@pytest.mark.slow
def test_when_a_foreground_sweep_is_killed_no_further_line_starts_and_retry_runs_the_rest(one):
    write_lines(one, 4)
    sweep = one.spawn("gpurun", "--each-line", "lines", "sh", "-c", f"echo $0 >>ran; {UNTIL_GO}")
    one.until(lambda: ran(one), "the first line")
    sweep.kill()
    (one.work / "go").touch()
    one.until(lambda: not one.jobs(), "the queue to empty")
    assert (ran(one), one.record(1)["cause"]) == ([1], "lost")
    one.run("gpuctl", "wait", one.run("gpuctl", "retry", 1).stdout.strip())
    assert ran(one) == [1, 2, 3, 4]


@pytest.mark.parametrize("removed", ["2*", "."], ids=["its log folder", "the state folder"])
@pytest.mark.slow
def test_a_sweep_outlasts_the_removal_of(one, removed):
    write_lines(one, 6)
    sweep = one.spawn("gpurun", "--each-line", "lines", "sh", "-c", f"echo $0; {UNTIL_GO}")
    assert sweep.line() == "[1] 1"
    one.until(lambda: len(one.jobs()) == 5, "its lines to queue")
    state = one.log_path().parent
    delete_folder(state if removed == "." else next(state.glob(removed)))
    (one.work / "go").touch()
    assert sorted(sweep.line() for _ in range(5)) == [f"[{number}] {number}" for number in range(2, 7)]
    assert sweep.wait(60) == 0 and "6 of 6 lines done" in sweep.said


@pytest.mark.slow
def test_it_is_said_once_when_the_first_lines_all_fail_at_once(two):
    write_lines(two, 8)
    said = two.run("gpurun", "--each-line", "lines", "sh", "-c", "echo no module torch; exit 1", status=1).stderr
    assert said.count("have all failed at once") == 1 and "ended with: no module torch" in said
    assert (
        "all failed"
        not in two.run("gpurun", "--each-line", "lines", "--max-parallel", "1", "test", "2", "-gt", status=1).stderr
    )


@pytest.mark.slow
def test_a_foreground_sweep_exits_at_max_failures_and_can_be_released(one):
    write_lines(one, 4)
    words = (
        "--each-line",
        "lines",
        "--max-parallel",
        "1",
        "--max-failures",
        "1",
        "sh",
        "-c",
        "echo $0 >>ran; [ $0 != 2 ]",
    )
    assert "gpuctl release 1" in one.run("gpurun", *words, status=1).stderr
    assert (ran(one), one.jobs()[1]["state"]) == ([1, 2], "held")
    one.run("gpuctl", "release", 1)
    one.run("gpuctl", "wait", 1, status=1)
    assert ran(one) == [1, 2, 3, 4]


@pytest.mark.root
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-d", "-o", "said"]])
def test_a_sweep_pauses_while_the_home_folder_is_full_and_says_why(site, flags):
    write_lines(site, 12)
    site.home(ANN).mkdir()
    site.run("mount", "-t", "tmpfs", "-o", f"size=2m,mode=700,uid={ANN}", "home", site.home(ANN))
    with (site.work / "said").open("ab") as said:
        (site.work / "said").chmod(0o666)
        words = ("--each-line", "lines", "sh", "-c", f"echo $0 >>ran; {UNTIL_GO}")
        site.spawn("gpurun", *flags, *words, uid=ANN, stderr=said, stdout=subprocess.DEVNULL)
    site.until(lambda: len(ran(site)) == 4, "the first lines")
    filler = site.path(site.home(ANN) / "filler")
    with suppress(OSError):
        filler.write_bytes(bytes(4 << 20))
    (site.work / "go").touch()
    wait_until(lambda: "will go on when this is fixed" in (site.work / "said").read_text(), "the pause")
    site.run("gpurun", "-w", "-g", "all", "true")
    assert "disk is full" in site.jobs()[1]["reason"]
    filler.unlink()
    site.run("gpuctl", "wait", 1)
    assert ran(site) == list(range(1, 13))


@pytest.mark.root
@pytest.mark.slow
def test_a_sweep_keeps_within_a_low_limit_on_processes(machine):
    box = machine(8)
    box.folder.chmod(0o1777)
    script = "ulimit -u 30; seq 40 | gpurun -s --each-line - sh -c 'sleep 0.2 | cat; echo $0 >>ran'"
    assert "ulimit -u 30" in box.shell(script, uid=61030).stderr
    assert ran(box) == list(range(1, 41))


@pytest.mark.slow
def test_the_largest_file_is_queued_and_starts_under_a_limit_on_memory(one):
    (one.work / "lines").write_bytes(b"1\n" * (32 << 20))
    job_id = one.shell("ulimit -v 2000000; gpurun -d --each-line lines sh -c 'echo $0 >>ran'").stdout.strip()
    one.until(lambda: len(ran(one)) > 3, "some lines to run")
    assert f"sweep of {32 << 20} lines" in one.jobs()[int(job_id)]["name"]


def test_a_closed_terminal_gives_the_lines_time_to_save_and_leaves_the_sweep_for_retry_all(one):
    write_lines(one, 2)
    script = f"trap 'touch ending; {UNTIL_GO}; echo 9 >>ran; exit 1' TERM; echo $0 >>ran; {UNTIL_GO}"
    sweep = one.spawn("gpurun", "--each-line", "lines", "sh", "-c", script)
    one.until(lambda: ran(one), "the first line")
    one.signal(sweep.pid, signal.SIGHUP)
    one.until((one.work / "ending").exists, "it to be told to end")
    one.signal(sweep.pid, signal.SIGHUP)
    one.run("gpuctl")  # The sweep has long handled the signal when this returns.
    (one.work / "go").touch()
    assert (sweep.wait(60), ran(one)) == (-signal.SIGHUP, [1, 9])
    assert "job 1: sweep of 2 lines" in one.run("gpuctl", "retry", "--all", "--dry-run").stdout
