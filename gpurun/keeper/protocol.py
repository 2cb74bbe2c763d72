"""What a client, its keeper and the keeper's reader say to each other: one JSON object per line."""

import _socket as socket  # Here and on the rest of a launch's path: `socket` would add a twentieth to its time.
import os
import select
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from gpurun import codec, errors
from gpurun.host.daemon import above_stdio
from gpurun.host.system import now
from gpurun.model.request import Request

CANCEL = "cancel"
EXTEND = "extend"


class Ask(NamedTuple):
    """A lease for `pid`. Sent again to a new keeper, it finds the ticket with its `mark` and carries on."""

    request: Request
    pid: int
    mark: int
    arrived: float
    outer_mark: int | None = None  # These three are what the client inherited from a job around it.
    outer_job: int | None = None
    outer_uuids: tuple[str, ...] = ()
    live: bool = False  # Somebody is watching, so keep the news fresh.
    quiet: bool = False
    supervised: bool = False  # The client is `pid`'s parent: it stays connected, and reports the exit status.
    dry_run: bool = False
    in_process: bool = False  # The client is `pid`, stays connected, and may send Release.
    adopt: bool = False  # `pid` may be on the GPUs already, in which case there is nothing to queue for.
    program: int = 0
    fenced: bool = False  # Set by root's keeper, whatever the client says.


class Release(NamedTuple):
    """Answered by Reply, or by hanging up."""


class Queued(NamedTuple):
    id: int
    place: int
    reason: str
    summary: str  # Who holds the GPUs, in a few words.
    holders: tuple[str, ...] = ()  # The same, with a line for each GPU.
    start: float | None = None
    fits_within: float | None = None
    plain: bool = False  # The summary says all that the reason does.


class Granted(NamedTuple):
    """Comes with the descriptor that the job inherits."""

    id: int
    uuids: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    index_risk: str | None = None  # Why CUDA may number the GPUs differently.
    memory_fraction: float | None = None  # What part of a GPU it has booked.
    time: float | None = None
    notes: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    ordinals: tuple[str, ...] = ()  # CUDA's indices inside the job, which differ from the labels behind the fence.

    def in_order(self, positions: list[int]) -> "Granted":
        uuids, labels, ordinals = (
            tuple(names[at] for at in positions) for names in (self.uuids, self.labels, self.ordinals)
        )
        return self._replace(uuids=uuids, labels=labels, ordinals=ordinals)


class Refused(NamedTuple):
    kind: str
    message: str
    fits_within: float | None = None

    @classmethod
    def of(cls, error: errors.GpurunError) -> "Refused":
        return cls(type(error).__name__, str(error))

    def error(self) -> errors.GpurunError:
        return errors.named(self.kind)(self.message)


class Ending(NamedTuple):
    """To a supervisor, just before the keeper signals the job."""

    cause: str


class Exited(NamedTuple):
    status: int


class Command(NamedTuple):
    """From gpuctl, at the keeper's door. The answer is Reply or Refused."""

    verb: str = ""
    seconds: float = 0.0
    by: int | None = None  # The user for whom root asks.


class Reply(NamedTuple):
    text: str


class Channel:
    """Either end. `receive` raises EOFError once the other has gone; `send` then does nothing."""

    line_limit = 1 << 30

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
        self._socket.setblocking(True)
        self._buffer = b""
        self._fds: list[int] = []

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        one, other = (above_stdio(end.detach()) for end in socket.socketpair())
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def send(self, message: Any, fd: int | None = None, *, droppable: bool = False) -> None:
        """A `droppable` message is not sent to a peer that has stopped reading, so that it cannot block us."""
        if droppable and not ready([self.fileno()], 0, writable=True):
            return
        with suppress(ConnectionError):
            self._write(codec.dumps(message, type=type(message).__name__), fd)

    def _write(self, data: bytes, fd: int | None) -> None:
        rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))]
        sent = self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        if sent < len(data):
            self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def _read(self) -> bytes:
        data, extras, *_ = self._socket.recvmsg(1 << 18, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        self._fds += [above_stdio(fd) for *_, packed in extras for fd in memoryview(packed).cast("i")]
        return data

    def receive(self, *kinds: type, timeout: float | None = None) -> Any:
        """The next message, which must be of one of these kinds, or None after `timeout`."""
        end = None if timeout is None else now() + timeout
        data = self._buffer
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
        fields = codec.parse(line)
        for kind in kinds:
            if kind.__name__ == fields.get("type"):
                return codec.build(kind, fields)
        raise ValueError(f"unexpected message {fields.get('type')!r}")

    def take_fd(self) -> int | None:
        """The descriptor that came with the last message."""
        return self._fds.pop(0) if self._fds else None


def ready(fds: list[int], timeout: float | None, *, writable: bool = False) -> set[int]:
    """Those of `fds` that are ready, or hung up, within `timeout` seconds."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLOUT if writable else select.POLLIN)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0), 86400) * 1000)}
