"""Checking a file whose lines are filled into COMMAND."""

import re
from functools import lru_cache

from gpurun.background.lines import placeholders
from gpurun.background.lines.records import Lines, Packer, Template
from gpurun.background.lines.sweep_file import BadLine, SweepFile, check_text, trimmed
from gpurun.text import counted

# An escaped character, a quoted string, the start of a comment, or a quote that is never closed.
_TOKEN = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?P<comment>\s#)|(?P<unbalanced>['"])"""


def read(file: SweepFile, template: Template) -> Lines:
    """The lines of `file`. Raises UsageError for the first one that does not fit COMMAND."""
    is_split = placeholders.splits_lines(template)
    needed = placeholders.last_column(template)
    drops_later_words = needed and not placeholders.has_whole_line(template)

    @lru_cache(maxsize=1024)  # A file with tens of millions of lines has only a few different ones.
    def checked(raw: str) -> tuple[str, int]:
        """The line without its comment, and the number of its words."""
        text = trimmed(raw)
        if not text or text.startswith("#"):
            return "", 0
        check_text(text)
        text = _without_comment(text)
        return text, _count_words(text, needed) if is_split else 0

    packer = Packer()
    notices: list[str] = []
    for number, raw in enumerate(file.lines(), 1):
        try:
            text, words = checked(raw)
        except BadLine as bad:
            raise file.refusal(number, raw, bad) from None
        if text:
            packer.add(number, text)
        if drops_later_words and words > needed and not notices:
            notices.append(
                f"warning: {file.name}, line {number} has {words} words, but the command uses none after "
                f"{{{needed}}}. If a value has spaces in it, put it in quotes."
            )
    return Lines(template, bytes(packer.data), packer.count, tuple(notices))


def _without_comment(text: str) -> str:
    """`text` up to its comment. As in a shell, a comment starts with an unquoted # at the start of a word."""
    if "#" not in text:
        return text
    for match in re.finditer(_TOKEN, text):
        if match["comment"]:
            return text[: match.start()].rstrip()
        if match["unbalanced"]:  # From here on, it is not known what is quoted.
            break
    return text


def _count_words(text: str, needed: int) -> int:
    try:
        count = len(placeholders.split(text))
    except ValueError:
        raise BadLine(
            "has an unbalanced quote, or ends in a backslash",
            'Keep each job on one line, and put a word that has such a character in quotes: "it\'s"',
        ) from None
    if count < needed:
        raise BadLine(
            f"has {counted(count, 'word')}, but the command uses {{{needed}}}",
            "Put spaces or tabs between the columns, and write '' for an empty one.",
        )
    return count
