"""Reservations on disk. They last across reboots."""

from collections.abc import Iterable
from contextlib import suppress

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import id_in
from gpurun.model.ticket import Reservation

VERSION = 1
SUFFIX = "reservation"


def load(folder: Folder, names: Iterable[str]) -> list[Reservation]:
    """The valid reservations among `names`, in the order of their ids."""
    reservations = []
    for name in names:
        reservation_id = id_in(name, SUFFIX)
        if not reservation_id:
            continue
        file = folder.read(name)
        if file is None:
            continue
        data, status = file
        with suppress(ValueError):  # Anybody can leave junk under such a name.
            fields = codec.parse(data)
            fields |= {"id": reservation_id, "uid": folder.owner(status, fields.get("uid"))}
            reservations.append(codec.build(Reservation, fields))
    return sorted(reservations, key=lambda reservation: reservation.id)


def write(mutex: HeldMutex, folder: Folder, reservation: Reservation) -> None:
    data = codec.stored(reservation, VERSION, with_uid=folder.root_only)
    with folder.explained("write to"):
        folder.write(f"{reservation.id}.{SUFFIX}", data, durable=True)


def remove(folder: Folder, reservation_id: int) -> None:
    folder.remove(f"{reservation_id}.{SUFFIX}")
