"""What administrators have ordered: drained GPUs, and reservations ended early. These last across reboots."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpurun import codec
from gpurun.ledger import recurrence, reservations
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import id_in
from gpurun.model.ticket import Reservation

VERSION = 1
_DRAINS = "drains"


class Drain(NamedTuple):
    """An administrator's latest order for a GPU. Nobody can remove another's file, so the highest serial wins."""

    uuid: str
    serial: int
    drained: bool
    reason: str = ""


class _Drains(NamedTuple):
    """The contents of one administrator's file."""

    drains: tuple[Drain, ...] = ()
    released: tuple[tuple[int, float], ...] = ()  # Other users' reservations that this administrator ended, and when.


class Overrides(NamedTuple):
    """All administrators' orders together: drains by UUID, and times of release by reservation id."""

    drains: dict[str, Drain]
    released: dict[int, float]

    def end_of(self, reservation: Reservation) -> float:
        """When a reservation is over: after its last occurrence, or earlier if an administrator released it."""
        end = recurrence.last_end(reservation)
        return min(end, self.released.get(reservation.id, end))


def is_hold(name: str) -> bool:
    """Whether this is a file of drains or a reservation, which can hold a GPU with no process behind it."""
    return name.startswith(f"{_DRAINS}.") or id_in(name, reservations.SUFFIX) is not None


def overrides(folder: Folder, names: Iterable[str], is_administrator: Callable[[int], bool]) -> Overrides:
    """The orders in the files among `names` that administrators own."""
    drains: dict[str, Drain] = {}
    released: dict[int, float] = {}
    for name in sorted(name for name in names if name.startswith(f"{_DRAINS}.")):
        loaded = folder.load(name, _Drains)
        if loaded is None:
            continue
        orders, status = loaded
        if not is_administrator(status.st_uid):
            continue
        released.update(orders.released)
        for drain in orders.drains:
            if drain.uuid not in drains or drain.serial > drains[drain.uuid].serial:
                drains[drain.uuid] = drain
    return Overrides(drains, released)


def save_overrides(
    mutex: HeldMutex, folder: Folder, drains: Iterable[Drain] = (), released: Iterable[tuple[int, float]] = ()
) -> None:
    """Add orders to our own file, and drop from it the releases of reservations whose files are gone."""
    name = folder.own_name(_DRAINS)
    loaded = folder.load(name, _Drains)
    old = loaded[0] if loaded else _Drains()
    latest = {drain.uuid: drain for drain in (*old.drains, *drains)}
    still_there = tuple(
        (reservation_id, released_at)
        for reservation_id, released_at in (*old.released, *released)
        if folder.status(f"{reservation_id}.{reservations.SUFFIX}")
    )
    with folder.explained("write to"):
        folder.write(name, codec.stored(_Drains(tuple(latest.values()), still_there), VERSION), durable=True)
