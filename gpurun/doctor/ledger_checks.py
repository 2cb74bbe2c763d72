"""Checks of the ledger's folder."""

import os
import stat
from collections.abc import Iterator

from gpurun.config import files
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding
from gpurun.host import system, users
from gpurun.ledger import locks
from gpurun.ledger.folder import Folder
from gpurun.units import MIB, format_size

_SHARED_MODE = 0o1777  # Everyone can create files, and can delete only their own.
_MIN_FREE_SPACE = 50 * MIB
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse")


def examine(folder: Folder) -> Iterator[Finding]:
    """The findings about the ledger. Raises GpurunError if the caller needs to write there and cannot."""
    if not folder.exists:
        yield _absent(folder)
        yield from _variables(folder)
        return
    status = os.fstat(folder.fd)
    if folder.writes_for(os.geteuid()):
        _try_writing(folder)
    yield Finding("ledger", OK, f"{folder.path} is usable, and belongs to {users.name_of(status.st_uid)}")
    if not folder.root_only:
        yield from _permissions(folder, stat.S_IMODE(status.st_mode))
    yield from _file_system(folder)
    yield from _variables(folder)


def _absent(folder: Folder) -> Finding:
    parent = os.path.dirname(folder.path)
    if os.access(parent, os.W_OK | os.X_OK) and os.path.isdir(parent):
        return Finding("ledger", OK, f"{folder.path} does not exist yet, and the first job will create it")
    message = f"{folder.path} does not exist, and you cannot create it"
    return Finding("ledger", PROBLEM, message, f"sudo install -d -m 1777 {folder.path}")


def _try_writing(folder: Folder) -> None:
    with locks.mutex(folder), folder.explained("write to"):
        name = folder.own_name("probe")
        folder.write(name, b"\n")
        folder.remove(name)


def _permissions(folder: Folder, mode: int) -> Iterator[Finding]:
    if mode & _SHARED_MODE != _SHARED_MODE:
        effect = "anyone can delete anyone's ticket" if mode & stat.S_IWOTH else "not every user can join the queue"
        yield Finding("ledger", WARNING, f"its mode is {mode:04o}, so {effect}", f"chmod 1777 {folder.path}")


def _file_system(folder: Folder) -> Iterator[Finding]:
    space = os.fstatvfs(folder.fd)
    free = space.f_bavail * space.f_frsize
    if free < _MIN_FREE_SPACE:
        message = f"only {format_size(free)} is free on its disk"
        yield Finding("ledger", WARNING, message, "Free some space: jobs cannot start on a full disk.")
    mount = system.mount_of(os.path.realpath(folder.path))
    if mount and mount.kind.startswith(_NETWORK_FILE_SYSTEMS):
        message = f"it is on a network file system ({mount.kind})"
        yield Finding("ledger", WARNING, message, "Each machine needs a ledger of its own: use a local folder.")


def _variables(folder: Folder) -> Iterator[Finding]:
    """Warnings about environment variables that move the ledger, or that cannot move it in enforced mode."""
    if folder.root_only:
        ignored = [name for name in ("GPURUN_STATE_DIR", "GPURUN_CONFIG") if name in os.environ]
        if ignored:
            message = f"enforced mode ignores {' and '.join(ignored)}"
            yield Finding("ledger", WARNING, message, f"unset {' '.join(ignored)}")
    elif folder.path != files.DEFAULT_LEDGER and "GPURUN_SANDBOX" not in os.environ:
        message = "GPURUN_STATE_DIR moves the ledger, so users who do not set it have a separate queue"
        yield Finding("ledger", WARNING, message, "Set it to the same folder for every user, or unset it.")
