"""One process at a time: what /proc says of it, its mark, and a handle that survives the reuse of its pid."""

import fcntl
import os
import resource
import select
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpurun.host import linux
from gpurun.host.system import now, read_small_file

# A mark is a soft limit on file locks: Linux has ignored that limit since 2.4.25, yet hands it down through fork, exec
# and setsid, and shows it to everyone. NO_LEASE marks a process that has left the job in which it was started.
RLIMIT_LOCKS = 10
NO_LEASE = 1 << 52
_MARKS = range(NO_LEASE, 2 * NO_LEASE)  # Small enough to survive as a JSON number in any language.

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")


class Process(NamedTuple):
    pid: int
    start: int
    parent: int
    group: int
    session: int
    stopped: bool


def _stat(pid: int) -> list[bytes] | None:
    """Field N of proc_pid_stat(5) is at N - 3."""
    try:
        return read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split() or None
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def process(pid: int, start: int | None = None) -> Process | None:
    """None if it has ended, cannot be seen, or is not the one that began at `start`."""
    fields = _stat(pid)
    if fields is None or (fields[0] in b"ZX" and int(fields[17]) <= 1):  # A zombie may still have other threads.
        return None
    found = Process(pid, int(fields[19]), int(fields[1]), int(fields[2]), int(fields[3]), fields[0] == b"T")
    return found if start in (None, found.start) else None


def ticks() -> int:
    """The present, on the clock of `Process.start`."""
    return int(now() * os.sysconf("SC_CLK_TCK"))


def started_at(pid: int) -> float:
    """On the boot clock."""
    found = process(pid)
    return found.start / os.sysconf("SC_CLK_TCK") if found else now()


def uids(pid: int) -> tuple[int, ...]:
    """Real, effective, saved and for files. Empty if it has ended."""
    with suppress(OSError):
        return tuple(map(int, read_small_file(f"/proc/{pid}/status").partition(b"\nUid:")[2].split()[:4]))
    return ()


def open_devices(pid: int) -> Iterator[tuple[int, int]]:
    """Major and minor of the character devices that it has open or mapped."""
    for folder in (f"/proc/{pid}/fd", f"/proc/{pid}/map_files"):
        with suppress(OSError):
            for name in os.listdir(folder):
                with suppress(OSError):
                    if stat.S_ISCHR((status := os.stat(f"{folder}/{name}")).st_mode):
                        yield os.major(status.st_rdev), os.minor(status.st_rdev)


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def program(pid: int) -> str:
    """The name of the program, which unlike `comm` is not cut to 15 characters."""
    return os.path.basename("".join(command_line(pid)[:1]).split(" ")[0])[:64]


def command_line(pid: int) -> list[str]:
    with suppress(OSError):
        return [os.fsdecode(word) for word in read_small_file(f"/proc/{pid}/cmdline").removesuffix(b"\0").split(b"\0")]
    return []


def ancestry(pid: int) -> list[int]:
    """`pid`, its parent, and so on."""
    found: list[int] = []
    while pid not in found and (each := process(pid)):
        found.append(pid)
        pid = each.parent
    return found


def new_mark() -> int:
    return _MARKS[1 + int.from_bytes(os.urandom(8), "little") % (len(_MARKS) - 1)]


def mark_of(pid: int) -> int | None:
    try:
        soft = linux.prlimit(pid, RLIMIT_LOCKS)[0]
    except ProcessLookupError:
        return None
    except OSError:  # Somebody else's.
        try:
            soft = int(read_small_file(f"/proc/{pid}/limits").partition(b"Max file locks")[2].split()[0])
        except (OSError, IndexError, ValueError):
            return None
    return soft if soft in _MARKS else None


def mark_limit() -> int:
    """Our own, marked or not, to be put back with `set_mark`."""
    return resource.getrlimit(RLIMIT_LOCKS)[0]


def set_mark(mark: int, pid: int = 0) -> None:
    """Where a hard limit or a sandbox forbids it, the job is known by its group and descendants alone."""
    with suppress(OSError):
        linux.prlimit(pid, RLIMIT_LOCKS, (mark, linux.prlimit(pid, RLIMIT_LOCKS)[1]))


class ProcessHandle:
    """A process by pidfd. Before Linux 5.3, or where seccomp forbids that, `fd` is None and it must be polled."""

    def __init__(self, pid: int, start: int | None = None) -> None:
        self.pid = pid
        self.fd: int | None = None
        with suppress(OSError):
            self.fd = linux.pidfd_open(pid)
        found = process(pid, start)  # After the open, so that the descriptor is of the process that we checked.
        self.start = found.start if found else -1
        if found is None:
            self.close()

    @property
    def alive(self) -> bool:
        if self.fd is None:
            return process(self.pid, self.start) is not None
        return not self._poll(select.POLLIN, 0)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.fd is not None:
                linux.pidfd_send_signal(self.fd, number)
            elif self.alive:
                os.kill(self.pid, number)

    def exit_status(self) -> int | None:
        """Of a process that has ended: from /proc while it is a zombie, and after that from Linux 6.15 on."""
        fields = _stat(self.pid)
        if fields and len(fields) > 49 and int(fields[19]) == self.start:
            if fields[49] != b"0" or fields[32] != b"0":  # Both read as 0 to those who may not look.
                return os.waitstatus_to_exitcode(int(fields[49]))
            self._poll(select.POLLHUP, 50)
        if self.fd is not None:
            with suppress(OSError):
                answer = fcntl.ioctl(self.fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, status = _PIDFD_INFO.unpack(answer)
                return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None
        return None

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _poll(self, event: int, milliseconds: int) -> bool:
        poller = select.poll()
        if self.fd is not None:
            poller.register(self.fd, event)
        return bool(poller.poll(milliseconds))
