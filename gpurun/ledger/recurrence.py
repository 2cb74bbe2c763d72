"""The occurrences of a reservation. One that does not repeat has a single one. Times are seconds since the epoch."""

import math
from collections.abc import Iterator
from itertools import count, islice, takewhile

from gpurun.host import local_time
from gpurun.model.ticket import Reservation

_DAY = 86400
_MAX_COMPARED = 2000
_MAX_PAST = 10_000


def occurrence(reservation: Reservation, number: int) -> Reservation:
    """The reservation without its first `number` occurrences. A period of whole days keeps the time on the clock."""
    every, total = reservation.every, reservation.occurrences
    if every is None or number == 0:
        return reservation
    days, rest = divmod(every, _DAY)
    start = reservation.start + number * every if rest else local_time.days_later(reservation.start, number * int(days))
    end = start + reservation.end - reservation.start
    return reservation._replace(start=start, end=end, occurrences=total and total - number)


def last_end(reservation: Reservation) -> float:
    """When the last occurrence ends. That is infinite if there is no last one."""
    if reservation.every is not None and reservation.occurrences is None:
        return math.inf
    return occurrence(reservation, (reservation.occurrences or 1) - 1).end


def upcoming(reservation: Reservation, moment: float) -> Iterator[Reservation]:
    """The occurrences that end after `moment`."""
    first = max(int((moment - reservation.end) // reservation.every) - 1, 0) if reservation.every else 0
    return (each for each in _from_number(reservation, first) if each.end > moment)


def begun_before(reservation: Reservation, moment: float) -> list[Reservation]:
    """The occurrences that begin before `moment`, or the last 10,000 of them."""
    first = max(int((moment - reservation.start) // reservation.every) - _MAX_PAST, 0) if reservation.every else 0
    return list(takewhile(lambda each: each.start < moment, _from_number(reservation, first)))


def count_before(reservation: Reservation, moment: float) -> int:
    """How many occurrences of an endless reservation begin before `moment`."""
    assert reservation.every is not None
    estimate = max(int((moment - reservation.start) // reservation.every) - 1, 0)
    return next(number for number in count(estimate) if occurrence(reservation, number).start >= moment)


def overlap(one: Reservation, other: Reservation) -> bool:
    """Whether the two ever hold at once, within the first 2,000 occurrences of the rarer one."""
    rare, frequent = sorted((one, other), key=lambda each: -(each.every or math.inf))
    for each in islice(upcoming(rare, frequent.start), _MAX_COMPARED):
        nearest = next(upcoming(frequent, each.start), None)
        if nearest is None or nearest.start < each.end:
            return nearest is not None
    return False


def _from_number(reservation: Reservation, first: int) -> Iterator[Reservation]:
    total = reservation.occurrences if reservation.every else 1
    return (occurrence(reservation, number) for number in (count(first) if total is None else range(first, total)))
