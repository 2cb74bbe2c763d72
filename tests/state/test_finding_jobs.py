"""What commands say about a job while its files in the ledger are half made, half removed or damaged."""

import json
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest
from harness import HOLD, is_alive, wait_until

from gpurun.ledger import locks

PAUSE = """
import os, time
def pause_before(owner, name, when=lambda *_: True):
    original = getattr(owner, name)
    def paused(*arguments):
        if when(*arguments):
            open({folder!r} + "/paused", "w").close()
            while not os.path.exists({folder!r} + "/go"):
                time.sleep(0.02)
        return original(*arguments)
    setattr(owner, name, paused)
"""


def pausing(box, code):
    """An environment in which the step that `code` names makes the file `paused`, and waits for the file `go`."""
    return box.patched(PAUSE.format(folder=str(box.work)) + code)


def until_paused(box):
    box.until((box.work / "paused").exists, "the keeper to pause")


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_job_whose_ticket_is_just_being_made_is_still_the_job_that_was_queued(one, is_locked):
    job_id = one.detach("--hold", "echo", "ran")
    path = one.ledger / f"{job_id}.lock"
    with path.open("w") as lock:  # A keeper creates this file, locks it, and only then writes the data.
        if is_locked:
            locks.take(lock.fileno(), locks.KEEPER)
        assert one.json("why", job_id)["state"] == "held"
        assert one.run("gpuctl", "logs", job_id).stdout == ""
        assert "Would wait" in one.run("gpurun", "--dry-run", "-w", "--after", job_id, "true").stdout
        path.unlink(missing_ok=True)
    follower = one.detach("--after", job_id, "true")
    one.run("gpuctl", "release", job_id)
    one.run("gpuctl", "wait", job_id, follower)


def test_a_running_job_that_has_lost_its_keeper_and_its_data_is_not_said_to_have_ended(one):
    job = one.hold()
    one.kill_keeper(job.id)
    (one.ledger / f"{job.id}.json").unlink()
    assert "has no keeper" in one.run("gpuctl", "cancel", job.id, status=125).stderr
    assert job.finish() == 0


@pytest.mark.parametrize("flags", [(), ("--no-gpu",)])
def test_a_job_that_has_closed_its_descriptors_can_be_cancelled_while_its_data_is_damaged(one, flags):
    code = "import os, time; os.closerange(3, 4096); os.mkdir('started'); time.sleep(600)"
    job_id = one.detach(*flags, sys.executable, "-c", code)
    one.until((one.work / "started").exists, "the job to start")
    (one.ledger / f"{job_id}.json").write_text("")
    assert "had just ended" not in one.run("gpuctl", "cancel", job_id).stderr
    assert one.record(job_id)["cause"] == "cancelled"


def test_a_job_whose_data_a_power_cut_has_emptied_is_lost(one):
    job = one.hold()
    one.power_cut()
    (one.ledger / f"{job.id}.json").write_text("")
    assert "was lost: the machine went down" in one.run("gpuctl", "why", job.id).stdout


def test_a_job_whose_ticket_is_finished_during_the_lookup_is_found_with_its_data(one):
    job_id = one.detach("sh", "-c", "echo ran; touch started; exec sleep 600")
    one.until((one.work / "started").exists, "the job to start")
    first_read_is_early = (
        "from gpurun.ledger.tickets import Tickets\n"
        "load, reads = Tickets.load, []\n"
        "Tickets.load = lambda *arguments: reads.append(1) or (load(*arguments) if len(reads) > 1 else None)"
    )
    assert one.run("gpuctl", "logs", job_id, env=one.patched(first_read_is_early)).stdout == "ran\n"


@pytest.mark.parametrize("has_new_lock", [False, True])
def test_a_background_job_that_has_lost_its_supervisor_and_its_data_keeps_running_on_its_gpu(one, has_new_lock):
    job_id = one.detach("--retries", 1, "sh", "-c", "echo $$ >draft; mv draft pid; exec sleep 600")
    one.until((one.work / "pid").exists, "the job to start")
    others = [each for each in psutil.Process().children(recursive=True) if each.name().startswith("gpurun")]
    one.kill_all_but(int((one.work / "pid").read_text()))
    wait_until(lambda: not any(is_alive(each.pid) for each in others), "gpurun's processes to die")
    (one.ledger / f"{job_id}.json").unlink()
    if has_new_lock:  # Its keeper has died as it began to put the deleted files back.
        (one.ledger / f"{job_id}.lock").unlink()
        (one.ledger / f"{job_id}.lock").touch()
    assert "no GPU is free" in one.run("gpurun", "true", status=None).stderr
    one.run("gpuctl")
    with closing(sqlite3.connect(one.spool())) as spool:
        assert spool.execute("SELECT state FROM jobs").fetchall() == [("running",)]


@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_a_job_that_is_in_the_history_has_ended_though_its_ticket_remains(one, flags):
    env = pausing(one, "from gpurun.state import accounting; pause_before(accounting, 'unlist')")
    one.spawn("gpurun", *flags, "true", env=env)
    until_paused(one)
    assert one.json("why", 1)["state"] == "ended"


def test_a_preempted_job_is_not_lost_while_its_ticket_is_removed_for_it_to_wait_in_the_spool(one):
    code = (
        "from gpurun.background.supervisor import Supervisor; Supervisor._requeue = lambda *_: False\n"
        "from gpurun.ledger.folder import Folder; pause_before(Folder, 'remove', lambda _, name: name == '1.json')"
    )
    env = pausing(one, code)
    one.detach("--preemptible", "sh", "-c", "touch started; exec sleep 600", env=env)
    one.until((one.work / "started").exists, "the job to start")
    one.spawn("gpurun", "-w", *HOLD, env=env)
    until_paused(one)
    assert one.json("why", 1)["state"] == "waiting"


@pytest.mark.root
def test_a_preempted_line_is_not_lost_for_those_who_cannot_see_its_processes(one):
    """They have only the lock file to go by, and the line gets a new one as it joins the queue again."""
    code = (
        "from gpurun.ledger import locks\n"
        f"was_queued = lambda: os.path.exists({str(one.ledger / '2.json')!r})\n"
        "is_lines_lock = lambda fd: '2.lock' in os.readlink(f'/proc/self/fd/{fd}')\n"
        "pause_before(locks, 'take', lambda fd, byte: byte == locks.KEEPER and is_lines_lock(fd) and was_queued())"
    )
    env = pausing(one, code)
    one.detach("--preemptible", "--grid", "n=600", "sh", "-c", "touch started; exec sleep $0", "{n}", env=env)
    one.until((one.work / "started").exists, "the line to start")
    one.spawn("gpurun", "-w", *HOLD, env=env)
    until_paused(one)
    answer = one.run("unshare", "-pf", "--mount-proc", "gpuctl", "why", 2, "--json").stdout
    assert json.loads(answer)["state"] == "waiting"


def test_a_background_job_that_has_ended_is_not_said_to_wait_until_it_is_recorded(one):
    job_id = one.detach("true", env=pausing(one, "from gpurun.ledger import history; pause_before(history, 'write')"))
    until_paused(one)
    assert "has just ended" in one.run("gpuctl", "why", job_id, status=125).stderr
    (one.work / "go").touch()
    one.record(job_id)
    assert one.json("why", job_id)["state"] == "ended"
