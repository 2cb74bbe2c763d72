"""Finding the agent or the dispatcher of this process's context, or starting one.

An agent listens on an abstract socket, which needs no file and disappears with the agent. The thin client imports this,
so it imports nothing slow.
"""

import _socket
import os
import sys
import time

from gpurun.errors import GpurunError
from gpurun.protocol import context, words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    # It is given the first connection, the listener and the context.
    Starter = Callable[[int, int | None, bytes], None]

_NAMES = 8  # If an agent is stopped or full, or somebody else has its name, the next name is tried.
_ANSWER_WITHIN = 3.0
_BUSY_ANSWER_WITHIN = 30.0  # For an agent that is short of CPU time, which another agent would not help.
_CHECK_INTERVAL = 0.25
_RETRY_DELAY = 0.005


class Connection:
    """A socket from which lines and descriptors are read."""

    def __init__(self, socket: _socket.socket) -> None:
        self.socket = socket
        self.fds: list[int] = []
        self._buffer = b""

    def receive(self) -> tuple[bytes, list[bytes]]:
        """The next message's verb and words. Raises EOFError if the agent has hung up."""
        while b"\n" not in self._buffer:
            try:
                data, extras, *_ = self.socket.recvmsg(1 << 16, _socket.CMSG_SPACE(8), _socket.MSG_CMSG_CLOEXEC)
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._buffer += data
            for _, _, packed in extras:
                self.fds += memoryview(packed).cast("i")
        line, _, self._buffer = self._buffer.partition(b"\n")
        return words.decode(line)

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())


def connect(*, may_fork: bool) -> Connection:
    """A connection on which an agent has said hello. Raises EOFError if a new agent dies before it does.

    Unless it `may_fork`, this starts the agent in a fresh Python, which is safe in a process with threads.
    """

    def start_agent(first: int, listener: int | None, own_context: bytes) -> None:
        from gpurun.agent import start

        (start.by_fork if may_fork else start.in_fresh_python)(first, listener, own_context)

    return connect_to("agent", start_agent)


def connect_to(kind: str, starter: "Starter") -> Connection:
    own_context = context.own()
    for name in socket_names(own_context, kind):
        give_up_at = time.monotonic() + _ANSWER_WITHIN
        while time.monotonic() < give_up_at:
            try:
                if connection := _reach(name, own_context):
                    return connection
                break
            except (ConnectionRefusedError, EOFError):  # There is no agent, or it is starting or exiting.
                listener = _claim(name)
            if listener:
                return _start(listener, own_context, starter)
            time.sleep(_RETRY_DELAY)
    return _start(None, own_context, starter)


def socket_names(own_context: bytes, kind: str = "agent") -> list[str]:
    digest = context.number(own_context)
    return [f"\0gpurun-{kind}-{os.geteuid()}-{digest:x}-{number}" for number in range(_NAMES)]


def _reach(name: str, own_context: bytes) -> Connection | None:
    """The connection to whoever listens under this name, or None unless that is a willing agent of our own."""
    connection = Connection(_socket.socket(_socket.AF_UNIX))
    is_ours = False
    try:
        connection.socket.settimeout(_CHECK_INTERVAL)
        connection.socket.connect(name)
        credentials = connection.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        pid, uid = (int.from_bytes(credentials[at : at + 4], sys.byteorder) for at in (0, 4))
        is_ours = uid == os.geteuid() and _greeting(connection, pid) == (words.HELLO, [own_context])
        connection.socket.settimeout(None)
    except ConnectionRefusedError:
        raise
    except (OSError, ValueError):  # Its queue of connections is full, it is no agent, or a sandbox forbids this.
        pass
    finally:
        if not is_ours:
            connection.close()
    return connection if is_ours else None


def _greeting(connection: Connection, pid: int) -> tuple[bytes, list[bytes]] | None:
    began = time.monotonic()
    while True:
        try:
            return connection.receive()
        except TimeoutError:
            with open(f"/proc/{pid}/stat", "rb") as file:
                state = file.read().rpartition(b")")[2].split()[0]
            if state in b"Tt" or time.monotonic() - began > (_BUSY_ANSWER_WITHIN if state == b"R" else _ANSWER_WITHIN):
                return None


def _claim(name: str) -> _socket.socket | None:
    """A socket with this name, or None if another process has it. Of clients that arrive together, one gets it."""
    listener = _socket.socket(_socket.AF_UNIX)
    try:
        listener.bind(name)
    except OSError:
        listener.close()
        return None
    return listener


def _start(listener: _socket.socket | None, own_context: bytes, starter: "Starter") -> Connection:
    ours, theirs = _socket.socketpair()
    connection = Connection(ours)
    try:
        starter(theirs.detach(), listener.detach() if listener else None, own_context)
        verb, given = connection.receive()
        if verb == words.FAIL:
            raise GpurunError(given[0].decode())
    except BaseException:
        connection.close()
        raise
    return connection
