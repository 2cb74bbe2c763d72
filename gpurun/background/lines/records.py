"""The stored form of a sweep's input.

The lines are packed as records, each of which is UTF-8 text followed by a NUL byte. The first record has number 1. A
line that is not a job has an empty record, so that a job has the number of its line in the file.

With a grid there is one record for each job, and none is empty. It holds the index of the job's combination, followed
by a space and the file's line if there is a file.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_RECORD = re.compile(rb"[^\0]+")


class Line(NamedTuple):
    """A line of a sweep. The first line has number 1."""

    number: int
    text: str


class Parameter(NamedTuple):
    """One --grid option."""

    name: str
    values: tuple[str, ...]


class Template(NamedTuple):
    """What all the lines of a sweep have in common."""

    words: tuple[str, ...] = ()  # COMMAND as it was typed. Without it, the file is a list of commands.
    columns: bool = False
    grid: tuple[Parameter, ...] = ()
    shell: tuple[str, ...] = ()  # The words of the #! line of a list of commands, if it has one.
    setup: tuple[Line, ...] = ()  # The lines, such as `cd data`, that run before each later command of that list.


class Lines(NamedTuple):
    """A sweep's checked input."""

    template: Template
    data: bytes
    count: int  # type: ignore[assignment]  # The number of jobs. It hides the method of that name that tuples have.
    notices: tuple[str, ...]


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Packer:
    """Collects lines, in order, as records."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.count = 0
        self.last_number = 0

    def add(self, number: int, text: str) -> None:
        if skipped := number - self.last_number - 1:
            self.data += bytes(skipped)
        self.data += encoded(text + "\0")
        self.last_number = number
        self.count += 1


def each(data: bytes, offset: int = 0, number: int = 0) -> Iterator[tuple[Line, int]]:
    """Each line with the offset after it. To go on later, pass that offset and that line's number."""
    while record := _RECORD.search(data, offset):
        number += record.start() - offset + 1
        offset = record.end() + 1
        yield Line(number, record[0].decode("utf-8", "surrogateescape")), offset
