"""Root's end of the connection to a client, which may be any program."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpurun.host import alarm
from gpurun.host.system import ready
from gpurun.protocol import wire
from gpurun.protocol.channel import Channel

_RECEIVE_TIMEOUT = 10.0
_SEND_TIMEOUT = 5.0


class UntrustedChannel(Channel):
    """A client that stalls, sends too much or sends a malformed message is treated as if it had disconnected.

    The client may have kept a copy of our end of the socket. It can then change that end's flags, fill its buffer, or
    take the data that we were about to read, so every operation has a deadline.
    """

    line_limit = 64 << 10
    may_wait = True  # For the client to read. A keeper of leases never does, since it has time limits to keep.

    def close(self) -> None:
        with suppress(TimeoutError), alarm.deadline(1):  # Discarding descriptors that were sent to us can block.
            super().close()

    def _receive(self, kinds: tuple[type, ...], timeout: float | None, *, strict: bool) -> Any:
        try:
            message = super()._receive(kinds, _RECEIVE_TIMEOUT if timeout is None else timeout, strict=strict)
        except (ValueError, OSError) as error:
            if strict and isinstance(error, wire.Unsupported):  # This is answered with a refusal.
                raise
            raise EOFError from None
        if message is None and timeout is None:
            raise EOFError
        return message

    def _read(self) -> bytes:
        with alarm.deadline(1):  # Discarding a descriptor that was sent to us can block too.
            data, _, flags, _ = self._socket.recvmsg(self.line_limit, 0, socket.MSG_DONTWAIT)
        return b"" if flags & socket.MSG_CTRUNC else data  # So a client that sends one has ended the connection.

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        try:
            if not self.may_wait:
                if self.send_part(data) < len(data):
                    self.hang_up()
                return
            with alarm.deadline(_SEND_TIMEOUT):
                while data:
                    ready([self.fileno()], None, writable=True)
                    data = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except OSError:
            self.hang_up()
