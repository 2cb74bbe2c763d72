"""Reading a job trace: a CSV file with the columns submit_s, duration_s, gpus, user and, optionally, fraction."""

import csv
import math
import sys
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

from simulation import Job

from gpurun.errors import BadValue
from gpurun.model.request import EXCLUSIVE, SHARED, Request
from gpurun.text import printable, shorten
from gpurun.units import parse_fraction

COLUMNS = ("submit_s", "duration_s", "gpus", "user")
_MAX_SECONDS = 1e10


class TraceError(Exception):
    """A trace cannot be replayed. The message names the cause and the fix."""


def read(path: Path, gpus: int) -> list[Job]:
    """The jobs of a trace for a machine with this many GPUs. The first is submitted at time 0."""
    name = printable(str(path))
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except OSError as error:
        raise TraceError(f"cannot read {name}: {error.strerror}.") from None
    except (UnicodeError, csv.Error):
        raise TraceError(f"{name} is not a CSV file in UTF-8. Save it as one.") from None

    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if missing := [column for column in COLUMNS if column not in header]:
        raise TraceError(f"{name} has no column {missing[0]}. Its first line must be {','.join(COLUMNS)}, with commas.")
    if len(rows) == 1:
        raise TraceError(f"{name} has no jobs. Add one line for each job.")
    if unknown := [_quoted(column) for column in header if column not in (*COLUMNS, "fraction", "")]:
        print(f"{name}: ignoring the unknown columns {', '.join(unknown)}.", file=sys.stderr)

    uids: dict[str, int] = {}
    jobs = []
    for number, row in rows[1:]:
        try:
            if any(row[len(header) :]):
                raise TraceError("there are more values than columns. Put quotes around a value that has a comma.")
            jobs.append(_job(dict(zip(header, row, strict=False)), uids, gpus))
        except TraceError as error:
            raise TraceError(f"{name}, line {number}: {error}") from None
    first = min(job.submitted for job in jobs)
    for job in jobs:
        job.submitted -= first
    return jobs


def _job(cells: Mapping[str, str], uids: dict[str, int], gpus: int) -> Job:
    submitted, duration, count = (_number(cells, column) for column in ("submit_s", "duration_s", "gpus"))
    if count < 1 or not count.is_integer():
        raise TraceError(f"gpus is {count:g}. Give a whole number, 1 or more.")
    if count > gpus:
        raise TraceError(f"the job needs {count:g} GPUs, and the machine has {gpus}. Give its size with --gpus.")
    if not cells.get("user"):
        raise TraceError("the user is missing. Give any name.")
    part = _fraction(cells.get("fraction") or "1")
    request = Request(int(count), EXCLUSIVE)
    if part < 1:
        request = request._replace(mode=SHARED, fraction=(part.numerator, part.denominator))
    return Job("job", uids.setdefault(cells["user"], len(uids)), submitted, duration, request)


def _number(cells: Mapping[str, str], column: str) -> float:
    text = cells.get(column, "")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= _MAX_SECONDS:
        raise TraceError(f"{column} is {_quoted(text)}. Give a number from 0 to {_MAX_SECONDS:,.0f}.")
    return number


def _fraction(text: str) -> Fraction:
    """Rounded to a simple fraction, so that three jobs of 0.3333 or of 0.33334 fill one GPU."""
    try:
        part = Fraction(*parse_fraction(text))
    except BadValue:
        raise TraceError(f"fraction is {_quoted(text)}. Give one such as 0.25, 1/3 or 1, or leave it empty.") from None
    return max(part.limit_denominator(1000), Fraction(1, 1000))


def _quoted(text: str) -> str:
    return f'"{shorten(printable(text), 30)}"'
