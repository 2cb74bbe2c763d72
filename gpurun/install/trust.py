"""Checking that only root can change the files that root is going to run."""

import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator

from gpurun.errors import GpurunError
from gpurun.host import users
from gpurun.text import printable

_MAX_LINKS = 40
# Prints whether the interpreter is new enough, the folders that it imports from, and the libraries that it loads.
_PYTHON_PROBE = """\
import ctypes, json, socket, sys
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps") if " /" in line}
print(json.dumps([sys.version_info >= (3, 10), sys.path, sorted(mapped)]))
"""


def weakness(path: str, *, recursive: bool = False) -> str | None:
    """How someone other than root could change `path`, or None if nobody can.

    The folders above `path` count too, and with `recursive` so does everything beneath it.
    """
    targets = _path_and_suspect_contents(path) if recursive else [path]
    for target in targets:
        for component, status in _components(target):
            if status.st_uid != 0:
                return f"{printable(component)} belongs to {users.name_of(status.st_uid)}"
            if status.st_mode & stat.S_IWOTH:
                return f"{printable(component)} can be written by anyone"
            if status.st_mode & stat.S_IWGRP:
                return f"{printable(component)} can be written by its group"
    return None


def _components(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of each existing folder and file on the way to `path`, following links."""
    current = "/"
    remaining = path.split("/")
    links_followed = 0
    yield current, os.stat(current)
    while remaining and links_followed <= _MAX_LINKS:
        component = os.path.normpath(os.path.join(current, remaining.pop(0)))
        try:
            status = os.lstat(component)
        except (FileNotFoundError, NotADirectoryError):
            return
        if stat.S_ISLNK(status.st_mode):
            # The link itself needs no check. Its folder, which was yielded earlier, decides who can replace it.
            target = os.readlink(component)
            links_followed += 1
            remaining = target.split("/") + remaining
            if target.startswith("/"):
                current = "/"
        else:
            current = component
            yield component, status


def _path_and_suspect_contents(path: str) -> Iterator[str]:
    """`path`, and each entry beneath it that is not root's, is writable by others, or is a link (of mode 777)."""
    yield path
    for folder, subfolders, names in os.walk(path):
        # Root's Python runs with -S, so it imports nothing from these.
        subfolders[:] = [name for name in subfolders if name not in ("site-packages", "dist-packages")]
        for name in (*subfolders, *names):
            entry = os.path.join(folder, name)
            status = os.lstat(entry)
            if status.st_uid != 0 or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                yield entry


def require_safe(paths: Iterable[str]) -> None:
    """Raise an error unless only root can change these paths."""
    for path in paths:
        if reason := weakness(path):
            raise GpurunError(
                f"{reason}, so other users could become root by changing {path}.\n"
                "Let only root change it (chown root, chmod go-w), and try again."
            )


def python_flaw(python: str) -> str | None:
    """Why this interpreter is unsuitable for root's copy, or None if it is suitable.

    All users must be able to run it, and only root to change it. It is run only after it is known to be root's.
    """
    if not os.path.isfile(python):
        return "there is no such file"
    if reason := weakness(python):
        return reason
    for component, status in _components(python):
        if not status.st_mode & stat.S_IXOTH:
            return f"{printable(component)} is closed to other users"
    command = [python, "-I", "-S", "-c", _PYTHON_PROBE]
    try:
        result = subprocess.run(command, capture_output=True, env={}, timeout=60, check=True)
        new_enough, folders, libraries = json.loads(result.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return "it is not a working Python with the ctypes module"
    if not new_enough:
        return "it is older than Python 3.10"
    for path in (*folders, *libraries):
        if reason := weakness(path, recursive=True):
            return reason
    return None


def choose_python(requested: str | None, installed: str | None) -> str:
    """The interpreter for root's copy: the requested one, or else the first suitable one of the usual candidates.

    Links are resolved, which leads out of any virtual environment, because its owner could change that.
    """
    candidates = [requested] if requested else [installed, sys.executable, "/usr/bin/python3"]
    resolved = [os.path.realpath(path) for path in candidates if path]
    rejections = []
    for python in dict.fromkeys(resolved):
        flaw = python_flaw(python)
        if flaw is None:
            return python
        rejections.append(f"  {printable(python)}: {flaw}\n")
    raise GpurunError(
        "root's keeper needs a Python 3.10 or later that all users can run and only root can change.\n"
        + "".join(rejections)
        + "Install one from the system's packages, and name it: --python /usr/bin/python3.12"
    )
