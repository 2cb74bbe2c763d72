"""One process at a time: what /proc says of it, its mark, and a handle that survives the reuse of its pid."""

import errno
import fcntl
import os
import resource
import select
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpurun import log
from gpurun.host import linux
from gpurun.host.system import now, read_small_file

# A mark is a soft limit on file locks: Linux has ignored that limit since 2.4.25, yet hands it down through fork, exec
# and setsid, and shows it to everyone. NO_LEASE marks a process that has left the job in which it was started.
RLIMIT_LOCKS = 10
NO_LEASE = 1 << 52
_MARKS = range(NO_LEASE, 2 * NO_LEASE)  # Small enough to survive as a JSON number in any language.

# What /proc raises about a process that has ended, or that we may not look at.
_ENDED_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)

# Indices into what `_stat` returns. Field N of proc_pid_stat(5) is at N - 3.
_STATE, _PARENT, _GROUP, _SESSION = range(4)
_TERMINAL, _FOREGROUND_GROUP = 4, 5
_THREADS = 17
_START = 19
_WAIT_CHANNEL = 32
_EXIT_SIGNAL = 35
_EXIT_CODE = 49
_MAX_STATUS_READS = 50

_DEV_TTY = os.makedev(5, 0)
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")


class Process(NamedTuple):
    """A live process. `start` is in clock ticks since boot, and tells it from a later one with the same pid."""

    pid: int
    start: int
    parent: int
    group: int
    session: int
    stopped: bool
    foreground: int | None = None  # The process group that has its terminal, if it has a terminal.


class ForkCounts(NamedTuple):
    """How many processes and threads have been started since the boot, and the last pid that was issued."""

    total: int
    last_pid: int


def read_proc_file(pid: int, name: str) -> bytes | None:
    """The contents of /proc/PID/NAME, or None if it cannot be read. Do not take None to mean that the process ended."""
    try:
        return read_small_file(f"/proc/{pid}/{name}")
    except _ENDED_OR_HIDDEN:
        return None
    except OSError as error:
        log.warning(f"cannot read /proc/{pid}/{name}", error)
        return None


