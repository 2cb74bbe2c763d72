"""Checking that only root can change the files that root is going to run."""

import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterable

from gpurun.errors import GpurunError
from gpurun.host.ownership import components, weakness_of
from gpurun.text import printable

# Prints whether the interpreter is new enough, the folders that it imports from, and the libraries that it loads.
_PYTHON_PROBE = """\
import ctypes, json, socket, sys
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps") if " /" in line}
print(json.dumps([sys.version_info >= (3, 10), sys.path, sorted(mapped)]))
"""


def require_safe(paths: Iterable[str]) -> None:
    """Raise an error unless only root can change these paths."""
    for path in paths:
        if reason := weakness_of(path):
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
    if reason := weakness_of(python):
        return reason
    for component, status in components(python):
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
        if reason := weakness_of(path, recursive=True):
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
