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
    held = []
    for name in names:
        if name.endswith(SUFFIX) and (number := id_in(name, SUFFIX)) and (found := folder.read(name)):
            with suppress(ValueError):
                fields = codec.parse(found[0])
                fields |= {"id": number, "uid": folder.owner(found[1], fields.get("uid"))}
                held.append(codec.build(Reservation, fields))
    return sorted(held, key=lambda reservation: reservation.id)


def write(mutex: HeldMutex, folder: Folder, reservation: Reservation) -> None:
    data = codec.stored(reservation, VERSION, with_uid=folder.root_only)
    with folder.explained("write to"):
        folder.write(f"{reservation.id}.{SUFFIX}", data, durable=True)


def remove(folder: Folder, number: int) -> None:
    folder.remove(f"{number}.{SUFFIX}")