def _stat(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat that follow the name, or None if the process is gone or hidden.

    Any other error is raised, because taking a live process for a dead one would free a GPU that is in use.
    """
    try:
        return read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split() or None
    except _ENDED_OR_HIDDEN:
        return None


def _is_live(fields: list[bytes]) -> bool:
    return fields[_STATE] not in (b"Z", b"X") or int(fields[_THREADS]) > 1  # A zombie may still have other threads.


def process(pid: int, start: int | None = None) -> Process | None:
    """The process with this pid, or None if it has ended, cannot be seen, or is not the one that began at `start`."""
    fields = _stat(pid)
    if fields is None or not _is_live(fields):
        return None
    if start is not None and start != int(fields[_START]):
        return None
    return Process(
        pid=pid,
        start=int(fields[_START]),
        parent=int(fields[_PARENT]),
        group=int(fields[_GROUP]),
        session=int(fields[_SESSION]),
        stopped=fields[_STATE] == b"T",
        foreground=None if fields[_TERMINAL] == b"0" else int(fields[_FOREGROUND_GROUP]),
    )


def is_process(pid: int) -> bool:
    """Whether a live process has this pid. /proc also answers for the ids of threads."""
    fields = _stat(pid)
    return fields is not None and fields[_EXIT_SIGNAL] != b"-1" and _is_live(fields)


def fork_counts() -> ForkCounts | None:
    """None where the kernel does not tell."""
    with suppress(OSError, ValueError, IndexError), open("/proc/stat", "rb", buffering=0) as file:
        total = int(file.readall().partition(b"\nprocesses ")[2].split()[0])
        counts = ForkCounts(total, int(read_small_file("/proc/sys/kernel/ns_last_pid")))
        return counts if min(counts) > 0 else None
    return None


def is_in_foreground(pid: int, terminal: int) -> bool:
    """Whether the open file `terminal` is the process's controlling terminal, and the process is in its foreground."""
    fields = _stat(pid)
    if fields is None or fields[_GROUP] != fields[_FOREGROUND_GROUP] or not os.isatty(terminal):
        return False
    return os.fstat(terminal).st_rdev in (int(fields[_TERMINAL]), _DEV_TTY)


def ticks() -> int:
    """The current time, on the clock of `Process.start`."""
    return int(now() * os.sysconf("SC_CLK_TCK"))


def uids(pid: int) -> tuple[int, ...]:
    """The real, effective, saved and file system uids of a process, or nothing if it has ended."""
    status = read_proc_file(pid, "status") or b""
    return tuple(map(int, status.partition(b"\nUid:")[2].split()[:4]))


def open_devices(pid: int) -> Iterator[tuple[int, int]]:
    """The major and minor numbers of the character devices that a process has open or mapped.

    An unexpected failure to list them is raised, because an empty answer would free a GPU that is in use.
    """
    for folder in (f"/proc/{pid}/fd", f"/proc/{pid}/map_files"):
        try:
            names = os.listdir(folder)
        except _ENDED_OR_HIDDEN:
            continue
        for name in names:
            try:
                status = os.stat(f"{folder}/{name}")
            except OSError:  # It was closed since the listing, or is a file on a broken mount, and so not a GPU.
                continue
            if stat.S_ISCHR(status.st_mode):
                yield os.major(status.st_rdev), os.minor(status.st_rdev)


def owner(pid: int) -> int | None:
    """The uid that owns a process, or None if the process has ended or cannot be seen."""
    with log.on_failure(f"cannot find the owner of process {pid}", OSError), suppress(*_ENDED_OR_HIDDEN):
        return os.stat(f"/proc/{pid}").st_uid
    return None


def program(pid: int) -> str:
    """The name of the program, which unlike `comm` is not cut to 15 characters."""
    words = command_line(pid)
    if not words:
        return ""
    path = words[0].partition(" ")[0]  # A process that sets its title puts all its arguments in the first word.
    return os.path.basename(path)[:64]


def command_line(pid: int) -> list[str]:
    """The arguments of a process, or nothing if it has ended or cannot be seen."""
    data = read_proc_file(pid, "cmdline")
    if data is None:
        return []
    return [os.fsdecode(word) for word in data.removesuffix(b"\0").split(b"\0")]


def ancestry(pid: int) -> list[int]:
    """`pid`, its parent, and so on."""
    chain: list[int] = []
    while pid not in chain:  # A pid that is reused while we walk could make a cycle.
        current = process(pid)
        if current is None:
            break
        chain.append(pid)
        pid = current.parent
    return chain


def new_mark() -> int:
    """A random mark, which is never NO_LEASE."""
    job_marks = _MARKS[1:]
    return job_marks[int.from_bytes(os.urandom(8), "little") % len(job_marks)]


def mark_of(pid: int) -> int | None:
    """The mark of a process, or None if it has none or cannot be seen."""
    try:
        soft_limit = linux.prlimit(pid, RLIMIT_LOCKS)[0]
    except ProcessLookupError:
        return None
    except OSError:  # The call is refused for another user's process, but /proc shows its limits to everyone.
        limits = read_proc_file(pid, "limits") or b""
        try:
            soft_limit = int(limits.partition(b"Max file locks")[2].split()[0])
        except (IndexError, ValueError):  # The process has ended, or the limit is "unlimited".
            return None
    return soft_limit if soft_limit in _MARKS else None


def mark_limit() -> int:
    """This process's own soft limit, whether or not it is a mark, so that `set_mark` can restore it later."""
    return resource.getrlimit(RLIMIT_LOCKS)[0]


def set_mark(mark: int, pid: int = 0) -> None:
    """Mark a process, by default this one.

    Where a hard limit or a sandbox forbids that, the job is known by its process group and descendants alone.
    """
    try:
        hard_limit = linux.prlimit(pid, RLIMIT_LOCKS)[1]
        linux.prlimit(pid, RLIMIT_LOCKS, (mark, hard_limit))
    except OSError as error:
        if error.errno not in (errno.ESRCH, errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS):
            log.warning(f"cannot mark process {pid or os.getpid()}", error)


class ProcessHandle:
    """A process by pidfd. Before Linux 5.3, or where seccomp forbids that, `fd` is None and it must be polled."""

    def __init__(self, pid: int, start: int | None = None) -> None:
        self.pid = pid
        self.fd: int | None = None
        with suppress(OSError):  # Whatever the cause, polling gives the same answers.
            self.fd = linux.pidfd_open(pid)
        # Checked after the open. If the pid was reused in between, the descriptor would be of an unchecked process.
        running = process(pid, start)
        self.start = running.start if running else -1
        if running is None:
            self.close()

    @property
    def alive(self) -> bool:
        if self.fd is None:
            return process(self.pid, self.start) is not None
        return not self._poll(select.POLLIN, 0)

    def send(self, signum: int) -> None:
        """Send a signal, unless the process has ended or we may not signal it."""
        with suppress(ProcessLookupError, PermissionError):
            if self.fd is not None:
                linux.pidfd_send_signal(self.fd, signum)
            elif self.alive:
                os.kill(self.pid, signum)

    def exit_status(self) -> int | None:
        """The exit status of the ended process, or None if the kernel does not tell it.

        /proc has it while the process is a zombie. After that the pidfd has it, from Linux 6.15 on.
        """
        for _ in range(_MAX_STATUS_READS):
            fields = _stat(self.pid)
            if not fields or len(fields) <= _EXIT_CODE or int(fields[_START]) != self.start:
                break
            # Both read as 0 if we may not look, and for a moment while a process that has succeeded exits.
            if fields[_EXIT_CODE] != b"0" or fields[_WAIT_CHANNEL] != b"0":
                return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE]))
            self._poll(select.POLLHUP, 1)  # The pidfd has the status only once the parent has reaped the process.
        return self._exit_status_from_pidfd()

    def _exit_status_from_pidfd(self) -> int | None:
        if self.fd is None:
            return None
        try:
            answer = fcntl.ioctl(self.fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        except OSError:  # Older kernels refuse this, with an errno that depends on their version.
            return None
        mask, status = _PIDFD_INFO.unpack(answer)
        return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _poll(self, event: int, milliseconds: int) -> bool:
        poller = select.poll()
        if self.fd is not None:
            poller.register(self.fd, event)
        return bool(poller.poll(milliseconds))
