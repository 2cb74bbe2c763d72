"""Enforced mode: the agent's one connection to root's keeper, which carries all its launches."""

from itertools import count
from typing import Any

from gpurun.agent import launcher
from gpurun.agent.agent_keeper import AgentKeeper
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.keeper.clients import Client, ClientMessage
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, HangUp, LeaseRequest, Notice, Queued, Refused, Reply, Share

_RECONNECT_DELAY = 0.2
_UNSUPPORTED_FOR = 10.0


class Unshared(Exception):
    """Root's keeper cannot be shared, because it is too old or cannot be started."""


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
        """Only a thin client comes here, and it sends nothing but its request."""
        if not isinstance(message, LeaseRequest):
            return
        if system.now() < self._unsupported_until:
            client.send(Unshared())
            return
        call = self._calls[client] = next(self._numbers)
        self._clients[call], self._requests[call] = client, message
        if self._channel and self._is_shared:
            self._channel.send(message, call=call)
        else:
            self._connect()

    def disconnect(self, client: Client) -> None:
        """Once the job runs, its client hangs up by executing it. Root tells us when the command has ended."""
        call = self._calls.get(client)
        if call is not None and not self._requests[call].granted:
            if self._channel and self._is_shared:
                self._channel.send(HangUp(), call=call)
            self._drop(call)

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
        kinds = (Reply, Queued, Granted, Refused, Notice, HangUp)
        try:
            while self._channel and (message := self._channel.receive(*kinds, timeout=0)) is not None:
                self._handle(self._channel, message)
        except EOFError:
            self._lose_root()

    def _handle(self, channel: Channel, message: Any) -> None:
        call = channel.call
        if call is None and isinstance(message, Reply):
            self._is_shared = True
            for call, asked in self._requests.items():
                channel.send(asked, call=call)
        elif call is None:
            self._unsupported_until = system.now() + _UNSUPPORTED_FOR
        elif call not in self._clients:
            return
        elif isinstance(message, HangUp):
            self._drop(call)
        else:
            if isinstance(message, Granted):
                self._requests[call] = self._requests[call]._replace(resumed=True, granted=True)
            self._clients[call].send(message)

    def _lose_root(self) -> None:
        """Waiting clients are hung up on, and come back. For running jobs we ask the next keeper ourselves."""
        was_shared, self._is_shared = self._is_shared, False
        self._loop.forget(self._read)
        if self._channel:
            self._channel.close()
            self._channel = None
        for call, asked in list(self._requests.items()):
            if not was_shared and not asked.granted:
                self._clients[call].send(Unshared())
            if not asked.granted or system.now() < self._unsupported_until:
                self._drop(call)
        self._loop.schedule(self._connect, system.now() + (_RECONNECT_DELAY if was_shared else _UNSUPPORTED_FOR))

    def _drop(self, call: int) -> None:
        client = self._clients.pop(call)
        del self._calls[client], self._requests[call]
        client.close()
