"""Cooperative mode: the keeper that runs in the agent itself."""

import os
from contextlib import suppress

from gpurun.agent.agent_keeper import AgentKeeper
from gpurun.config import files
from gpurun.driver.reader import Reader
from gpurun.errors import GpurunError
from gpurun.host import users
from gpurun.host.loop import Loop
from gpurun.keeper.clients import Client, ClientMessage
from gpurun.keeper.keeper import Keeper, refuse
from gpurun.state.machine import Machine
from gpurun.state.marks import MarkConfinement
from gpurun.state.poller import GpuPoller


class LocalKeeper(AgentKeeper):
    """Opens the ledger at the first request, since whoever creates it is its administrator, and --help must not."""

    def __init__(self, loop: Loop, reader: Reader | None, *, resident: bool) -> None:
        self._loop = loop
        self._reader = reader
        self._resident = resident
        self._ledger = files.ledger_path()
        self._keeper: Keeper | None = None

    @property
    def is_idle(self) -> bool:
        return self._keeper is None or self._keeper.is_idle

    @property
    def job_count(self) -> int:
        return len(self._keeper.jobs) if self._keeper else 0

    def expect_request(self, arrived: float) -> None:
        if os.path.isdir(self._ledger):
            with suppress(GpurunError, OSError):  # The request meets the same error, and is told of it.
                gpus = self._open().gpus
                gpus.keep_open()
                gpus.prefetch(arrived)

    def receive(self, client: Client, message: ClientMessage) -> None:
        try:
            keeper = self._open()
        except Exception as error:
            refuse(client, error)
        else:
            keeper.receive(client, message)

    def disconnect(self, client: Client) -> None:
        if self._keeper:
            self._keeper.disconnect(client)

    def _open(self) -> Keeper:
        if self._keeper is None:
            other = files.other_ledger_path(self._ledger)
            machine = Machine(self._ledger, users.current(), MarkConfinement(), other_ledger=other)
            self._keeper = Keeper(self._loop, machine, GpuPoller(machine, self._reader), resident=self._resident)
        return self._keeper
