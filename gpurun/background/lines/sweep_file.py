"""Reading a sweep's file, and refusing its lines."""

import sys
from collections.abc import Iterator

from gpurun.errors import UsageError
from gpurun.text import decoded, printable, shorten

MAX_SIZE = 64 << 20
_MAX_LINE_LENGTH = 100_000  # In characters. Linux takes no argument over 128 KiB.
_CHUNK_LENGTH = 1 << 16


class BadLine(Exception):
    """Why a line cannot be run, as the end of a sentence about the line, and what to do about it."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix


class SweepFile:
    """The text of the file `source`, or of standard input for `-`."""

    def __init__(self, source: str) -> None:
        self.name = "standard input" if source == "-" else printable(source)
        try:
            with open(0 if source == "-" else source, "rb", closefd=source != "-") as file:
                data = file.read(MAX_SIZE + 1)
            if len(data) > MAX_SIZE:
                raise UsageError(f"{self.name} is larger than the limit of {MAX_SIZE >> 20} MiB. Split it.")
            self._text = decoded(data, errors=sys.getfilesystemencodeerrors())
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise UsageError(f"{self.name} is not text. Save it as UTF-8.") from None

    def lines(self) -> Iterator[str]:
        """All the lines. The text is split a part at a time, because a list of millions of lines takes gigabytes."""
        start = 0
        while (end := self._text.find("\n", start + _CHUNK_LENGTH)) >= 0:
            yield from self._text[start:end].split("\n")
            start = end + 1
        yield from self._text[start:].removesuffix("\n").split("\n")

    def refusal(self, number: int, text: str, bad: BadLine) -> UsageError:
        excerpt = shorten(printable(text.strip()[:80]), 60)
        return UsageError(f"{self.name}, line {number} {bad.problem}: {excerpt}\n{bad.fix}\nNo job was started.")


def trimmed(raw: str) -> str:
    """A line without the space around it. Files that were joined with `cat` also have byte order marks inside."""
    return raw.strip().lstrip("\ufeff").lstrip()


def check_text(text: str) -> None:
    """Raise BadLine unless `text` can be passed to a program."""
    if "\0" in text:
        raise BadLine("is not text", "Save the file as UTF-8.")
    if len(text) > _MAX_LINE_LENGTH:
        raise BadLine(
            f"is longer than the limit of {_MAX_LINE_LENGTH} characters", "Put the long part in a file of its own."
        )
