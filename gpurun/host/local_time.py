"""Days and weeks in the machine's time zone. A user's TZ variable does not count, so that all processes agree.

`datetime` and `zoneinfo` are imported when they are needed, because most launches do not need them.
"""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import datetime, tzinfo


def days_later(moment: float, days: int) -> float:
    """The same time on the clock, even if daylight saving time begins or ends in between."""
    from datetime import timedelta

    return (_local(moment) + timedelta(days=days)).timestamp()


def week_around(moment: float) -> tuple[float, float]:
    """The start and the end of the week, which begins on Monday at 00:00."""
    from datetime import timedelta

    local = _local(moment)
    monday = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0) - timedelta(days=local.weekday())
    return monday.timestamp(), (monday + timedelta(days=7)).timestamp()


def _local(moment: float) -> "datetime":
    from datetime import datetime

    return datetime.fromtimestamp(moment, _zone())


@cache
def _zone() -> "tzinfo":
    from datetime import timezone
    from zoneinfo import ZoneInfo

    try:
        with open("/etc/localtime", "rb") as file:
            return ZoneInfo.from_file(file)
    except (OSError, ValueError):  # The C library takes this for UTC too.
        return timezone.utc
