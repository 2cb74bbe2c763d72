"""Wake-ups. Each keeper listens on `ID.sock`, and a reader may on `reader.UID.sock`.

A caller that says nothing is a watcher: it is hung up on when the ticket changes or the keeper dies, which wakes it.
A caller that sends a line is asking for something, if only that the keeper look at the queue again.
"""

import os
import socket
import stat
import struct
from contextlib import closing, suppress
from typing import Any, NamedTuple

from gpurun import codec
from gpurun.host import linux
from gpurun.ledger.folder import Folder

_MAX_CALLERS = 512
_MAX_LINE = 4096


class Call(NamedTuple):
    uid: int
    fields: dict[str, Any]
    line: socket.socket

    def answer(self, reply: bytes) -> None:
        with closing(self.line), suppress(OSError):
            self.line.send(reply, socket.MSG_NOSIGNAL)


class ControlSocket:
    def __init__(self, folder: Folder, number: int | str) -> None:
        name = self._name = f"{number}.sock"
        self._folder = folder
        self._callers: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        folder.remove(name)
        umask = os.umask(
            0o777 ^ folder.lock_mode(0o666)
        )  # bind takes no mode, and a chmod by name would follow a link.
        try:
            with folder.explained("write to"):
                self._listener.bind(f"/proc/self/fd/{folder.fd}/{name}")  # A socket's path is limited to 107 bytes.
        finally:
            os.umask(umask)
        self._listener.listen(_MAX_CALLERS)

    @property
    def in_place(self) -> bool:
        try:
            return stat.S_ISSOCK(os.stat(self._name, dir_fd=self._folder.fd, follow_symlinks=False).st_mode)
        except OSError:
            return False

    @property
    def is_watched(self) -> bool:
        return bool(self._callers)

    def fds(self) -> list[int]:
        return [self._listener.fileno(), *(caller.fileno() for caller in self._callers)]

    def calls(self) -> list[Call]:
        """What has been asked since last time. Never blocks."""
        self._accept()
        calls = []
        for caller in list(self._callers):
            try:
                data = caller.recv(_MAX_LINE)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            self._callers.remove(caller)
            try:
                uid = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
                calls.append(Call(uid, codec.parse(data), caller))
            except ValueError:
                caller.close()
        return calls

    def wake_watchers(self) -> None:
        """Wake the watchers. Questions that have already arrived are kept for `calls`."""
        self._accept()
        for caller in list(self._callers):
            with suppress(OSError):
                if caller.recv(1, socket.MSG_PEEK):
                    continue
            self._callers.remove(caller)
            caller.close()

    def close(self) -> None:
        for each in (self._listener, *self._callers):
            each.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                caller.setblocking(False)
                self._callers.append(caller)
                if len(self._callers) > _MAX_CALLERS:
                    self._callers.pop(0).close()


def connect(folder: Folder, number: int | str) -> socket.socket | None:
    """A line to a ticket's keeper, or None if it is not there. Never blocks."""
    try:
        fd = os.open(f"{number}.sock", linux.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, dir_fd=folder.fd)
    except OSError:
        return None
    line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        status = os.fstat(fd)
        # Through the descriptor, as connect follows links, and a link could lead to any service's socket.
        if stat.S_ISSOCK(status.st_mode) and status.st_nlink == 1 and line.connect_ex(f"/proc/self/fd/{fd}") == 0:
            return line
    finally:
        os.close(fd)
    line.close()
    return None


def wake(folder: Folder, number: int) -> None:
    """LeaseRequest a keeper to look at the queue again."""
    if line := connect(folder, number):
        with closing(line), suppress(OSError):
            line.send(b"{}\n", socket.MSG_NOSIGNAL)
