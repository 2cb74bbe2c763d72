"""A socket that carries messages, one to a line, and descriptors."""

import array
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpurun import codec
from gpurun.host.daemon import above_stdio
from gpurun.host.system import now, ready
from gpurun.protocol import wire


class Channel:
    """One end of a connection. Once the other end is closed, `receive` raises EOFError and `send` does nothing."""

    line_limit = 1 << 30

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
        self._socket.setblocking(True)
        self._buffer = bytearray()
        self._fds: list[int] = []
        self.peer_version: int | None = None  # The protocol version of the last message that was received.
        self.call: int | None = None  # That message's `call` number.

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        one, other = socket.socketpair()
        return cls(above_stdio(one.detach())), cls(above_stdio(other.detach()))

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        """End the connection as if the other end had closed it."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False, call: int | None = None) -> bool:
        """Returns False if the message is `droppable` and the peer has stopped reading, so that it cannot block us."""
        if droppable and not ready([self.fileno()], 0, writable=True):
            return False
        with suppress(ConnectionError):
            self._write(wire.encode(message, call), fds)
        return True

    def send_part(self, data: bytes, fds: Sequence[int] = ()) -> int:
        """Send as much of `data` as fits without waiting, and return how much that was."""
        try:
            return self._socket.sendmsg([data], _rights(fds), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except ConnectionError:
            return len(data)

    def receive(self, *kinds: type, timeout: float | None = None) -> Any:
        """The next message, which must be of one of these kinds, or None after `timeout`."""
        return self._receive(kinds, timeout, strict=False)

    def receive_request(self, *kinds: type, timeout: float | None = None) -> Any:
        """Like `receive`, but raise UsageError for a request with a type or a field that this version does not know."""
        try:
            return self._receive(kinds, timeout, strict=True)
        except wire.Unsupported as unsupported:
            raise unsupported.refusal() from None

    def take_fds(self) -> list[int]:
        """The descriptors that came with the last message."""
        fds, self._fds = self._fds, []
        return fds

    def peek_line(self) -> bytes | None:
        """The next line if it has arrived in full. It stays to be received."""
        line = self.read_line(0)
        if line is not None:
            self._buffer[:0] = line + b"\n"
        return line

    def _receive(self, kinds: tuple[type, ...], timeout: float | None, *, strict: bool) -> Any:
        line = self.read_line(timeout)
        if line is None:
            return None
        fields = codec.parse(line)
        self.peer_version = wire.version_of(fields)
        self.call = call if type(call := fields.get("call")) is int else None
        return wire.decode(fields, kinds, strict=strict)

    def read_line(self, timeout: float | None) -> bytes | None:
        end = None if timeout is None else now() + timeout
        data: bytes | bytearray = self._buffer
        while b"\n" not in data:
            if not ready([self.fileno()], None if end is None else end - now()):
                return None
            try:
                data = self._read()
            except ConnectionError:
                raise EOFError from None
            self._buffer += data
            if not data or len(self._buffer) > self.line_limit:
                raise EOFError
        line, _, self._buffer = self._buffer.partition(b"\n")
        return bytes(line)

    def _read(self) -> bytes:
        # socket.recv_fds ignores its flags, and the descriptor must be closed on exec from the start.
        data, extras, *_ = self._socket.recvmsg(1 << 16, socket.CMSG_SPACE(8), socket.MSG_CMSG_CLOEXEC)
        for _, _, packed in extras:
            self._fds += map(above_stdio, memoryview(packed).cast("i"))
        return data

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        # socket.send_fds ignores its flags too, and gpuctl would die of SIGPIPE without MSG_NOSIGNAL.
        sent = self._socket.sendmsg([data], _rights(fds), socket.MSG_NOSIGNAL)
        if sent < len(data):
            self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)


def _rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds).tobytes())] if fds else []
