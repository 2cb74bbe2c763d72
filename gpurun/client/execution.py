"""Replacing this process with a job's command. The thin client imports this, so it imports nothing slow."""

import _signal
import errno
import fcntl
import os
import resource

from gpurun.errors import NotFound, NotRunnable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import NoReturn

O_PATH = 0o10000000  # As in `host.linux`, which loads ctypes.
_RLIMIT_LOCKS = 10  # The job's mark. See `host.processes`.
_LOCK_FD = 500  # Above the numbers that scripts redirect, and below what select() can take.


def execute(
    path: bytes,
    words: list[bytes],
    variables: "Mapping[bytes, bytes]",
    mark: int,
    cpus: "Sequence[int]",
    locks: "Sequence[int]",
) -> "NoReturn":
    """Take the job's mark, CPUs and locks, and execute the command. Raises NotFound or NotRunnable."""
    try:  # noqa: SIM105
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    except (ValueError, OSError):  # A hard limit or a sandbox forbids it. The job is then known by its other signs.
        pass
    if cpus:
        os.sched_setaffinity(0, cpus)
    lowest = _LOCK_FD if resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * _LOCK_FD else 3
    for lock in locks:
        fcntl.fcntl(lock, fcntl.F_DUPFD, lowest)  # Unlike the original, the copy stays open after the exec.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and keeps no record of what they were.
        _signal.signal(number, _signal.SIG_DFL)
    try:
        _exec(path, words, variables)
    except OSError as error:
        from gpurun.text import printable

        shown = printable(os.fsdecode(path))
        if isinstance(error, FileNotFoundError) and not os.path.exists(path):
            raise NotFound(
                f"{shown} was there when the job was queued, but is gone now.\n"
                "If its folder has been replaced, enter it again with cd, and repeat the command."
            ) from None
        if isinstance(error, FileNotFoundError):
            raise NotFound(
                f"{shown} needs an interpreter that was not found.\nCheck its #! line, and its line endings."
            ) from None
        raise NotRunnable(f"cannot run {shown}: {error.strerror}.") from None


def _exec(path: bytes, words: list[bytes], variables: "Mapping[bytes, bytes]") -> "NoReturn":
    """Execute the file. As with execvp, a script that has no #! line runs under sh."""
    try:
        os.execve(path, words, variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC or _is_binary(path):
            raise
        os.execve(b"/bin/sh", [b"sh", path, *words[1:]], variables)


def _is_binary(path: bytes) -> bool:
    with open(path, "rb") as file:
        first_line = file.read(128).partition(b"\n")[0]
    return b"\0" in first_line
