"""Telling whether an install would change anything."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from gpurun import paths
from gpurun.config.manifest import Manifest
from gpurun.errors import GpurunError
from gpurun.host.ownership import weakness_of
from gpurun.install import fence_steps, guard_files, history_import, root_copy, system_files
from gpurun.install.system_files import File


def is_installed(installed: Manifest, wanted_files: Mapping[str, File]) -> bool:
    """Whether the machine has all that this manifest lists, made from the gpurun that is running."""
    try:
        return (
            all(_has(path, file) for path, file in wanted_files.items())
            and system_files.edited_environment(installed.guard) is None
            and weakness_of(paths.HOME, recursive=True) is None
            and root_copy.is_current(installed)
            and (not installed.guard or _has_guard(installed))
            and (_has_fence(installed) if installed.fence else not os.path.exists(paths.LAUNCHER))
        )
    except (OSError, GpurunError):  # A piece is missing, or does not work.
        return False


def _has(path: str, file: File) -> bool:
    if file.link:
        return os.readlink(path) == file.link
    return _is_roots(path, file.mode) and Path(path).read_bytes() == file.data


def _is_roots(path: str, mode: int) -> bool:
    status = os.lstat(path)
    return (status.st_uid, status.st_mode) == (0, stat.S_IFREG | mode)


def _has_guard(installed: Manifest) -> bool:
    script = File(os.fsencode(guard_files.script(installed.python, [installed.release])))
    return _is_roots(root_copy.GUARD, 0o755) and _has(root_copy.GUARD_SCRIPT, script)


def _has_fence(installed: Manifest) -> bool:
    """The launcher has the path of root's copy compiled in."""
    if not _is_roots(paths.LAUNCHER, 0o4755) or os.fsencode(installed.release) not in Path(paths.LAUNCHER).read_bytes():
        return False
    return not history_import.steps() and fence_steps.inspect().standing
