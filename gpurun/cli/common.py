"""Running a click command, reading its values and printing its results."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

from gpurun.errors import BadValue, UsageError
from gpurun.text import printable

_MAX_QUOTED_LENGTH = 60
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def invoke(command: click.Command, name: str) -> int:
    """Run `command` and return its exit status. click's own errors are raised as UsageError."""
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        command_path = context.command_path if context and not context.command.hidden else name
        message = printable(error.format_message())
        raise UsageError(f"{message[0].lower()}{message[1:]}\nFor help: {command_path} --help") from None
    return status if isinstance(status, int) else 0


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A click type that reads its value with one of gpurun's parsers, so that both programs accept the same forms."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except BadValue as error:
            typed = printable(str(value)[:_MAX_QUOTED_LENGTH])
            if isinstance(param, click.Option):
                typed = f"{param.opts[-1]} {typed}"
            examples = " or ".join(example for example in (error.example, error.other) if example)
            raise UsageError(f"{typed} {error.problem}.\nFor example: {examples}") from None


def say(text: str) -> None:
    """Print one of gpuctl's messages on stderr."""
    click.echo(f"gpuctl: {text}", err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow([_csv_field(row[name]) for name in columns])


def _csv_field(value: object) -> object:
    """A value made safe for CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, list):
        value = " ".join("?" if item is None else str(item) for item in value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    if text.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{text}"
    return text
