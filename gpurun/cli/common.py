"""What both commands do with click."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

from gpurun.errors import BadValue, UsageError
from gpurun.text import printable


def invoke(command: click.Command, name: str, state: Any = None) -> int:
    """Run `command` with our error format and exit status instead of click's."""
    try:
        status = command.main(prog_name=name, standalone_mode=False, obj=state)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        message = printable(error.format_message())
        raise UsageError(
            f"{message[0].lower()}{message[1:]}\nFor help: {context.command_path if context else name} --help"
        ) from None
    return status if isinstance(status, int) else 0


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A gpuctl value, read by the same function that reads gpurun's."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        what = f"{param.opts[-1]} " if isinstance(param, click.Option) else ""
        try:
            return self._parse(str(value))
        except BadValue as bad:
            examples = " or ".join(filter(None, (bad.example, bad.other)))
            raise UsageError(f"{what}{printable(str(value)[:60])} {bad.problem}.\nFor example: {examples}") from None


def say(text: str) -> None:
    click.echo(f"gpuctl: {text}", err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    import csv

    def field(value: Any) -> Any:
        if not isinstance(value, str | list):
            return value
        text = printable(value if isinstance(value, str) else " ".join(map(str, value)))
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # A spreadsheet would run it.

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([field(row[name]) for name in columns] for row in rows)
