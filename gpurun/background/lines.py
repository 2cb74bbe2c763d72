"""The lines of a sweep, and the command that each stands for."""

import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpurun.errors import UsageError
from gpurun.text import decoded, printable, shorten

SIZE_LIMIT = 64 << 20
LINE_LIMIT = 100_000  # Characters. Linux takes no argument over 128 KiB.
PLACEHOLDER = "{}"


class Line(NamedTuple):
    number: int
    text: str


def read(source: str, template: Sequence[str]) -> list[Line]:
    """All of them, checked, so that a slip in the last line is found before the first job starts."""
    name = "standard input" if source == "-" else printable(source)
    try:
        with open(0 if source == "-" else source, "rb", closefd=source != "-") as file:
            data = file.read(SIZE_LIMIT + 1)
        if len(data) > SIZE_LIMIT:
            raise UsageError(f"{name} is larger than the limit of {SIZE_LIMIT >> 20} MiB. Split it.")
        text = decoded(data, errors=sys.getfilesystemencodeerrors())
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not text. Save it as UTF-8.") from None

    numbered = (Line(number, line.strip().lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1))
    lines = [_uncommented(line) if template else line for line in numbered if line.text[:1] not in ("", "#")]
    if not lines:
        raise UsageError(f"{name} has no lines to run.")
    for line in lines:
        if problem := _problem(line.text, template):
            raise UsageError(
                f"{name}, line {line.number} {problem}: {shorten(printable(line.text[:80]), 60)}\nNo job was started."
            )
    return lines


def _uncommented(line: Line) -> Line:
    """As in a shell, an unquoted # that begins a word begins a comment."""
    if "#" in line.text and len(line.text) <= LINE_LIMIT:
        for match in re.finditer(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(\s#)|(['"])""", line.text):
            if match[1] or match[2]:  # After an unbalanced quote, there is no telling.
                return line._replace(text=line.text[: match.start()].rstrip()) if match[1] else line
    return line


def _problem(text: str, template: Sequence[str]) -> str | None:
    if "\0" in text:
        return "is not text"
    if len(text) > LINE_LIMIT:
        return f"is longer than the limit of {LINE_LIMIT} characters"
    if not any(char in text for char in "'\"\\") or (template and PLACEHOLDER not in _with_placeholder(template)):
        return None
    if template:
        try:
            shlex.split(text)
        except ValueError:
            return "has an unbalanced quote, or ends in a backslash"
        return None
    try:
        shlex.split(text, comments=True)
    except ValueError:  # shlex does not know all of the shell's quoting, so the shell has the last word.
        import subprocess

        if subprocess.run(["/bin/sh", "-n", "-c", text], capture_output=True, check=False).returncode:
            return "has an unbalanced quote"
    return None


def words(line: Line, template: Sequence[str]) -> tuple[str, ...]:
    """With a template, the line's text never reaches a shell of ours."""
    if not template:
        return ("/bin/sh", "-c", line.text)
    filled: list[str] = []
    for word in _with_placeholder(template):
        filled += shlex.split(line.text) if word == PLACEHOLDER else [word.replace(PLACEHOLDER, line.text)]
    return tuple(filled)


def _with_placeholder(template: Sequence[str]) -> Sequence[str]:
    """As with xargs, the line's words go last unless the command says where."""
    return template if any(PLACEHOLDER in word for word in template) else [*template, PLACEHOLDER]
