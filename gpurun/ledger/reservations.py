"""Reservations on disk. They last across reboots.

One that repeats is stored with a `length` in place of its `end`. Version 0.1.0 then takes the file for junk and leaves
it alone. Otherwise it would delete the file after the first occurrence.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import id_in
from gpurun.model.ticket import Reservation

VERSION = 1
SUFFIX = "reservation"
MAX_TIME = 2**33  # In the year 2242.
MIN_PERIOD = 1.0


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
            reservations.append(_repeating(fields) if "every" in fields else codec.build(Reservation, fields))
    return sorted(reservations, key=lambda reservation: reservation.id)


def _repeating(fields: dict[str, Any]) -> Reservation:
    """Raises ValueError unless all its occurrences can be worked out."""
    stored = codec.build(Reservation, fields | {"end": fields.get("length")})
    length, every, occurrences = stored.end, stored.every or 0, 1 if stored.occurrences is None else stored.occurrences
    if not (0 < length <= every and every >= MIN_PERIOD and stored.start >= 0 and 0 < occurrences * every < MAX_TIME):
        raise ValueError("its period is out of range")
    if stored.start >= MAX_TIME or stored.holder is None:
        raise ValueError("it has no holder, or begins too late")
    return stored._replace(end=stored.start + length)


def write(mutex: HeldMutex, folder: Folder, reservation: Reservation) -> None:
    fields = codec.parse(codec.stored(reservation, VERSION, with_uid=folder.root_only))
    if reservation.every is not None:
        fields["length"] = round(fields.pop("end") - reservation.start, 3)
    data = codec.dumps(fields)
    with folder.explained("write to"):
        folder.write(f"{reservation.id}.{SUFFIX}", data, durable=True)


def remove(folder: Folder, reservation_id: int) -> None:
    folder.remove(f"{reservation_id}.{SUFFIX}")
