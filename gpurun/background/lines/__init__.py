"""The lines of a sweep, and the command that each stands for.

A sweep's input is a grid, a list of arguments for COMMAND, both of these, or a list of commands. The rest of gpurun
uses only the names in this file.
"""

import heapq
import shlex
from collections.abc import Iterable, Iterator, Sequence

from gpurun.agent import redaction
from gpurun.background.lines import argument_list, command_list, grids, placeholders, records, shell_command
from gpurun.background.lines.records import Line, Lines, Template, each
from gpurun.background.lines.sweep_file import SweepFile
from gpurun.errors import UsageError

__all__ = ["Line", "Lines", "Template", "as_file", "each", "label", "program_varies", "read", "shown", "words"]


def read(source: str | None, words: Sequence[str], *, grid: Sequence[str] = (), columns: bool = False) -> Lines:
    """The jobs to run. All are checked here, so that a mistake in the last is found before the first one starts.

    `source` is a path, `-` for standard input, or None if there is only a grid. `grid` has the NAME=A,B texts.
    """
    template = Template(tuple(words), columns, grids.parse(grid))
    placeholders.check(template, has_file=source is not None)
    lines = grids.alone(template) if source is None else _read_file(SweepFile(source), template)
    return lines._replace(notices=(*placeholders.warnings(template, has_file=source is not None), *lines.notices))


def _read_file(file: SweepFile, template: Template) -> Lines:
    lines = argument_list.read(file, template) if template.words else command_list.read(file)
    if not lines.count:
        raise UsageError(f"{file.name} has no lines to run.")
    return grids.for_each(lines) if template.grid else lines


def words(line: Line, template: Template) -> tuple[str, ...]:
    """The command for `line`, which may start with VAR=value words. With a COMMAND, gpurun uses no shell."""
    if not template.words:
        return shell_command.words(line, template)
    return placeholders.filled(template, *grids.split(line, template.grid))


def label(line: Line, template: Template) -> str:
    """The line as its owner knows it, such as `lr=0.1 seed=2` for a grid. It has yet to go through `printable`."""
    values, text = grids.split(line, template.grid)
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in values.items()), text]).strip()


def shown(line: Line, template: Template) -> str:
    """The command as other users see it. A line that a shell runs is shown without the `sh -c`."""
    if template.words:
        return redaction.shown(words(line, template))
    return redaction.redacted(line.text)[: redaction.MAX_LENGTH]


def program_varies(words: Sequence[str], grid: Sequence[str], columns: bool) -> bool:
    """Whether the first word has a placeholder, so that the program cannot be located in advance."""
    return bool(words) and placeholders.is_in(words[0], [text.partition("=")[0] for text in grid], columns)


def as_file(lines: Iterable[Line], template: Template) -> Iterator[bytes] | None:
    """A file that runs just these lines in the same way, and under the same numbers. None for a grid."""
    if template.grid:
        return None
    first = [Line(1, "#!" + " ".join(template.shell))] if template.shell else []
    return _padded(heapq.merge(first, template.setup, lines))


def _padded(lines: Iterable[Line]) -> Iterator[bytes]:
    last_number = 0
    for number, text in lines:
        yield b"\n" * (number - last_number - 1) + records.encoded(text) + b"\n"
        last_number = number
