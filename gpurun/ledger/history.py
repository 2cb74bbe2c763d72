"""Ended jobs: one JSON line each, appended to a file of the job's owner."""

import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from gpurun import codec, log
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Record
from gpurun.units import whole

VERSION = 1
ROTATE_AT = 8 << 20
KEEP = 64  # Rotated files for each user: over a million jobs.
_KIND = "history"
_ROTATED = "history-old"


class File(NamedTuple):
    """A history file, with the user that it is about and the time of day when it was last written."""

    folder: Folder
    name: str
    uid: int
    written: float


def append(folder: Folder, record: Record) -> bool:
    """Add a record to its user's history, and return whether that succeeded. A failure is logged."""
    with log.on_failure(f"cannot add job {record.id} to the history in {folder.path}", OSError):
        write(folder, record)
        return True
    return False


def write(folder: Folder, record: Record) -> None:
    """Add a record to its user's history, or raise OSError."""
    name = folder.own_name(_KIND, record.uid)
    status = folder.status(name)
    if status and status.st_size >= ROTATE_AT:
        _rotate(folder, name)
    if folder.status(name) is None:
        with suppress(FileExistsError):  # Another of this user's keepers has just created it.
            os.close(folder.create(name))
    fd = folder.open(name, os.O_RDWR | os.O_APPEND)
    try:
        _append_line(fd, codec.stored(record, VERSION))
    finally:
        os.close(fd)


def _append_line(fd: int, line: bytes) -> None:
    """Append with a single write, so that lines from different processes cannot interleave."""
    size = os.fstat(fd).st_size
    if size > 0 and os.pread(fd, 1, size - 1) != b"\n":  # A crash tore the last line, which must not spoil this one.
        line = b"\n" + line
    if os.write(fd, line) < len(line):
        raise OSError("only a part of the line was written, so the disk may be full")


def _rotate(folder: Folder, name: str) -> None:
    """Rename a full file to `history-old.UID.N`, and remove all but the last KEEP of those."""
    prefix = f"{_ROTATED}.{name.split('.')[1]}."
    suffixes = (old.removeprefix(prefix) for old in folder.names() if old.startswith(prefix))
    serials = sorted(serial for suffix in suffixes if (serial := whole(suffix)))
    serials.append(max(serials, default=0) + 1)
    os.rename(name, f"{prefix}{serials[-1]}", src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    for serial in serials[:-KEEP]:
        folder.remove(f"{prefix}{serial}")


def files(*folders: Folder) -> list[File]:
    """Every user's files, the last written first."""
    history_files = []
    for folder in folders:
        for name in folder.names():
            if name.startswith((f"{_KIND}.", f"{_ROTATED}.")) and (status := folder.status(name)):
                uid = folder.owner(status, name.split(".")[1])
                history_files.append(File(folder, name, uid, status.st_mtime))
    return sorted(history_files, key=lambda file: -file.written)


def read(file: File, containing: bytes = b"", job_ids: Container[int] | None = None) -> Iterator[Record]:
    """The records that have `containing` in their lines and one of these ids, the newest first. Junk is skipped."""
    try:
        fd = file.folder.open(file.name)
    except (FileNotFoundError, PermissionError, BlockingIOError):  # It has just been rotated, or its owner hides it.
        return
    except OSError as error:
        log.warning(f"cannot read {file.name} in {file.folder.path}", error)
        return
    with open(fd, "rb") as stream:
        status = os.fstat(fd)
        stream.seek(max(status.st_size - 2 * ROTATE_AT, 0))
        data = stream.read(2 * ROTATE_AT)
    owner = {"uid": file.folder.owner(status, file.uid)}
    for line in _lines_with(containing, data) if containing else reversed(data.splitlines()):
        if job_ids is None or _id_in(line) in job_ids:
            with suppress(ValueError):
                yield codec.build(Record, codec.parse(line) | owner)


def _lines_with(text: bytes, data: bytes) -> Iterator[bytes]:
    """The last first. This is much quicker than splitting all of `data`."""
    end = len(data)
    while (found := data.rfind(text, 0, end)) >= 0:
        end, line_end = data.rfind(b"\n", 0, found) + 1, data.find(b"\n", found)
        yield data[end:line_end] if line_end >= 0 else data[end:]


def _id_in(line: bytes) -> int:
    match = re.search(rb'"id":([0-9]{1,9}),', line)
    return int(match[1]) if match else 0


def find_all(folder: Folder, job_ids: Container[int], since: float = 0) -> dict[int, Record]:
    """The last record of each of these jobs that has one."""
    found: dict[int, Record] = {}
    for file in files(folder):
        if job_ids and file.written + 1 >= since:
            for record in read(file, job_ids=job_ids):
                found.setdefault(record.id, record)
    return found


def find(folder: Folder, job_id: int, uid: int | None = None, since: float = 0) -> Record | None:
    """The last record of a job. Knowing whose it is, and when it arrived, saves reading most files."""
    for file in files(folder):
        if uid in (None, file.uid) and file.written + 1 >= since:
            for record in read(file, b'"id":%d,' % job_id):
                if record.id == job_id and record.ended + 1 >= since:
                    return record
    return None
