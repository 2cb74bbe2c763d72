"""Enforced mode as a user's gpuctl has it: it reads what root's ledger shows to all, and asks root for the rest."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from gpurun import paths
from gpurun.driver.reader import Reader
from gpurun.errors import GpurunError
from gpurun.host.system import ready
from gpurun.model.ticket import Entry
from gpurun.protocol import root_calls
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Refused, Reply
from gpurun.state.machine import Machine
from gpurun.state.snapshot import TicketScan


def this_machine(*, lenient: bool = False) -> Machine:
    kind = Visitor if paths.is_enforced() and os.geteuid() != 0 else Machine
    return kind(lenient=lenient)


class Visitor(Machine):
    _line: Channel | None = None

    def ask(self, errand: Any, kind: type = Reply) -> Any:
        if self._line is None or ready([self._line.fileno()], 0):  # Root hangs up on those who have been idle.
            self._hang_up()
            self._line = _call()
        self._line.send(errand)
        try:
            answer = self._line.receive(kind, Refused)
        except EOFError:
            raise GpurunError("root's keeper hung up without an answer.\nTo find out why: gpuctl doctor") from None
        if isinstance(answer, Refused):
            raise answer.error()
        return answer

    def ask_once(self, errand: Any) -> str:
        try:
            return str(self.ask(errand).text)
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
        self._line = None

    def start_reader(self) -> Reader:
        self._line = self._line or _call()  # A scan will follow, so let the two get ready side by side.
        return Reader(None, _call())

    def entry(self, number: int) -> Entry | None:
        found: root_calls.Found = self.ask(root_calls.Find(number), root_calls.Found)
        return found.entry

    def scan(self, names: Iterable[str], uuids: Collection[str] = (), *, everything: bool = False) -> TicketScan:
        counted: root_calls.Scanned = self.ask(root_calls.Scan(tuple(uuids)), root_calls.Scanned)
        live = {ticket.id: ticket for ticket in counted.live}
        return TicketScan(live, set(counted.closing), set(counted.unkept), list(counted.dead), [])


def _call() -> Channel:
    from gpurun.client import launcher

    return launcher.launch(None)
