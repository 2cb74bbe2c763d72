"""Whether root alone can change what root is going to run."""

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
_PROBE = """\
import ctypes, json, socket, sys
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps") if " /" in line}
print(json.dumps([sys.version_info >= (3, 10), sys.path, sorted(mapped)]))
"""


def _steps(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Every folder and file that exists on the way to `path`, through links."""
    here, todo, links = "/", path.split("/"), 0
    yield here, os.stat(here)
    while todo and links <= _MAX_LINKS:
        step = os.path.normpath(os.path.join(here, todo.pop(0)))
        try:
            status = os.lstat(step)
        except (FileNotFoundError, NotADirectoryError):
            return
        if stat.S_ISLNK(status.st_mode):  # Whoever may replace it is decided by the folder, which we have passed.
            target, links = os.readlink(step), links + 1
            here, todo = "/" if target.startswith("/") else here, target.split("/") + todo
        else:
            here = step
            yield step, status


def weakness(path: str, *, whole: bool = False) -> str | None:
    """Who else can change `path`, or with `whole` anything in it. None if nobody can."""
    for step, status in (each for found in (_tree(path) if whole else [path]) for each in _steps(found)):
        if status.st_uid != 0:
            return f"{printable(step)} belongs to {users.name_of(status.st_uid)}"
        if status.st_mode & 0o022:
            return f"{printable(step)} can be written by {'anyone' if status.st_mode & 0o002 else 'its group'}"
    return None


def _tree(path: str) -> Iterator[str]:
    """`path`, and what is beneath it that is a link, or not plainly root's."""
    yield path
    for folder, below, names in os.walk(path):
        below[:] = [name for name in below if name not in ("site-packages", "dist-packages")]  # -S leaves them out.
        for each in (os.path.join(folder, name) for name in (*below, *names)):
            if (status := os.lstat(each)).st_uid != 0 or status.st_mode & 0o022:
                yield each


def require_safe(paths: Iterable[str]) -> None:
    for path in paths:
        if weak := weakness(path):
            raise GpurunError(
                f"{weak}, so {path} would give root's rights to others.\n"
                "Make it root's alone (chown root, chmod go-w), and try again."
            )


def python_flaw(python: str) -> str | None:
    """Why root and the users cannot both use this interpreter. It is run only once it is known to be root's."""
    if not os.path.isfile(python):
        return "there is no such file"
    if weak := weakness(python):
        return weak
    if closed := next((step for step, status in _steps(python) if not status.st_mode & 0o001), None):
        return f"{printable(closed)} is closed to other users"
    try:
        answer = subprocess.run([python, "-I", "-S", "-c", _PROBE], capture_output=True, env={}, timeout=60, check=True)
        recent, folders, libraries = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return "it does not run as a Python with ctypes"
    if not recent:
        return "it is older than Python 3.10"
    return next(filter(None, (weakness(path, whole=True) for path in (*folders, *libraries))), None)


def choose_python(named: str | None, installed: str | None) -> str:
    """Outside any virtual environment, which is its owner's to change."""
    offered = [named] if named else [installed, sys.executable, "/usr/bin/python3"]
    flaws = {}
    for python in dict.fromkeys(map(os.path.realpath, filter(None, offered))):
        if (flaw := python_flaw(python)) is None:
            return python
        flaws[python] = flaw
    raise GpurunError(
        "root's keeper needs a Python 3.10 or later that all users can run and only root can change.\n"
        + "".join(f"  {printable(python)}: {flaw}\n" for python, flaw in flaws.items())
        + "Install one from the system's packages, and name it: --python /usr/bin/python3.12"
    )
