"""The lines of a sweep, and the command that each stands for."""

import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpurun.errors import UsageError
from gpurun.text import decoded, printable, shorten

_MAX_FILE_SIZE = 64 << 20
_MAX_LINE_LENGTH = 100_000  # In characters. Linux takes no argument over 128 KiB.
PLACEHOLDER = "{}"
# An escaped character, a quoted string, the start of a comment, or a quote that is never closed.
_SHELL_TOKEN = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?P<comment>\s#)|(?P<unbalanced>['"])"""


class Line(NamedTuple):
    """A line of a sweep's file. The first line has number 1."""

    number: int
    text: str


def read(source: str, template: Sequence[str]) -> list[Line]:
    """The lines to run. All are checked here, so that a mistake in the last is found before the first job starts."""
    name = "standard input" if source == "-" else printable(source)
    lines = []
    for number, raw in enumerate(_read_text(source, name).split("\n"), 1):
        text = raw.strip().lstrip("\ufeff")
        if not text or text.startswith("#"):
            continue
        if template:  # Without a template the line goes to a shell, which removes the comment itself.
            text = _without_comment(text)
        if problem := _problem(text, template):
            excerpt = shorten(printable(text[:80]), 60)
            raise UsageError(f"{name}, line {number} {problem}: {excerpt}\nNo job was started.")
        lines.append(Line(number, text))
    if not lines:
        raise UsageError(f"{name} has no lines to run.")
    return lines


def _read_text(source: str, name: str) -> str:
    """The text of the file `source`, or of standard input for `-`. Errors call it `name`."""
    try:
        with open(0 if source == "-" else source, "rb", closefd=source != "-") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
        if len(data) > _MAX_FILE_SIZE:
            raise UsageError(f"{name} is larger than the limit of {_MAX_FILE_SIZE >> 20} MiB. Split it.")
        return decoded(data, errors=sys.getfilesystemencodeerrors())
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not text. Save it as UTF-8.") from None


def _without_comment(text: str) -> str:
    """`text` up to its comment. As in a shell, a comment starts with an unquoted # at the start of a word."""
    if "#" not in text or len(text) > _MAX_LINE_LENGTH:
        return text
    for match in re.finditer(_SHELL_TOKEN, text):
        if match["comment"]:
            return text[: match.start()].rstrip()
        if match["unbalanced"]:  # From here on, it is not known what is quoted.
            break
    return text


def _problem(text: str, template: Sequence[str]) -> str | None:
    """Why a line cannot be run, as the end of a sentence about the line, or None if it can."""
    if "\0" in text:
        return "is not text"
    if len(text) > _MAX_LINE_LENGTH:
        return f"is longer than the limit of {_MAX_LINE_LENGTH} characters"
    if not any(char in text for char in "'\"\\"):
        return None
    if not template:
        return None if _shell_accepts_quotes(text) else "has an unbalanced quote"
    if PLACEHOLDER in _with_placeholder(template):  # Otherwise the line is only part of a word, and is not split.
        try:
            shlex.split(text)
        except ValueError:
            return "has an unbalanced quote, or ends in a backslash"
    return None


def _shell_accepts_quotes(text: str) -> bool:
    try:
        shlex.split(text, comments=True)
    except ValueError:  # shlex does not know all of the shell's quoting, so ask the shell before refusing the line.
        import subprocess

        return subprocess.run(["/bin/sh", "-n", "-c", text], capture_output=True, check=False).returncode == 0
    return True


def words(line: Line, template: Sequence[str]) -> tuple[str, ...]:
    """The command for `line`. With a template, gpurun never passes the line's text to a shell."""
    if not template:
        return ("/bin/sh", "-c", line.text)
    filled: list[str] = []
    for word in _with_placeholder(template):
        if word == PLACEHOLDER:
            filled += shlex.split(line.text)
        else:
            filled.append(word.replace(PLACEHOLDER, line.text))
    return tuple(filled)


def _with_placeholder(template: Sequence[str]) -> Sequence[str]:
    """The template, with a placeholder added at its end if it has none, as xargs does."""
    return template if any(PLACEHOLDER in word for word in template) else [*template, PLACEHOLDER]
