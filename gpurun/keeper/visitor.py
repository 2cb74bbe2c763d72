"""Enforced mode as a user's gpuctl has it: it reads what root's ledger shows to all, and asks root for the rest."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from gpurun import places
from gpurun.errors import GpurunError
from gpurun.keeper import errands
from gpurun.keeper.machine import Census, Machine
from gpurun.keeper.protocol import Channel, Refused, Reply, ready
from gpurun.keeper.reader import Reader
from gpurun.ledger.tickets import Entry


def this_machine(*, lenient: bool = False) -> Machine:
    kind = Visitor if places.is_enforced() and os.geteuid() != 0 else Machine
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
        self._line = self._line or _call()  # A census will follow, so let the two get ready side by side.
        return Reader(None, _call())

    def entry(self, number: int) -> Entry | None:
        found: errands.Found = self.ask(errands.Find(number), errands.Found)
        return found.entry

    def census(self, names: Iterable[str], uuids: Collection[str] = (), *, everything: bool = False) -> Census:
        counted: errands.Counted = self.ask(errands.Count(tuple(uuids)), errands.Counted)
        live = {ticket.id: ticket for ticket in counted.live}
        return Census(live, set(counted.closing), set(counted.unkept), list(counted.dead), [])


def _call() -> Channel:
    from gpurun.keeper import launcher

    return launcher.launch(None)
