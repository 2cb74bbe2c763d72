"""Enforced mode: the agent's one connection to root's keeper, which carries all its clients' requests."""

from itertools import count
from typing import Any

from gpurun.agent import launcher
from gpurun.agent.agent_keeper import AgentKeeper
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.keeper.clients import Client, ClientMessage
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import (
    CloseStderr,
    Ending,
    Granted,
    HangUp,
    LeaseRequest,
    Notice,
    Queued,
    Refused,
    Released,
    Reply,
    Share,
    Unshared,
)

_RECONNECT_DELAY = 0.2
_UNSUPPORTED_FOR = 10.0


class RootKeeper(AgentKeeper):
    """Numbers each client's messages, and passes root's answers back. If root's keeper dies, it starts another."""

    def __init__(self, loop: Loop, channel: Channel | None) -> None:
        """`channel` leads to a keeper that has been started already."""
        self._loop = loop
        self._channel: Channel | None = None
        self._is_shared = False  # Root has agreed to Share.
        self._unsupported_until = 0.0
        self._numbers = count(1)
        self._calls: dict[Client, int] = {}
        self._clients: dict[int, Client] = {}
        self._requests: dict[int, LeaseRequest] = {}
        self._unsent: list[tuple[Any, int]] = []  # These wait, with their numbers, until root has agreed.
        if channel:
            self._share(channel)

    @property
    def is_idle(self) -> bool:
        return not self._calls

    @property
    def job_count(self) -> int:
        return len(self._calls)

    def expect_request(self, arrived: float) -> None:
        """Only root reads the driver, and it does so when it has the request."""

    def receive(self, client: Client, message: ClientMessage) -> None:
        call = self._calls.get(client)
        if call is None and isinstance(message, LeaseRequest):
            if system.now() < self._unsupported_until:
                client.send(Unshared())
                client.close()
                return
            call = self._calls[client] = next(self._numbers)
            self._clients[call], self._requests[call] = client, message
            self._connect()
        if call is not None:
            self._send(message, call)

    def disconnect(self, client: Client) -> None:
        """A job's client hangs up by executing it. We keep its stderr until root says that the command has ended."""
        call = self._calls.get(client)
        if call is not None:
            self._send(HangUp(), call)

    def _send(self, message: Any, call: int) -> None:
        if self._channel and self._is_shared:
            self._channel.send(message, call=call)
        else:
            self._unsent.append((message, call))

    def _connect(self) -> None:
        if self._channel is None and self._calls:
            try:
                self._share(launcher.launch(None))
            except OSError:  # The full client meets the same error, and reports it.
                self._lose_root()

    def _share(self, channel: Channel) -> None:
        self._channel = channel
        channel.send(Share())
        self._loop.watch(self._read, [channel.fileno()])

    def _read(self) -> None:
        kinds = (Queued, Granted, Refused, Ending, Released, Reply, Notice, CloseStderr, HangUp)
        try:
            while self._channel and (message := self._channel.receive(*kinds, timeout=0)) is not None:
                self._handle(message, self._channel.call)
        except EOFError:
            self._lose_root()

    def _handle(self, message: Any, call: int | None) -> None:
        if call is None and isinstance(message, Reply):
            self._is_shared, unsent, self._unsent = True, self._unsent, []
            for earlier in unsent:
                self._send(*earlier)
        elif call is None:
            self._unsupported_until = system.now() + _UNSUPPORTED_FOR
        elif call in self._clients:
            self._pass_on(message, call)

    def _pass_on(self, message: Any, call: int) -> None:
        client, asked = self._clients[call], self._requests[call]
        if isinstance(message, HangUp):
            self._drop(call)
        elif isinstance(message, CloseStderr):
            client.close_stderr()
        elif isinstance(message, Notice) and asked.granted:
            client.notify(message.text)
        else:
            if isinstance(message, Granted):
                self._requests[call] = asked._replace(resumed=True, granted=True)
            client.send(message, droppable=isinstance(message, Queued | Notice))

    def _lose_root(self) -> None:
        """Clients that are still there are hung up on, and ask again. For the other jobs we ask the next keeper."""
        was_shared, self._is_shared, self._unsent = self._is_shared, False, []
        self._loop.forget(self._read)
        if self._channel:
            self._channel.close()
            self._channel = None
        for call, asked in list(self._requests.items()):
            has_executed = asked.granted and not asked.supervised and not asked.in_process
            if has_executed and system.now() >= self._unsupported_until:
                self._send(asked, call)
                continue
            if not was_shared:
                self._clients[call].send(Unshared())
            self._drop(call)
        self._loop.schedule(self._connect, system.now() + (_RECONNECT_DELAY if was_shared else _UNSUPPORTED_FOR))

    def _drop(self, call: int) -> None:
        client = self._clients.pop(call)
        del self._calls[client], self._requests[call]
        client.close()
