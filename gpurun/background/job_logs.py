"""Where the output of detached jobs and sweeps goes."""

import os
import time

from gpurun import paths
from gpurun.errors import UsageError
from gpurun.host.daemon import above_stdio
from gpurun.text import printable


def new_name() -> str:
    """An unused path with no extension. A job's id is not unique enough, as machines may share a home folder."""
    return os.path.join(paths.state_folder(), time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex())


def make_folder(path: str) -> None:
    """Make a private folder for logs, unless it exists."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot make the log folder {printable(path)}: {error.strerror}.\n"
            "Set XDG_STATE_HOME to a folder of yours, or name a log with -o FILE."
        ) from None


def open_log(path: str) -> int:
    """Open a log for appending, so that nothing is ever overwritten. A new file is private."""
    # With O_NONBLOCK, opening a FIFO that has no reader fails instead of hanging.
    try:
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK | os.O_CLOEXEC, 0o600)
    except OSError as error:
        raise UsageError(
            f"cannot write the log {printable(path)}: {error.strerror}.\nName another with -o FILE."
        ) from None
    os.set_blocking(fd, True)
    return above_stdio(fd)
