"""Root's keeper for one caller's leases: a single one, or all those that an agent relays on a shared connection."""

import os
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gpurun import paths
from gpurun.enforced.untrusted import UntrustedChannel
from gpurun.errors import GpurunError, LedgerError, UsageError
from gpurun.host import daemon, limits, system
from gpurun.host.loop import Loop
from gpurun.keeper.clients import Client, ClientMessage, ConnectedClient
from gpurun.keeper.keeper import Keeper, refuse
from gpurun.protocol import wire
from gpurun.protocol.messages import CloseStderr, Exited, HangUp, LeaseRequest, Notice, Refused, Release, Reply
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_IDLE_TIMEOUT = 60.0
_LAUNCHER_CHECK_INTERVAL = 1.0
_MAX_MESSAGES_AT_ONCE = 16
_FDS_FOR_A_JOB = 20


def keep_one(machine: Machine, channel: UntrustedChannel, asked: LeaseRequest) -> None:
    """Serve one request. Its notices go to the socket that the launcher has left on descriptor 2."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
    keeper = _keeper(machine, channel, resident=False)
    ConnectedClient(keeper.loop, keeper, channel, stderr, asked)
    keeper.loop.run_until(lambda: keeper.is_idle)


def keep_many(machine: Machine, channel: UntrustedChannel, take_slot: Callable[[], int]) -> None:
    """Serve an agent's requests. `take_slot` counts one against the caller's limit, until its result is closed."""
    keeper = _keeper(machine, channel, resident=True)
    connection = _SharedConnection(keeper, channel, take_slot)
    keeper.loop.run_until(lambda: keeper.is_idle and not connection.is_open)


def _keeper(machine: Machine, channel: UntrustedChannel, *, resident: bool) -> Keeper:
    daemon.reap_children()
    channel.may_wait = False
    _hang_up_before_cpu_limit(channel)
    return Keeper(Loop(), machine, GpuPoller(machine), resident=resident)


def _hang_up_before_cpu_limit(channel: UntrustedChannel) -> None:
    """Where the launcher could not lift the caller's limit on CPU time, a stream of messages must not use it up."""

    def hang_up(*_: object) -> None:
        with suppress(OSError):  # It is closed already.
            channel.hang_up()

    limit = resource.getrlimit(resource.RLIMIT_CPU)[0]
    if limit != resource.RLIM_INFINITY:
        signal.signal(signal.SIGPROF, hang_up)
        signal.setitimer(signal.ITIMER_PROF, limit / 2)


class _SharedConnection:
    """A connection on which each message has the number of the request that it is about."""

    def __init__(self, keeper: Keeper, channel: UntrustedChannel, take_slot: Callable[[], int]) -> None:
        self.is_open = True
        self.clients: dict[int, _RelayedClient] = {}
        self._keeper = keeper
        self._channel = channel
        self._take_slot = take_slot
        self._launcher = _launcher_identity()
        self._last_used = system.now()
        channel.send(Reply("shared"))
        keeper.loop.watch(self._read, [channel.fileno()])
        keeper.loop.soon(self._read)
        keeper.loop.soon(self._close_if_unused)

    def send(self, message: Any, call: int, *, droppable: bool = False) -> bool:
        return not self.is_open or self._channel.send(message, droppable=droppable, call=call)

    def _read(self) -> None:
        for _ in range(_MAX_MESSAGES_AT_ONCE):
            try:
                message = self._channel.receive_request(LeaseRequest, Exited, Release, HangUp, timeout=0)
            except UsageError as error:
                self.send(Refused.of(error), self._channel.call or 0)
                self.send(HangUp(), self._channel.call or 0)
                continue
            except EOFError:
                self._close()
                return
            if message is None:
                return
            self._handle(message, self._channel.call or 0)
        self._keeper.loop.soon(self._read)

    def _handle(self, message: ClientMessage | HangUp, call: int) -> None:
        self._last_used = system.now()
        if isinstance(message, HangUp):
            if call in self.clients:
                self._keeper.disconnect(self.clients[call])
        elif call in self.clients:
            self._keeper.forward(self.clients[call], message)
        elif _launcher_identity() != self._launcher:  # The agent's clients ask again, and reach the new version.
            self._channel.hang_up()
        elif isinstance(message, LeaseRequest):
            client = self.clients[call] = _RelayedClient(self, call)
            try:
                self._require_room()
                client.slot = self._take_slot()
            except GpurunError as error:
                refuse(client, error)
            else:
                self._keeper.receive(client, message)

    def _require_room(self) -> None:
        count = len(self._keeper.jobs) + len(self._keeper.takeovers.returning)
        if not limits.has_room(count, _FDS_FOR_A_JOB):
            raise LedgerError(
                f"root's keeper has no room for another job, with a limit of {limits.max_open_files()} open files.\n"
                "Raise the hard limit (ulimit -Hn), or wait for some of your jobs to end."
            )

    def _close_if_unused(self) -> None:
        now = system.now()
        if not self._keeper.is_idle:
            self._last_used = now
        elif now - self._last_used >= _IDLE_TIMEOUT or _launcher_identity() != self._launcher:
            self._close()
        if self.is_open:
            self._keeper.loop.schedule(self._close_if_unused, now + _LAUNCHER_CHECK_INTERVAL)

    def _close(self) -> None:
        self.is_open = False
        self._keeper.loop.forget(self._read, self._close_if_unused)
        self._channel.close()
        for client in list(self.clients.values()):
            self._keeper.lose(client)


class _RelayedClient(Client):
    """One request that the agent relays. The agent has the job's stderr, and writes our notices to it."""

    version = wire.VERSION

    def __init__(self, connection: _SharedConnection, call: int) -> None:
        self.slot: int | None = None
        self._connection = connection
        self._call = call
        self._has_hung_up = False

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False) -> bool:
        return self._has_hung_up or self._connection.send(message, self._call, droppable=droppable)

    def notify(self, text: str) -> None:
        self.send(Notice(text), droppable=True)

    def close_stderr(self) -> None:
        self.send(CloseStderr())

    def close(self) -> None:
        self.send(HangUp())
        self._has_hung_up = True
        self._connection.clients.pop(self._call, None)
        if self.slot is not None:
            os.close(self.slot)
            self.slot = None


def _launcher_identity() -> tuple[int, int] | None:
    """A value that changes when gpurun is upgraded or enforced mode is turned off."""
    try:
        status = os.stat(paths.LAUNCHER)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
