"""--grid, which runs a job for every combination of some values."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from gpurun.background.lines import records
from gpurun.background.lines.records import Line, Lines, Packer, Parameter, Template
from gpurun.background.lines.sweep_file import MAX_SIZE
from gpurun.errors import UsageError
from gpurun.text import printable, shorten

NAME = r"[^\W\d][\w.-]*"
_MAX_JOBS = 1_000_000


def parse(texts: Sequence[str]) -> tuple[Parameter, ...]:
    """The parameters in the typed NAME=A,B texts."""
    grid = tuple(map(_parse_one, texts))
    if name := _repeated([parameter.name for parameter in grid]):
        raise UsageError(f"--grid {name} is given twice. List all its values in one: --grid {name}=A,B")
    _check_count(_combinations(grid))
    return grid


def _parse_one(text: str) -> Parameter:
    name, equals, listed = text.partition("=")
    option = f"--grid {shorten(printable(text), 60)}"
    if not equals or not re.fullmatch(NAME, name):
        raise UsageError(
            f"{option} is not NAME=A,B,... with a name that starts with a letter.\nFor example: --grid lr=0.1,0.01"
        )
    values = tuple(value.strip() for value in listed.split(","))
    if "" in values:
        raise UsageError(f"{option} has an empty value. Put one comma, and no space, between the values.")
    if value := _repeated(values):
        raise UsageError(f"{option} has the value {shorten(printable(value), 60)} twice. Leave one out.")
    return Parameter(name, values)


def _repeated(texts: Sequence[str]) -> str | None:
    return next((text for text, times in Counter(texts).items() if times > 1), None)


def _combinations(grid: Sequence[Parameter]) -> int:
    return math.prod(len(parameter.values) for parameter in grid)


def _check_count(jobs: int) -> None:
    if jobs > _MAX_JOBS:
        shown = f"{jobs:,}" if jobs < 10**18 else "too many"
        raise UsageError(f"--grid would make {shown} jobs, and the limit is {_MAX_JOBS:,}. Split the sweep.")


def alone(template: Template) -> Lines:
    """The jobs of a grid that has no file."""
    packer = Packer()
    for index in range(_combinations(template.grid)):
        packer.add(index + 1, str(index))
    return Lines(template, bytes(packer.data), packer.count, ())


def for_each(lines: Lines) -> Lines:
    """Every line of a file with every combination."""
    combinations = _combinations(lines.template.grid)
    _check_count(lines.count * combinations)
    if (len(lines.data) - lines.data.count(0)) * combinations > MAX_SIZE:
        raise UsageError(
            f"--grid would repeat the lines {combinations:,} times, which is more than the limit of "
            f"{MAX_SIZE >> 20} MiB. Split the sweep."
        )
    packer = Packer()
    for line, _ in records.each(lines.data):
        for index in range(combinations):
            packer.add(packer.count + 1, f"{index} {line.text}")
    return lines._replace(data=bytes(packer.data), count=packer.count)


def split(line: Line, grid: Sequence[Parameter]) -> tuple[dict[str, str], str]:
    """A job's values by name, and its line of the file, which is empty if there is no file."""
    if not grid:
        return {}, line.text
    digits, _, text = line.text.partition(" ")
    index = int(digits)
    chosen = []
    for name, values in reversed(grid):  # The last parameter changes fastest.
        index, position = divmod(index, len(values))
        chosen.append((name, values[position]))
    return dict(reversed(chosen)), text
