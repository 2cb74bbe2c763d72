"""Ended jobs: one JSON line each, appended to a file of the job's owner."""

import os
from collections.abc import Iterator
from contextlib import suppress

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Record

VERSION = 1
ROTATE_AT = 8 << 20
KEEP = 64  # Rotated files for each user: over a million jobs.
_KIND = "history"
_ROTATED = "history-old"


def append(folder: Folder, record: Record) -> None:
    """A full disk loses the record, which is no reason to keep a GPU from being released."""
    with suppress(OSError):
        name = folder.own_name(_KIND)
        status = folder.status(name)
        if status and status.st_size >= ROTATE_AT:
            _rotate(folder, name)
        if folder.status(name) is None:
            with suppress(FileExistsError):
                os.close(folder.create(name))
        fd = folder.open(name, os.O_RDWR | os.O_APPEND)
        try:
            size = os.fstat(fd).st_size
            torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
            os.write(fd, b"\n" * torn + codec.stored(record, VERSION))
        finally:
            os.close(fd)


def _rotate(folder: Folder, name: str) -> None:
    prefix = f"{_ROTATED}.{os.geteuid()}."
    suffixes = (old.removeprefix(prefix) for old in folder.names() if old.startswith(prefix))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isascii() and suffix.isdigit())
    os.rename(name, f"{prefix}{numbers[-1] + 1 if numbers else 1}", src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    for number in numbers[: max(len(numbers) + 1 - KEEP, 0)]:
        folder.remove(f"{prefix}{number}")


def files(folder: Folder) -> list[tuple[str, os.stat_result]]:
    """Every user's files, the last written first."""
    names = (name for name in folder.names() if name.startswith((f"{_KIND}.", f"{_ROTATED}.")))
    found = [(name, status) for name in names if (status := folder.status(name))]
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def read(folder: Folder, name: str, containing: bytes = b"") -> Iterator[Record]:
    """One file's records, newest first. A line that cannot be read is skipped."""
    try:
        fd = folder.open(name)
    except OSError:
        return
    with open(fd, "rb") as file:
        status = os.fstat(fd)
        file.seek(max(status.st_size - 2 * ROTATE_AT, 0))
        data = file.read(2 * ROTATE_AT)
    for line in reversed(data.splitlines()) if containing in data else ():
        if containing in line:
            with suppress(ValueError):
                yield codec.build(Record, codec.parse(line) | {"uid": status.st_uid})


def find(folder: Folder, number: int, uid: int | None = None, since: float = 0) -> Record | None:
    """The last record of a job. Knowing whose it is, and when it arrived, saves reading most files."""
    for name, status in files(folder):
        if uid in (None, status.st_uid) and status.st_mtime + 1 >= since:
            for record in read(folder, name, b'"id":%d,' % number):
                if record.id == number and record.ended + 1 >= since:
                    return record
    return None
