"""Reservations and drains: what keeps a GPU with no process behind it, across reboots."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from gpurun import codec
from gpurun.ledger import reservations
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import id_in
from gpurun.model.ticket import Reservation

VERSION = 1
_DRAINS = "drains"


class Drain(NamedTuple):
    """One administrator's last word on a GPU. Nobody can remove another's file, so the highest serial number wins."""

    uuid: str
    serial: int
    drained: bool
    reason: str = ""


class _Drains(NamedTuple):
    drains: tuple[Drain, ...] = ()
    released: tuple[tuple[int, float], ...] = ()  # Other users' reservations that this administrator ended, and when.


class Overrides(NamedTuple):
    drains: dict[str, Drain]
    released: dict[int, float]

    def end_of(self, held: Reservation) -> float:
        """Its own end, unless an administrator released it before that."""
        return min(held.end, self.released.get(held.id, held.end))


def is_hold(name: str) -> bool:
    return name.startswith(f"{_DRAINS}.") or id_in(name, reservations.SUFFIX) is not None


def overrides(folder: Folder, names: Iterable[str], is_administrator: Callable[[int], bool]) -> Overrides:
    found = Overrides({}, {})
    for name in sorted(name for name in names if name.startswith(f"{_DRAINS}.")):
        if (file := _load(folder, name)) and is_administrator(file[0]):
            found.released.update(file[1].released)
            for drain in file[1].drains:
                if drain.uuid not in found.drains or drain.serial > found.drains[drain.uuid].serial:
                    found.drains[drain.uuid] = drain
    return found


def save_overrides(
    mutex: HeldMutex, folder: Folder, drains: Iterable[Drain] = (), released: Iterable[tuple[int, float]] = ()
) -> None:
    name = folder.own_name(_DRAINS)
    old = (_load(folder, name) or (0, _Drains()))[1]
    latest = {drain.uuid: drain for drain in (*old.drains, *drains)}
    still_there = tuple(
        each for each in (*old.released, *released) if folder.status(f"{each[0]}.{reservations.SUFFIX}")
    )
    with folder.explained("write to"):
        folder.write(name, codec.stored(_Drains(tuple(latest.values()), still_there), VERSION), durable=True)


def _load(folder: Folder, name: str) -> tuple[int, _Drains] | None:
    with suppress(ValueError):
        if found := folder.read(name):
            return found[1].st_uid, codec.build(_Drains, codec.parse(found[0]))
    return None
