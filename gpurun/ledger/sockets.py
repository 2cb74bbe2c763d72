"""Control sockets. Each keeper listens on `ID.sock`, and a reader may listen on `reader.UID.sock`.

A caller that sends nothing is a watcher. Its connection closes when the ticket changes or the keeper dies, which wakes
it. A caller that sends a line of JSON makes a call. The empty call only asks the keeper for a scheduling pass."""

import os
import socket
import stat
import struct
from contextlib import closing, suppress
from typing import Any, NamedTuple

from gpurun import codec, log
from gpurun.host import linux
from gpurun.ledger.folder import Folder

_MAX_CALLERS = 512
_MAX_LINE = 4096
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid and gid.


class Call(NamedTuple):
    """A message that arrived on a control socket. The kernel vouches for `uid`."""

    uid: int
    fields: dict[str, Any]
    connection: socket.socket

    def answer(self, reply: bytes) -> None:
        """Send the reply, and close the connection."""
        with closing(self.connection):
            send(self.connection, reply)


class ControlSocket:
    """The listening end, with the connections that it has accepted. `owner` is a job's id, or a reader's name."""

    def __init__(self, folder: Folder, owner: int | str) -> None:
        self._name = f"{owner}.sock"
        self._folder = folder
        self._callers: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        folder.remove(self._name)
        # bind takes no mode, and a chmod by name would follow a link that somebody had put there in between.
        previous_umask = os.umask(0o777 ^ folder.lock_mode(0o666))
        try:
            with folder.explained("write to"):
                # Through the descriptor, because a socket's path is limited to 107 bytes.
                self._listener.bind(f"/proc/self/fd/{folder.fd}/{self._name}")
        finally:
            os.umask(previous_umask)
        self._listener.listen(_MAX_CALLERS)

    @property
    def in_place(self) -> bool:
        """Whether the ledger still has a socket under our name."""
        try:
            return stat.S_ISSOCK(os.stat(self._name, dir_fd=self._folder.fd, follow_symlinks=False).st_mode)
        except OSError:  # The caller then binds a new socket, which reports any lasting error.
            return False

    @property
    def is_watched(self) -> bool:
        return bool(self._callers)

    def fds(self) -> list[int]:
        return [self._listener.fileno(), *(caller.fileno() for caller in self._callers)]

    def calls(self) -> list[Call]:
        """The calls that have arrived since the last time. This never blocks."""
        self._accept()
        calls = []
        for caller in list(self._callers):
            try:
                data = caller.recv(_MAX_LINE)
            except BlockingIOError:
                continue
            except OSError:  # A broken connection is treated like a closed one.
                data = b""
            self._callers.remove(caller)
            try:
                calls.append(Call(peer_of(caller)[1], codec.parse(data), caller))
            except ValueError:  # A watcher has left, or the caller sent junk.
                caller.close()
        return calls

    def wake_watchers(self) -> None:
        """Wake the watchers by closing their connections. Calls that have already arrived are kept for `calls`."""
        self._accept()
        for caller in list(self._callers):
            if not _has_data(caller):
                self._callers.remove(caller)
                caller.close()

    def close(self) -> None:
        self._listener.close()
        for caller in self._callers:
            caller.close()

    def _accept(self) -> None:
        """Accept every pending connection. Beyond the limit the oldest is closed, so descriptors cannot run out."""
        with log.on_failure(f"cannot accept a connection on {self._name}", OSError), suppress(BlockingIOError):
            while True:
                caller, _ = self._listener.accept()
                caller.setblocking(False)
                self._callers.append(caller)
                if len(self._callers) > _MAX_CALLERS:
                    self._callers.pop(0).close()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid of the process at the other end."""
    pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, uid


def _has_data(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except OSError:  # Nothing has arrived, or the connection is broken.
        return False


def connect(folder: Folder, owner: int | str) -> socket.socket | None:
    """A connection to a job's keeper or to a reader, or None if it is not listening. This never blocks."""
    if not folder.exists:
        return None
    try:
        fd = os.open(f"{owner}.sock", linux.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, dir_fd=folder.fd)
    except (FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        log.warning(f"cannot open {owner}.sock in {folder.path}", error)
        return None
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # A symbolic or hard link could lead to any service's socket. We connect through the descriptor that we
        # checked, because connect follows links, and the name could be replaced by one after the check.
        status = os.fstat(fd)
        is_plain_socket = stat.S_ISSOCK(status.st_mode) and status.st_nlink == 1
        if is_plain_socket and connection.connect_ex(f"/proc/self/fd/{fd}") == 0:
            return connection
    finally:
        os.close(fd)
    connection.close()
    return None


def send(connection: socket.socket, data: bytes) -> bool:
    """Send a short message without blocking, and return whether it was sent. The other end may have left."""
    with log.on_failure("cannot write to a control socket", OSError), suppress(ConnectionError, BlockingIOError):
        connection.send(data, socket.MSG_NOSIGNAL)
        return True
    return False


def wake(folder: Folder, job_id: int) -> None:
    """Ask a job's keeper to make a scheduling pass."""
    if connection := connect(folder, job_id):
        with closing(connection):
            send(connection, b"{}\n")
