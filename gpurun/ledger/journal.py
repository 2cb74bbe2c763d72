"""Files of JSON lines that are only appended to. Each user has one of each kind, which is rotated when it is full."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from gpurun import codec, log
from gpurun.ledger.folder import Folder
from gpurun.units import whole

T = TypeVar("T")
ROTATE_AT = 8 << 20


class File(NamedTuple):
    """One file of a journal, with the user that it is about and the time of day when it was last written."""

    folder: Folder
    name: str
    uid: int
    written: float

    def written_since(self, since: float) -> bool:
        """Whether it may have lines from that time on. A file system may round its time down by up to a second."""
        return self.written + 1 >= since


def append(folder: Folder, kind: str, uid: int, line: bytes, *, keep: int) -> None:
    """Add a line to this user's file, or raise OSError. `keep` is how many rotated files the user may have."""
    name = folder.own_name(kind, uid)
    status = folder.status(name)
    if status and status.st_size >= ROTATE_AT:
        _rotate(folder, kind, name, keep)
    if folder.status(name) is None:
        with suppress(FileExistsError):  # Another of this user's processes has just created it.
            os.close(folder.create(name))
    fd = folder.open(name, os.O_RDWR | os.O_APPEND)
    try:
        _append_line(fd, line)
    finally:
        os.close(fd)


def _append_line(fd: int, line: bytes) -> None:
    """Append with a single write, so that lines from different processes cannot interleave."""
    size = os.fstat(fd).st_size
    if size > 0 and os.pread(fd, 1, size - 1) != b"\n":  # A crash tore the last line, which must not spoil this one.
        line = b"\n" + line
    if os.write(fd, line) < len(line):
        raise OSError("only a part of the line was written, so the disk may be full")


def _rotate(folder: Folder, kind: str, name: str, keep: int) -> None:
    """Rename a full file to `KIND-old.UID.N`, and remove all but the last `keep` of those."""
    prefix = f"{kind}-old.{name.split('.')[1]}."
    suffixes = (old.removeprefix(prefix) for old in folder.names() if old.startswith(prefix))
    serials = sorted(serial for suffix in suffixes if (serial := whole(suffix)))
    serials.append(max(serials, default=0) + 1)
    os.rename(name, f"{prefix}{serials[-1]}", src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    for serial in serials[:-keep]:
        folder.remove(f"{prefix}{serial}")


def files(folder: Folder, kind: str) -> list[File]:
    """Every user's files of this kind, the rotated ones too."""
    found = []
    for name in folder.names():
        if name.startswith((f"{kind}.", f"{kind}-old.")) and (status := folder.status(name)):
            found.append(File(folder, name, folder.owner(status, name.split(".")[1]), status.st_mtime))
    return found


def contents(file: File) -> tuple[bytes, int]:
    """The file's data, and the user that it is about as of now. The data is empty if it cannot be read."""
    try:
        fd = file.folder.open(file.name)
    except (FileNotFoundError, PermissionError, BlockingIOError):  # It has just been rotated, or its owner hides it.
        return b"", file.uid
    except OSError as error:
        log.warning(f"cannot read {file.name} in {file.folder.path}", error)
        return b"", file.uid
    with open(fd, "rb") as stream:
        status = os.fstat(fd)
        stream.seek(max(status.st_size - 2 * ROTATE_AT, 0))
        return stream.read(2 * ROTATE_AT), file.folder.owner(status, file.uid)


def read(file: File, kind: type[T]) -> Iterator[T]:
    """The file's lines as named tuples, the oldest first. A field `uid` is the file's user. Junk is skipped."""
    data, uid = contents(file)
    for line in data.splitlines():
        with suppress(ValueError):
            yield codec.build(kind, codec.parse(line) | {"uid": uid})
