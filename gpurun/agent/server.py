"""The agent's loop: accepting clients, and exiting when it has had nothing to do for a while."""

import gc
import importlib
import os
import socket
import sys
from collections.abc import Callable
from functools import partial

from gpurun import log
from gpurun.agent.agent_keeper import AgentKeeper
from gpurun.agent.launch import Launch
from gpurun.agent.reviver import Reviver
from gpurun.errors import GpurunError
from gpurun.host import daemon, limits, system, threads
from gpurun.host.loop import Loop
from gpurun.keeper.clients import ConnectedClient
from gpurun.ledger.sockets import peer_of
from gpurun.protocol import context, words
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest, Refused

IDLE_EXIT = 20.0
_FDS_FOR_A_JOB = 10
_MAX_ACCEPTS_AT_ONCE = 32
_MAX_MESSAGE = 16 << 20  # More than the kernel lets a command line and its environment be, in hexadecimal.
_GC_THRESHOLD = 20_000  # A pass makes several short-lived objects for each waiter, and should not collect them.
_IMPORT_DELAY = 0.1
# What the agent or its readers would otherwise import only when they need it. By then an upgrade may have removed it.
_LATER_IMPORTS = (
    "gpurun.config.schema",
    "gpurun.driver.reader_loop",
    "gpurun.log_file",
    "difflib",
    "tomllib" if sys.version_info >= (3, 11) else "tomli",
)


class Agent:
    """Serves the clients of one context."""

    def __init__(self, loop: Loop, keeper: AgentKeeper, own_context: bytes, listener: socket.socket | None) -> None:
        """Without a `listener`, it serves only its first client and exits when that is done."""
        self._context = own_context
        self._listener = listener
        self._loop = loop
        self._greeted: set[Channel] = set()  # Clients that have not asked for anything yet.
        self._launches: set[Launch] = set()
        self._idle_since: float | None = None
        self._keeper = keeper
        self._reviver = Reviver(loop, own_context)

    def serve(self, first: socket.socket, began: float) -> None:
        """Serve `first`, which has waited since `began`, and whoever else connects."""
        daemon.reap_children()
        gc.freeze()  # The modules stay for good, so no collection need visit them.
        gc.set_threshold(_GC_THRESHOLD)
        log.write_through(threads.call_briefly)
        self._greet(first, peer_of(first)[0], began)
        if self._listener:
            self._listener.setblocking(False)
            self._loop.watch(partial(self._accept, self._listener), [self._listener.fileno()])
        self._loop.schedule(import_the_rest, system.now() + _IMPORT_DELAY)
        self._loop.run_until(self._is_done)
        if self._listener:  # A client that has just connected finds that we have hung up, and starts another agent.
            self._listener.close()

    def _is_done(self) -> bool:
        if self._greeted or self._launches or not self._keeper.is_idle:
            self._idle_since = None
            return False
        if self._listener is None:
            return True
        if self._idle_since is None:
            self._idle_since = system.now()
            self._loop.schedule(self._is_done, self._idle_since + IDLE_EXIT)
        return system.now() >= self._idle_since + IDLE_EXIT

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_MAX_ACCEPTS_AT_ONCE):
            try:
                connection, _ = listener.accept()
            except BlockingIOError:
                return
            pid, uid = peer_of(connection)
            if uid == os.geteuid() and self._has_room() and context.admits(self._context, pid):
                self._greet(connection, pid, system.now())
            else:
                channel = Channel(connection.detach())
                channel.send_part(words.encode(words.DECLINE))
                channel.close()

    def _has_room(self) -> bool:
        count = len(self._greeted) + max(len(self._launches), self._keeper.job_count)
        return not count or limits.has_room(count, _FDS_FOR_A_JOB)

    def _greet(self, connection: socket.socket, pid: int, arrived: float) -> None:
        channel = Channel(connection.detach())
        channel.line_limit = _MAX_MESSAGE
        channel.send_part(words.encode(words.HELLO, self._context))
        self._greeted.add(channel)

        def read() -> None:
            self._read_request(channel, pid, arrived, partial(self._loop.forget, read))

        self._loop.watch(read, [channel.fileno()])
        self._keeper.expect_request(arrived)
        self._reviver.check_soon()

    def _read_request(self, channel: Channel, pid: int, arrived: float, stop_reading: Callable[[], None]) -> None:
        """A thin client sends a launch. Any other sends a LeaseRequest, as it would to root's keeper."""
        try:
            line = channel.peek_line()
            if line is None:
                return
            stop_reading()
            self._greeted.remove(channel)
            if line.startswith(words.LAUNCH):
                _, given = words.decode(channel.read_line(0) or b"")
                launch = Launch(self._loop, self._keeper, channel, self._context, self._launches.discard)
                self._launches.add(launch)
                launch.begin(pid, arrived, given)
            else:
                asked = channel.receive_request(LeaseRequest, timeout=0)
                ConnectedClient(self._loop, self._keeper, channel, next(iter(channel.take_fds()), None), asked)
        except (EOFError, ValueError, OSError, GpurunError) as error:
            if isinstance(error, GpurunError):
                channel.send(Refused.of(error), droppable=True)
            stop_reading()
            self._greeted.discard(channel)
            channel.close()


def import_the_rest() -> None:
    """This is done just after the first launch, which need not wait for it."""
    for name in _LATER_IMPORTS:
        with log.on_failure(f"cannot import {name}", ImportError, MemoryError, OSError):
            importlib.import_module(name)
