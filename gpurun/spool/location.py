"""Where the spool is. Whoever can write it can run commands as its owner, so only a private folder will do."""

import hashlib
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from gpurun import log, paths
from gpurun.config import files
from gpurun.errors import UsageError
from gpurun.text import printable

_FALLBACK_PARENTS = ("/var/tmp", "/tmp")


class Location(NamedTuple):
    """A spool's path. One in a temporary folder has only what is public, and its jobs' commands stay in memory."""

    path: str
    is_temporary: bool = False


def existing() -> Location | None:
    """This user's spool for this machine and ledger, if there is one."""
    for location in _candidates():
        if os.path.lexists(location.path) and _is_private(os.path.dirname(location.path)):
            return location
    return None


def usable() -> Location:
    """The spool to write. Its folder is made if need be."""
    candidates = _candidates()
    for location in candidates:
        folder = os.path.dirname(location.path)
        with suppress(OSError):  # The next candidate is tried.
            make_folder(folder)
        if _is_private(folder) and (os.access(folder, os.W_OK) or os.path.lexists(location.path)):
            return location
    raise UsageError(
        f"cannot make the private folder {printable(os.path.dirname(candidates[0].path))}.\n"
        "Set XDG_STATE_HOME to a folder of yours."
    )


def make_folder(folder: str) -> None:
    """Make a folder and its parent, for this user alone, whatever the umask."""
    if not os.path.isdir(folder):
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chmod(folder, 0o700)


def _candidates() -> list[Location]:
    name = _name()
    home = Location(os.path.join(os.path.dirname(log.user_path()), "spool", name))
    temporary = [os.path.join(parent, f"gpurun-spool-{os.geteuid()}", name) for parent in _FALLBACK_PARENTS]
    return [home, *(Location(path, is_temporary=True) for path in temporary)]


def _name() -> str:
    """Machines may share a home folder, or an image with one machine id. Both modes use the same spool."""
    machine_id = b""
    with suppress(OSError), open("/etc/machine-id", "rb") as file:  # Many containers have none.
        machine_id = file.read(64)
    ledger = files.DEFAULT_LEDGER if paths.is_enforced() else files.ledger_path()
    host = os.uname().nodename
    digest = hashlib.sha256(machine_id + os.fsencode(f"\0{host}\0{ledger}")).hexdigest()
    return f"{''.join(filter(str.isalnum, host.partition('.')[0]))}-{digest[:12]}.sqlite"


def _is_private(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
