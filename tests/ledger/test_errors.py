"""Unexpected errors from the kernel are logged, and never make a GPU in use look free."""

import errno
import fcntl
import os
import signal

import pytest

from gpurun import log
from gpurun.host import cgroups, processes, system
from gpurun.ledger import history, locks
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import EXITED, Record


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(log, "warning", lambda message, cause=None: messages.append(message))
    return messages


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(("code", "populated"), [(errno.ENOENT, False), (errno.ENODEV, False), (errno.EMFILE, True)])
def test_only_a_cgroup_that_is_gone_counts_as_empty(tmp_path, monkeypatch, warnings, code, populated):
    monkeypatch.setattr(cgroups, "root", lambda: str(tmp_path))
    monkeypatch.setattr(system, "read_small_file", failing(code))
    assert cgroups.is_populated("/job") == populated
    assert bool(warnings) == populated


def test_a_listing_that_fails_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "root", lambda: str(tmp_path))
    assert cgroups.pids("/gone") == []
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", failing(errno.EMFILE))
        patch.setattr(os, "listdir", failing(errno.EMFILE))
        with pytest.raises(OSError, match="Too many open files"):
            cgroups.pids("/job")
        with pytest.raises(OSError, match="Too many open files"):
            list(processes.open_devices(os.getpid()))


@pytest.mark.parametrize("write", [failing(errno.ENOSPC), lambda fd, data: 1], ids=["refused", "cut short"])
def test_a_lost_line_of_history_is_logged(tmp_path, monkeypatch, warnings, write):
    folder = Folder(str(tmp_path), follow=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        history.append(folder, Record(7, os.geteuid(), EXITED, 0.0, 1.0))
    folder.close()
    assert warnings == [f"cannot add job 7 to the history in {tmp_path}"]


def test_nothing_is_written_to_the_log_while_the_mutex_is_held(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = Folder(str(tmp_path), follow=True)
    with locks.mutex(folder):
        log.warning("under the mutex")
        assert not os.path.exists(log.user_path())
    folder.close()
    assert "under the mutex" in (tmp_path / "gpurun/gpurun.log").read_text()


def test_odd_files_in_the_ledger_neither_stop_a_launch_nor_fill_the_log(one):
    one.run("gpurun", "true")
    (one.ledger / "reader.".ljust(255, "1")).touch()
    leased = [os.open(one.ledger / name, os.O_CREAT | os.O_WRONLY) for name in ("account.5", "history.5", "9.lock")]
    try:
        for fd in leased:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # This is ignored, and SIGIO would end the test.
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        assert one.mask() == "0"
        one.run("gpuctl", "history")
    finally:
        for fd in leased:
            os.close(fd)
    assert not one.log_path().exists()
