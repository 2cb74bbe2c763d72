"""A keeper's view of whoever has asked it for a lease."""

from collections.abc import Sequence
from typing import Any, Protocol

from gpurun.errors import UsageError
from gpurun.host.loop import Loop
from gpurun.host.stderr import JobStderr
from gpurun.protocol import wire
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Exited, LeaseRequest, Refused, Release

ClientMessage = LeaseRequest | Exited | Release
_MAX_MESSAGES_AT_ONCE = 16


class Client(Protocol):
    """The sender of one request. No method waits for it."""

    version: int  # Of the protocol.

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False) -> bool:
        """Returns False if the message is `droppable`, and was dropped because the client does not read."""

    def notify(self, text: str) -> None:
        """Write a line to the job's stderr."""

    def close_stderr(self) -> None:
        """Let go of the job's stderr, because `$(gpurun ... 2>&1)` returns only when nobody holds its pipe."""

    def close(self) -> None: ...


class Receiver(Protocol):
    """Takes what clients send. It is a keeper, or the agent's connection to root's."""

    def receive(self, client: Client, message: ClientMessage) -> None:
        """A client's first message is a LeaseRequest."""

    def disconnect(self, client: Client) -> None:
        """The client has hung up. Its `close` is called once the job needs its stderr no longer."""


class NoClient(Client):
    """Stands for the client of a job that was taken over from a dead keeper."""

    version = wire.VERSION

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False) -> bool:
        return True

    def notify(self, text: str) -> None:
        """The job's stderr was closed with that keeper."""

    def close_stderr(self) -> None:
        """There is none."""

    def close(self) -> None:
        """There is nothing to close."""


class ConnectedClient(Client):
    """A client that has a connection of its own."""

    def __init__(self, loop: Loop, keeper: Receiver, channel: Channel, stderr: int | None, asked: LeaseRequest) -> None:
        """Pass on `asked`, which was the first message on `channel`, and whatever follows it."""
        self.version = channel.peer_version or wire.FIRST_VERSION
        self._loop = loop
        self._keeper = keeper
        self._channel: Channel | None = channel
        self._stderr = JobStderr(stderr)
        loop.watch(self._read, [channel.fileno()])
        loop.soon(self._read)  # More may have come with the first message.
        keeper.receive(self, asked)

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False) -> bool:
        return self._channel is None or self._channel.send(message, fds, droppable=droppable)

    def notify(self, text: str) -> None:
        self._stderr.write(f"gpurun: {text}")

    def close_stderr(self) -> None:
        self._stderr.close()

    def close(self) -> None:
        self._close_channel()
        self._stderr.close()

    def _close_channel(self) -> None:
        self._loop.forget(self._read)
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _read(self) -> None:
        for _ in range(_MAX_MESSAGES_AT_ONCE):
            if self._channel is None:
                return
            try:
                message = self._channel.receive_request(LeaseRequest, Exited, Release, timeout=0)
            except (EOFError, ValueError, UsageError) as error:
                if isinstance(error, UsageError):
                    self.send(Refused.of(error), droppable=True)
                self._close_channel()
                self._keeper.disconnect(self)
                return
            if message is None:
                return
            self._keeper.receive(self, message)
        self._loop.soon(self._read)
