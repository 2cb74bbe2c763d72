"""Sizes, durations, fractions and times, as people type and read them."""

import math
import re

from gpurun.errors import BadValue

MIB = 1 << 20
GIB = 1 << 30
_SIZE_UNITS = {"k": 1 << 10, "m": MIB, "g": GIB, "t": 1 << 40}
_TIME_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT_NAMES = ("w|wks?|weeks?", "d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?")
_MAX_DURATION = 3650 * 86400
_MAX_SIZE = 1 << 50
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_AND_TIME = r"([a-z]{3,9})? *(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?)?"

# The forms of a duration. The groups of each are consecutive units of _TIME_UNITS, and the last group is the seconds.
_DURATION_FORMS = (
    r"([0-9]{1,3})-([0-9]{1,2})(?::([0-5][0-9]))?(?::([0-5][0-9]))?",  # 1-12:00:00
    r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])",  # 1:30:00
    "".join(rf"(?:({_NUMBER}) ?(?:{names}),? ?)?" for names in _UNIT_NAMES),  # 1h30m
)


def whole(text: str, digits: int = 9) -> int | None:
    """`text` as a number, or None unless it is at most `digits` ASCII digits. A job id has at most nine."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= digits else None


def parse_size(text: str) -> int:
    """A size in bytes. `10G`, `10GB` and `10GiB` all use binary units, as the sizes of GPU memory do."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        example = f"{text}M" if float(text) >= 256 else f"{text}G"
        raise BadValue("has no unit, so it could mean megabytes or gigabytes", example)
    match = re.fullmatch(rf"({_NUMBER}) ?([kmgt])(?:i?b|i)?", text.lower())
    if not match:
        raise BadValue("is not a size", "10G")
    size = int(float(match[1]) * _SIZE_UNITS[match[2]])
    if size >= _MAX_SIZE:
        raise BadValue("is too large", "10G")
    return size


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `1h30m`, `2 hours`, `1:30:00`, or Slurm's `1-12:00:00`, `1-12:00` and `1-12`."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise BadValue("has no unit, so it could mean seconds, minutes or hours", f"{text}m")
    if match := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9])", text):
        slurm_seconds = int(match[1]) * 60 + int(match[2])
        if slurm_seconds == 0:
            return 0.0
        short, long = _exact_duration(slurm_seconds), _exact_duration(slurm_seconds * 60)
        raise BadValue(f"could mean {short}, as in Slurm, or {long}", short, long)
    parts = zip(reversed(_duration_parts(text)), reversed(_TIME_UNITS.values()), strict=False)
    seconds = sum(float(part or 0) * unit for part, unit in parts)
    if seconds > _MAX_DURATION:
        raise BadValue("is more than ten years", "30d")
    return seconds


def _duration_parts(text: str) -> tuple[str | None, ...]:
    """The number that `text` gives for each unit, with the seconds last. A unit that it leaves out is None."""
    if text:  # The last form would match an empty string.
        for form in _DURATION_FORMS:
            if match := re.fullmatch(form, text):
                return match.groups()
    raise BadValue("is not a duration", "1h30m")


def _exact_duration(seconds: int) -> str:
    """A duration with no rounding, such as `30h`, `1m30s` or `1h30m15s`."""
    parts = {"h": seconds // 3600, "m": seconds // 60 % 60, "s": seconds % 60}
    return "".join(f"{number}{unit}" for unit, number in parts.items() if number) or "0s"


def parse_period(text: str) -> float:
    """A duration that may not be zero."""
    seconds = parse_duration(text)
    if seconds <= 0:
        raise BadValue("must be longer than 0", "30m")
    return seconds


def parse_fraction(text: str) -> tuple[int, int]:
    """An exact (numerator, denominator), from `1/3`, `0.25` or `25%`."""
    text = text.strip()
    if match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text):
        numerator, denominator = int(match[1]), int(match[2])
    elif match := re.fullmatch(rf"({_NUMBER}) ?(%?)", text):
        integer, _, decimals = match[1].partition(".")
        numerator, denominator = int(integer + decimals), 10 ** len(decimals)
        if match[2] == "%":
            denominator *= 100
    else:
        raise BadValue("is not a fraction", "1/3")
    if not 0 < numerator <= denominator:
        may_be_percent = text.isdigit() and 1 < numerator <= 100
        raise BadValue("must be more than 0 and at most 1", f"{text}%" if may_be_percent else "1/3")
    divisor = math.gcd(numerator, denominator)
    return numerator // divisor, denominator // divisor


def parse_when(text: str, now: float, *, past: bool = False) -> float:
    """Seconds since the epoch, from a duration, a time of day, a day of the week, or an ISO 8601 date.

    All but a date are taken to lie after `now`, or before it if `past` is true.
    """
    from datetime import datetime, timedelta  # Imported here because most launches do not need it.

    text = text.strip()
    direction = -1 if past else 1
    try:
        if text and (match := re.fullmatch(_DAY_AND_TIME, text.lower())):
            hour, minute, second = (int(part or 0) for part in match.groups()[1:])
            weekdays = _weekdays_named(match[1] or "")
            moment = datetime.fromtimestamp(now).replace(hour=hour, minute=minute, second=second, microsecond=0)
            while (moment.timestamp() - now) * direction < 0 or moment.weekday() not in weekdays:
                moment += timedelta(days=direction)
            return moment.timestamp()
        if re.match(r"[0-9]{4}-", text):
            return datetime.fromisoformat(re.sub(r"[zZ]$", "+00:00", text)).timestamp()
        return now + direction * parse_duration(text)
    except (ValueError, OverflowError, BadValue):
        problem = "is not a duration (24h), a time of day (18:00, or 'Tue 18:00') or a date (2030-01-31T18:00)"
        raise BadValue(problem, "24h") from None


def _weekdays_named(name: str) -> list[int]:
    """The numbers of the days whose names begin like this. An empty name gives all seven."""
    numbers = [number for number, day in enumerate(_WEEKDAYS) if day.startswith(name)]
    if not numbers:
        raise ValueError(name)
    return numbers


def format_size(size: float) -> str:
    """A number of bytes as `512M`, `1.5G` or `24G`."""
    if size < GIB:
        return f"{size / MIB:.0f}M"
    return f"{size / GIB:.1f}".removesuffix(".0") + "G"


def format_duration(seconds: float) -> str:
    """The two largest units, rounded down, in a form that `parse_duration` reads."""
    if 0 < seconds < 1:
        return f"{math.floor(seconds * 10) / 10:g}s"
    total = max(int(seconds), 0)
    for large, small in (("d", "h"), ("h", "m"), ("m", "s")):
        if total >= _TIME_UNITS[large]:
            large_count, remainder = divmod(total, _TIME_UNITS[large])
            small_count = remainder // _TIME_UNITS[small]
            if small_count:
                return f"{large_count}{large}{small_count:02}{small}"
            return f"{large_count}{large}"
    return f"{total}s"
