"""What a client, its keeper and the keeper's reader say to each other: one JSON object per line."""

import os
import select
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from gpurun import codec, errors
from gpurun.host.daemon import above_stdio
from gpurun.model.request import Request

if TYPE_CHECKING:
    from collections.abc import Iterable

    from gpurun.model.ticket import Ticket

CANCEL = "cancel"
EXTEND = "extend"
_LINE_LIMIT = 4 << 20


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

    def surrounding(self, tickets: "Iterable[Ticket]") -> "Ticket | None":
        """The lease that the client is in: by its mark or, where `su` has erased that, by its environment."""
        holders = [ticket for ticket in tickets if ticket.gpus and not ticket.opaque]
        by_mark = (ticket for ticket in holders if ticket.job.mark == self.outer_mark)
        by_id = (ticket for ticket in holders if ticket.id == self.outer_job and ticket.gpus == self.outer_uuids)
        return next(by_mark, None) or next(by_id, None)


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


class Reply(NamedTuple):
    text: str


class Channel:
    """Either end. `receive` raises EOFError once the other has gone; `send` then does nothing."""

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
        if droppable and not ready([self.fileno()], 0, select.POLLOUT):
            return
        data = codec.dumps(message, type=type(message).__name__)
        rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))]
        with suppress(ConnectionError):
            sent = self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            if sent < len(data):
                self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def receive(self, *kinds: type, timeout: float | None = None) -> Any:
        """The next message, which must be of one of these kinds, or None after `timeout`."""
        while b"\n" not in self._buffer:
            if not ready([self.fileno()], timeout):
                return None
            try:
                data, extras, *_ = self._socket.recvmsg(1 << 16, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            except ConnectionError:
                raise EOFError from None
            self._fds += [above_stdio(fd) for *_, packed in extras for fd in memoryview(packed).cast("i")]
            self._buffer += data
            if not data or len(self._buffer) > _LINE_LIMIT:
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


def ready(fds: list[int], timeout: float | None, event: int = select.POLLIN) -> set[int]:
    """Those of `fds` that are ready, or hung up, within `timeout` seconds."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, event)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0), 86400) * 1000)}
