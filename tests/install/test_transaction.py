"""Undoing an install that fails half way."""

import pytest

from gpurun import log, log_file
from gpurun.errors import GpurunError
from gpurun.install.transaction import transaction


def test_a_file_that_cannot_be_restored_is_reported_and_its_backup_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    restored, blocked = tmp_path / "restored", tmp_path / "blocked"
    for path in (restored, blocked):
        path.write_text(f"old {path.name}")

    with pytest.raises(GpurunError, match="could not be undone"), transaction() as changes:
        changes.write(str(restored), b"new")
        changes.remove(str(blocked))
        blocked.mkdir()
        raise GpurunError("a later step failed.")

    assert restored.read_text() == "old restored"
    (backup,) = tmp_path.glob(".gpurun-*")
    assert backup.read_text() == "old blocked"
    assert str(backup) in "".join(log_file.read(log.user_path()))
