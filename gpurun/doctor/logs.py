"""Finding and reading the logs that `gpuctl doctor --log` prints."""

import os
from typing import NamedTuple

from gpurun import log, log_file, paths
from gpurun.errors import GpurunError
from gpurun.text import printable


class Log(NamedTuple):
    """One log file, with its lines made safe to print."""

    path: str
    lines: list[str]


def read_all() -> list[Log]:
    """The caller's own log, followed by the logs of root's keepers that concern the caller. Any may be empty.

    This uses neither the configuration, the ledger nor the driver, because a user needs the log when they are broken.
    """
    return [_read(path) for path in (log.user_path(), *_root_log_paths())]


def _root_log_paths() -> list[str]:
    """The log of the keepers that root runs for the caller. For root, the logs for every user."""
    if "GPURUN_SANDBOX" in os.environ or not os.path.isdir(paths.ROOT_LOGS):
        return []
    if os.geteuid() != 0:
        return [log.root_path(os.geteuid())]
    try:
        names = os.listdir(paths.ROOT_LOGS)
    except OSError as error:
        raise _unreadable(paths.ROOT_LOGS, error) from None
    stems = {name.partition(".log")[0] for name in names}  # A rotated file is named UID.log.1.
    return [log.root_path(uid) for uid in sorted(int(stem) for stem in stems if stem.isdecimal())]


def _read(path: str) -> Log:
    try:
        return Log(path, [printable(line) for line in log_file.read(path)])
    except OSError as error:
        raise _unreadable(error.filename or path, error) from None


def _unreadable(path: str, error: OSError) -> GpurunError:
    return GpurunError(f"cannot read {printable(path)}: {error.strerror}.")
