"""Ended jobs: one JSON line each, appended to a file of the job's owner."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Record
from gpurun.units import whole

VERSION = 1
ROTATE_AT = 8 << 20
KEEP = 64  # Rotated files for each user: over a million jobs.
_KIND = "history"
_ROTATED = "history-old"


class File(NamedTuple):
    folder: Folder
    name: str
    uid: int
    written: float


def append(folder: Folder, record: Record) -> None:
    """A full disk loses the record, which is no reason to keep a GPU from being released."""
    with suppress(OSError):
        name = folder.own_name(_KIND, record.uid)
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
    prefix = f"{_ROTATED}.{name.split('.')[1]}."
    suffixes = (old.removeprefix(prefix) for old in folder.names() if old.startswith(prefix))
    numbers = sorted(filter(None, map(whole, suffixes)))
    os.rename(name, f"{prefix}{numbers[-1] + 1 if numbers else 1}", src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    for number in numbers[: max(len(numbers) + 1 - KEEP, 0)]:
        folder.remove(f"{prefix}{number}")


def files(*folders: Folder) -> list[File]:
    """Every user's files, the last written first."""
    found = [
        File(folder, name, folder.owner(status, name.split(".")[1]), status.st_mtime)
        for folder in folders
        for name in folder.names()
        if name.startswith((f"{_KIND}.", f"{_ROTATED}.")) and (status := folder.status(name))
    ]
    return sorted(found, key=lambda file: -file.written)


def read(file: File, containing: bytes = b"") -> Iterator[Record]:
    """Newest first. A line that cannot be read is skipped."""
    try:
        fd = file.folder.open(file.name)
    except OSError:
        return
    with open(fd, "rb") as stream:
        status = os.fstat(fd)
        stream.seek(max(status.st_size - 2 * ROTATE_AT, 0))
        data = stream.read(2 * ROTATE_AT)
    owner = {"uid": file.folder.owner(status, file.uid)}
    for line in reversed(data.splitlines()) if containing in data else ():
        if containing in line:
            with suppress(ValueError):
                yield codec.build(Record, codec.parse(line) | owner)


def find(folder: Folder, number: int, uid: int | None = None, since: float = 0) -> Record | None:
    """The last record of a job. Knowing whose it is, and when it arrived, saves reading most files."""
    for file in files(folder):
        if uid in (None, file.uid) and file.written + 1 >= since:
            for record in read(file, b'"id":%d,' % number):
                if record.id == number and record.ended + 1 >= since:
                    return record
    return None
