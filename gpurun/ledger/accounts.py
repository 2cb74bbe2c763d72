"""Each user's summary: what the scheduler needs of the past, so that it never reads the history."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import LAST_ID, id_in

VERSION = 1
_KIND = "account"
_NUMBERED = ("lock", "json", "sock", "reservation")


class Account(NamedTuple):
    last_id: int = 0
    usage: float = 0.0  # Decayed GPU-seconds, as of `usage_at`, in seconds since the epoch.
    usage_at: float = 0.0
    boot: str = ""
    released: tuple[tuple[str, float], ...] = ()  # When each GPU was last released, on that boot's clock.
    dead: tuple[int, ...] = ()  # Other users' dead tickets, which we cannot remove and need not read again.


class Accounts:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parsed: dict[str, tuple[bytes, Account]] = {}

    def all(self, names: Iterable[str]) -> list[tuple[int, Account]]:
        """(uid, account) pairs."""
        return [found for name in names if name.startswith(f"{_KIND}.") and (found := self._load(name))]

    def own(self, user: int = 0) -> Account:
        found = self._load(self._folder.own_name(_KIND, user))
        return found[1] if found else Account()

    def save(self, mutex: HeldMutex, account: Account, user: int = 0) -> None:
        """A full disk loses some fairness, which is no reason to keep a GPU from being released."""
        with suppress(OSError):
            self._folder.write(self._folder.own_name(_KIND, user), codec.stored(account, VERSION))

    def next_id(self, mutex: HeldMutex) -> int:
        number = self.last_id() + 1
        while any(self._folder.has(f"{number}.{kind}") for kind in _NUMBERED):
            number += 1
        self.save(mutex, self.own()._replace(last_id=number))
        return number

    def last_id(self) -> int:
        names = self._folder.names()
        taken = {number for name in names if (number := id_in(name, *_NUMBERED))}
        issued = taken.union(*((account.last_id, *account.dead) for _, account in self.all(names)))
        # One junk file with a huge number must not use up the ids.
        return max((number for number in issued if 0 < number < LAST_ID // 2), default=0)

    def _load(self, name: str) -> tuple[int, Account] | None:
        found = self._folder.read(name)
        if found is None:
            return None
        data, status = found
        known = self._parsed.get(name)
        if known is None or known[0] != data:
            try:
                known = self._parsed[name] = data, codec.build(Account, codec.parse(data))
            except ValueError:
                return None
        return self._folder.owner(status, name.split(".")[1]), known[1]
