"""Whether anybody but root could change a file."""

import os
import stat
from collections.abc import Iterator, Sequence

from gpurun.host import users
from gpurun.text import printable

_MAX_LINKS = 40


def weakness_of(path: str, *, recursive: bool = False) -> str | None:
    """How someone other than root could change `path`, or None if nobody can.

    The folders above `path` count too, and with `recursive` so does everything beneath it.
    """
    targets = _path_and_suspect_contents(path) if recursive else [path]
    for target in targets:
        for component, status in components(target):
            if status.st_uid != 0:
                return f"{printable(component)} belongs to {users.name_of(status.st_uid)}"
            if status.st_mode & stat.S_IWOTH:
                return f"{printable(component)} can be written by anyone"
            if status.st_mode & stat.S_IWGRP:
                return f"{printable(component)} can be written by its group"
    return None


def files_named_by(command: Sequence[str]) -> list[str]:
    """The words of a command that may name code: its program, and a script that is given to it by its whole path."""
    return [word for word in command if word.startswith("/") and (os.path.isfile(word) or not os.path.exists(word))]


def components(path: str) -> Iterator[tuple[str, os.stat_result]]:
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
