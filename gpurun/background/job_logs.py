"""Where the output of background jobs and sweeps goes."""

import errno
import os
import time
from contextlib import suppress

from gpurun import paths
from gpurun.errors import GpurunError, LedgerError, UsageError
from gpurun.host.daemon import above_stdio
from gpurun.text import printable

_TRANSIENT = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE, errno.EROFS)


def new_name() -> str:
    """An unused path with no extension. A job's id is not unique enough, as machines may share a home folder."""
    return os.path.join(paths.state_folder(), time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex())


def make_folder(path: str) -> None:
    """Make a private folder for logs, unless it exists."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise _kind_for(error)(
            f"cannot make the log folder {printable(path)}: {error.strerror}.\n"
            "Set XDG_STATE_HOME to a folder of yours, or name a log with -o FILE."
        ) from None


def open_log(path: str, *, named: bool = False) -> int:
    """Open a log for appending, so that nothing is ever overwritten. A new file is private.

    Its folder is made if it is missing, unless the user has `named` the log.
    """
    if not named:
        make_folder(os.path.dirname(path))
    # With O_NONBLOCK, opening a FIFO that has no reader fails instead of hanging.
    try:
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK | os.O_CLOEXEC, 0o600)
    except OSError as error:
        raise _kind_for(error)(
            f"cannot write the log {printable(path)}: {error.strerror}.\nName another with -o FILE."
        ) from None
    os.set_blocking(fd, True)
    return above_stdio(fd)


def create(path: str, *, named: bool = False) -> None:
    """Make sure that a job's log can be written, and can be read while the job waits."""
    os.close(open_log(path, named=named))


def remove_if_empty(path: str) -> None:
    """Remove the log that was made for a job which was then refused."""
    with suppress(OSError):  # An empty file does no harm.
        if os.path.getsize(path) == 0:
            os.unlink(path)


def _kind_for(error: OSError) -> type[GpurunError]:
    return LedgerError if error.errno in _TRANSIENT else UsageError
