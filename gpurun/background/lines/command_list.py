"""Checking a file whose lines are shell commands, and telling its jobs from its other lines."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NoReturn

from gpurun.agent import containers, launchers, wrappers
from gpurun.background.lines import line_checks, rewriting, setup_lines, shell_command, shell_text, shells
from gpurun.background.lines.records import Line, Lines, Packer, Template
from gpurun.background.lines.rewriting import Rewritten
from gpurun.background.lines.sweep_file import BadLine, SweepFile, check_text, trimmed
from gpurun.driver.variables import MASK

_MAX_JOINED = 1000  # Lines in one command.
_BATCH_SIZE = 5000  # Lines that one shell process checks.
_WORDS_ONLY = re.compile(r"[\w./][\w@%+=:,./ -]*")
_RESERVED = (
    "if", "then", "elif", "else", "fi", "for", "select", "while", "until", "do", "done", "case", "in", "esac",
    "function", "exec", "wait", "disown", "echo", "test", "mapfile", "gpurun", "tmux", "screen", "rm",
)  # fmt: skip
_NUMBER = re.compile(r"[0-9]+")
_NUMBERS_MATTER = re.compile(rf"\$\{{?[0-9]|{MASK}=-|{MASK}.*{MASK}|gpurun|accelerate|deepspeed|c10d")
_ONLY_MASK = (rewriting.KEEP_MASK, f"export {rewriting.KEEP_MASK}")


def read(file: SweepFile) -> Lines:
    """The jobs in `file`. Raises UsageError for the first line that would not run as its author meant."""
    return _Reader(file).read()


@lru_cache(maxsize=1024)  # A file with tens of millions of lines has only a few different ones.
def _is_ordinary(text: str) -> bool:
    """Whether the line is just a program with plain arguments, and so needs none of the slower checks."""
    if len(text) > 1000 or not _WORDS_ONLY.fullmatch(text) or MASK in text:
        return False
    words = text.split()
    name = words[0].rpartition("/")[2]
    if name in _RESERVED or name in setup_lines.FIRST_WORDS or name in containers.APPTAINERS or "=" in words[0]:
        return False
    if wrappers.start_of_command(words) or launchers.name(words):
        return False
    return not containers.container_run(words) and not containers.warning(words)


class _Reader:
    """Goes through a list of commands once."""

    def __init__(self, file: SweepFile) -> None:
        self._file = file
        self._shell: tuple[str, ...] = ()
        self._is_minimal = False
        self._packer = Packer()
        self._setup: list[Line] = []
        self._possible_jobs: list[Line] = []  # The set-up lines since the last job that are jobs if none follows.
        self._wait: Line | None = None  # A `wait` that came after a job.
        self._change: tuple[Line, str] | None = None  # The last job, if it starts with a command such as `cd`.
        self._accepted: set[str] = set()  # Recent jobs that passed the checks, with 0 for each number.
        self._unchecked: dict[str, int] = {}  # The texts that the shell has not seen yet, with their line numbers.
        self._notices: dict[str, int] = {}  # Each with the number of the first line that it is about.

    def read(self) -> Lines:
        for number, text in self._commands():
            try:
                if _is_ordinary(text):
                    self._add_job(number, text)
                else:
                    self._add_unless_known(Line(number, text))
            except BadLine as bad:
                self._refuse(number, text, bad)
        self._check_syntax()
        for line in self._possible_jobs:
            self._setup.remove(line)
            self._packer.add(*line)
        setup = tuple(line for line in self._setup if line.number < self._packer.last_number)
        if setup:
            self._notices[_setup_notice(len(setup))] = setup[0].number
        notices = sorted((number, text) for text, number in self._notices.items())
        texts = tuple(f"{self._file.name}, line {number} {text}" for number, text in notices)
        return Lines(Template(shell=self._shell, setup=setup), bytes(self._packer.data), self._packer.count, texts)

    def _commands(self) -> Iterator[tuple[int, str]]:
        """Each command, joined with the lines that continue it, and the number of its first line."""
        numbered = enumerate(self._file.lines(), 1)
        for number, raw in numbered:
            text = trimmed(raw)
            try:
                if number == 1:
                    self._choose_shell(text)
                if not text or text[0] == "#":
                    continue
                if text[-1] in "\\&|" or "#" in text:
                    text = _joined(text, numbered)
            except BadLine as bad:
                self._refuse(number, text, bad)
            if text:
                yield number, text

    def _choose_shell(self, first_line: str) -> None:
        check_text(first_line)
        self._shell = shells.named_by(first_line)
        self._is_minimal = shells.is_minimal(self._shell or shells.DEFAULT)

    def _add_unless_known(self, line: Line) -> None:
        """The lines of a long list mostly differ only in their numbers, so one check is enough for many of them."""
        check_text(line.text)
        pattern = _NUMBER.sub("0", line.text)
        if pattern in self._accepted and not _NUMBERS_MATTER.search(line.text):
            self._add_job(*line)
            return
        self._add(line)
        if self._packer.last_number != line.number or len(self._accepted) >= _BATCH_SIZE:
            self._accepted.clear()  # After a set-up line, the same text may run in another way.
        elif not self._change:
            self._accepted.add(pattern)

    def _add(self, line: Line) -> None:
        scanned = shell_text.scan(line.text)
        if re.fullmatch(r"(?:wait|disown)(?: +[\w$!%@{}\[\]\"-]+)* *;?", scanned.text):
            if self._packer.count and scanned.text.startswith("wait"):
                self._wait = self._wait or line
            return
        shells.refuse_unbalanced(self._shell or shells.DEFAULT, scanned)
        line_checks.check_form(scanned)
        rewritten = rewriting.rewritten(scanned)
        commands = rewritten.commands
        if self._is_minimal:
            shells.refuse_bash_syntax(rewritten.line, commands)
        setup_lines.refuse_conda_without_hook(commands, self._setup)
        self._check(line.number, rewritten)
        if rewritten.masks and rewritten.line.text.rstrip("; ") in _ONLY_MASK:
            return
        line_checks.refuse_lone_removal(commands)
        if scanned.bare.endswith("&"):  # In a script, it would not affect the later lines.
            self._add_job(*line)
        elif setup_lines.is_setup(rewritten.line, commands) or (
            # A folder that is made at the top of the file must exist before any job starts.
            not self._packer.count and setup_lines.only_makes_folders(commands)
        ):
            self._setup.append(line)
            setup_lines.check(self._setup)
            if setup_lines.may_be_a_job(commands):
                self._possible_jobs.append(line)
        else:
            # Without a #! line, the file is a list of separate commands, and not a script.
            self._add_job(*line, setup_lines.lasting_change(rewritten) if self._shell else None)

    def _check(self, number: int, rewritten: Rewritten) -> None:
        if words := shell_command.without_shell(rewritten, self._setup):
            notices = line_checks.check_direct(rewritten, words)
        else:
            notices = line_checks.check(rewritten)
        if any("pipefail" in text for text in (*self._shell, *(line.text for line in self._setup))):
            notices = [notice for notice in notices if notice != line_checks.TEE_NOTICE]
        for notice in notices:
            self._notices.setdefault(notice, number)
        self._unchecked.setdefault(rewritten.line.text, number)
        if len(self._unchecked) >= _BATCH_SIZE:
            self._check_syntax()

    def _add_job(self, number: int, text: str, change: str | None = None) -> None:
        if self._wait:
            self._refuse(
                *self._wait,
                BadLine(
                    "waits for the lines before it, but a sweep starts each line as soon as a GPU is free",
                    "Remove it. If the later lines need the results, make them a second sweep with --after.",
                ),
            )
        if self._change and self._change[1] != change:
            self._refuse(
                *self._change[0],
                BadLine(
                    f"starts with `{self._change[1]}`, which in a script would also affect line {number}",
                    "If it should, put it on a line of its own. If not, put this whole line in parentheses.",
                ),
            )
        self._change = (Line(number, text), change) if change else None
        if self._possible_jobs:
            self._possible_jobs = []
        self._packer.add(number, text)

    def _check_syntax(self) -> None:
        lines = [Line(number, text) for text, number in self._unchecked.items()]
        self._unchecked = {}
        if invalid := shells.first_invalid(self._shell or shells.DEFAULT, lines):
            raise self._file.refusal(*invalid[0], invalid[1]) from None

    def _refuse(self, number: int, text: str, bad: BadLine) -> NoReturn:
        self._check_syntax()  # A mistake in an earlier line may be the cause of this one.
        raise self._file.refusal(number, text, bad) from None


def _setup_notice(count: int) -> str:
    if count == 1:
        return "is a set-up line. It is not a job, but runs at the start of each job after it."
    return f"is the first of {count} set-up lines. They are not jobs, but run at the start of each job after them."


def _joined(text: str, following: Iterator[tuple[int, str]]) -> str:
    """`text` with the lines that a shell would read as part of it, after a backslash, `&&`, `||` or `|`."""
    for _ in range(_MAX_JOINED):
        check_text(text)
        line = shell_text.scan(text)
        if line.bare.endswith("\\") or (line.unclosed not in ("", "'") and text.endswith("\\")):
            text = text[:-1]
        elif line.bare.endswith(("&&", "|", "|&")) and not line.bare.endswith("&|"):
            text = line.text + " "
        else:
            return text
        number, raw = next(following, (0, ""))
        if not number:
            raise BadLine("goes on past the end of the file", "Finish the command, or remove the \\, && or | from it.")
        text = (text + raw).strip()
    raise BadLine(f"goes on for more than the limit of {_MAX_JOINED} lines", "Move the command to a script.")
