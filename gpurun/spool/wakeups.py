"""Waiting briefly for a dispatcher to catch up with its rows. It also looks at them every second by itself."""

import errno
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from gpurun.host import system
from gpurun.host.daemon import above_stdio
from gpurun.host.loop import Loop
from gpurun.ledger.sockets import peer_of
from gpurun.protocol import context

_PATIENCE = 3.0
_SUBMISSION_PATIENCE = 1.0


def _address(owner: int) -> str:
    return f"\0gpurun-wake-{os.geteuid()}-{owner:x}"


def await_submissions(own_context: bytes) -> None:
    """Wait until the jobs whose ids this context's dispatcher has just given out have their tickets."""
    wake([context.number(own_context)], _SUBMISSION_PATIENCE)


def is_running(own_context: bytes) -> bool:
    """Whether this context has a dispatcher."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        return connection.connect_ex(_address(context.number(own_context))) != errno.ECONNREFUSED


def wake(owners: Iterable[int | None], patience: float = _PATIENCE) -> None:
    """Wake these dispatchers, and wait briefly until the tickets agree with their rows."""
    with ExitStack() as stack:
        connections = []
        for owner in set(owners) - {None}:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            if connection.connect_ex(_address(owner or 0)) == 0:
                connections.append(connection)
        give_up_at = system.now() + patience
        for connection in connections:
            system.ready([connection.fileno()], give_up_at - system.now())


class Wakeups:
    """The dispatcher's end. It answers a caller by hanging up."""

    def __init__(self, loop: Loop, owner: int, on_wake: Callable[[], None]) -> None:
        self._on_wake = on_wake
        self._callers: list[socket.socket] = []
        with suppress(OSError):  # A sandbox may forbid it.
            self._listener = socket.socket(fileno=above_stdio(socket.socket(socket.AF_UNIX).detach()))
            self._listener.setblocking(False)
            self._listener.bind(_address(owner))
            self._listener.listen()
            loop.watch(self._accept, [self._listener.fileno()])

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            caller, _ = self._listener.accept()
            if peer_of(caller)[1] != os.geteuid():
                caller.close()
                return
            self._callers.append(caller)
            self._on_wake()

    def answer(self) -> None:
        while self._callers:
            self._callers.pop().close()
