"""Finding the quotes, the comment and the simple commands in a line for a shell.

This is only enough to recognize common forms. Whether a line is valid, and what it means, is left to the shell.
"""

import os
import re
from typing import NamedTuple

from gpurun.agent import wrappers

BACKGROUND = r"(?<![&<>|])&(?![&>])"
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[\w*\])?\+?=")

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"  # Up to four deep.
_DOUBLE_QUOTES = rf'"(?:\\.|\${_PARENTHESES}|\$(?!\()|[^"\\$])*"'
_TOKEN = re.compile(
    rf"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|{_DOUBLE_QUOTES}|`[^`]*`|\$\{{[^}}]*\}}|\${_PARENTHESES}|(?<==){_PARENTHESES}"""
    r"""|(?P<comment>(?<![^ \t;&|])#)|(?P<unbalanced>['"`]|\$[({])"""
)
_SEPARATOR = re.compile(rf"&&|\|&|(?<!>)\||[;()\n]|{BACKGROUND}")
_WORD = re.compile(r"[^ \t]+")
# The words that may stand before a command, or end a group of commands.
_KEYWORDS = ("!", "{", "}", "if", "then", "elif", "else", "fi", "while", "until", "do", "done", "esac", "exec")


class Command(NamedTuple):
    """A simple command in a line."""

    words: list[str]  # As they were typed, with their quotes.
    spans: list[tuple[int, int]]  # Where each word starts and ends in the line.
    program: int  # The position of the program, after any VAR=value words and wrappers such as `env`.
    name: str  # The program without its folder. It is empty if the command only sets variables.


class ShellText(NamedTuple):
    """A line without its comment."""

    text: str
    bare: str  # The same, with `_` for each character that is quoted or is part of `$(...)` or `${...}`.
    unclosed: str  # The quote or bracket whose end was not found, if any. All that follows it counts as quoted.

    def commands(self) -> list[Command]:
        found = []
        start = 0
        for part in _SEPARATOR.sub(lambda match: "\n" * len(match[0]), self.bare).split("\n"):
            spans = [match.span() for match in _WORD.finditer(self.bare, start, start + len(part))]
            words = [self.text[first:end] for first, end in spans]
            start += len(part) + 1
            while words and words[0] in _KEYWORDS:
                del words[0], spans[0]
            if words:
                plain_words = [unquoted(word) if word[0] in "'\"" else word for word in words]
                program = wrappers.start_of_command(plain_words)
                name = "" if all(map(ASSIGNMENT.match, words)) else os.path.basename(plain_words[program])
                found.append(Command(words, spans, program, name))
        return found


def scan(text: str) -> ShellText:
    bare = ""
    for match in _TOKEN.finditer(text):
        bare += text[len(bare) : match.start()]
        if match["comment"]:
            bare = bare.rstrip(" \t")
            return ShellText(text[: len(bare)], bare, "")
        if match["unbalanced"]:
            return ShellText(text, bare.ljust(len(text), "_"), match[0])
        bare += "_" * len(match[0])
    return ShellText(text, bare + text[len(bare) :], "")


def unquoted(word: str) -> str:
    """A word without its quotes, but with its variables. It is unchanged if its quotes are not simple."""
    return re.sub(r"""'([^']*)'|"((?:\\.|[^"\\])*)\"""", lambda match: match[1] or _unescaped(match[2] or ""), word)


def _unescaped(text: str) -> str:
    return re.sub(r'\\(["$`\\])', r"\1", text)


def expandable(text: str) -> str:
    """`text` without the parts in which a shell expands no variable."""
    return re.sub(r"""\\.|'[^']*'|("(?:\\.|[^"\\])*")""", lambda match: match[1] or "", text)
