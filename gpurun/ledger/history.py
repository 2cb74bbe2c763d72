"""Ended jobs: one JSON line each, appended to a file of the job's owner."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress

from gpurun import codec, log
from gpurun.ledger import journal
from gpurun.ledger.folder import Folder
from gpurun.ledger.journal import File
from gpurun.model.ticket import Record

VERSION = 1
KEEP = 64  # Rotated files for each user: over a million jobs.
KIND = "history"
IMPORTED = "imported"  # In root's ledger: the copies of the cooperative ledger's records that an install has made.


def append(folder: Folder, record: Record) -> bool:
    """Add a record to its user's history, and return whether that succeeded. A failure is logged."""
    with log.on_failure(f"cannot add job {record.id} to the history in {folder.path}", OSError):
        write(folder, record)
        return True
    return False


def write(folder: Folder, record: Record) -> None:
    """Add a record to its user's history, or raise OSError."""
    journal.append(folder, KIND, record.uid, codec.stored(record, VERSION), keep=KEEP)


def files(folder: Folder, *others: Folder) -> list[File]:
    """Every user's files, the last written first. Imported ones count only in `folder`, as they are copies."""
    found = [file for each in (folder, *others) for file in journal.files(each, KIND)]
    if folder.root_only:
        found += journal.files(folder, IMPORTED)
    return sorted(found, key=lambda file: -file.written)


def read(file: File, containing: bytes = b"", job_ids: Container[int] | None = None) -> Iterator[Record]:
    """The records that have `containing` in their lines and one of these ids, the newest first. Junk is skipped."""
    data, uid = journal.contents(file)
    for line in _lines_with(containing, data) if containing else reversed(data.splitlines()):
        if job_ids is None or _id_in(line) in job_ids:
            with suppress(ValueError):
                yield codec.build(Record, codec.parse(line) | {"uid": uid})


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
        if job_ids and file.written_since(since):
            for record in read(file, job_ids=job_ids):
                found.setdefault(record.id, record)
    return found


def find(folder: Folder, job_id: int, uid: int | None = None, since: float = 0) -> Record | None:
    """The last record of a job. Knowing whose it is, and when it arrived, saves reading most files."""
    for file in files(folder):
        if uid in (None, file.uid) and file.written_since(since):
            for record in read(file, b'"id":%d,' % job_id):
                if record.id == job_id and record.ended + 1 >= since:
                    return record
    return None
