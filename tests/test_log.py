"""The log of gpurun's own processes."""

import logging
import os
import stat

import pytest
from enforced_site import ANN, BOB

from gpurun import log, log_file


def test_nothing_is_written_while_all_is_well(one):
    holder, waiter = one.hold("-t", "1h"), one.queue()
    detached = one.detach("true")
    one.refusal(status=75)
    one.run("gpuctl", "cancel", holder.id)
    waiter.started().finish()
    one.run("gpuctl", "wait", detached)
    assert not one.log_path().exists()


def test_debugging_logs_each_step_in_a_private_file_and_no_secret(one):
    holder = one.hold()
    job = one.spawn("gpurun", "-w", "true", "--token", "hunter2", env={"GPURUN_DEBUG": "1"})
    one.until_said(job, "is waiting")
    holder.finish()
    one.until(lambda: "job 2 has ended" in one.log_path().read_text(), "the last step")
    text = one.log_path().read_text()
    steps = [text.index(step) for step in ("request for pid", "job 2 waits", "job 2 was granted", "job 2 has ended")]
    assert steps == sorted(steps) and "hunter2" not in text and "job 1 " not in text
    assert stat.S_IMODE(one.log_path().stat().st_mode) == 0o600


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/full", path)])
def test_a_log_that_cannot_be_written_disturbs_no_job(one, make):
    one.log_path().parent.mkdir(parents=True)
    make(one.log_path())
    done = one.run("gpurun", "echo", "ran", env={"GPURUN_DEBUG": "1"})
    assert (done.stdout, done.stderr, one.record(1)["cause"]) == ("ran\n", "", "exited")


@pytest.mark.root
def test_root_does_not_log_in_the_home_of_another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert log.user_path() == str(tmp_path / "state/gpurun/gpurun.log")
    os.chown(tmp_path, ANN, ANN)
    assert log.user_path() == os.path.expanduser("~root/.local/state/gpurun/gpurun.log")


def test_it_is_rotated_and_stays_small(tmp_path):
    path = str(tmp_path / "gpurun.log")
    for number in range(800):
        log_file.append(path, logging.WARNING, f"{'x' * 1000} entry {number}", None, public=False)
    assert sorted(os.listdir(tmp_path)) == ["gpurun.log", "gpurun.log.1"]
    assert all(file.stat().st_size <= 256 << 10 for file in tmp_path.iterdir())
    numbers = [int(line.rpartition(" ")[2]) for line in log_file.read(path)]
    assert len(numbers) > 200 and numbers == list(range(numbers[0], 800))


@pytest.mark.root
def test_roots_keeper_logs_for_each_user_and_never_in_their_home(site):
    site.run("gpurun", "true", uid=ANN, env={"GPURUN_DEBUG": "1"})
    site.record(1)
    for uid, shown in ((ANN, True), (None, True), (BOB, False)):
        assert ("job 1 was granted" in site.run("gpuctl", "doctor", "--log", uid=uid).stdout) is shown
    assert not any(path.stat().st_uid == 0 for path in site.work.glob("home*/**/*"))
