"""What there is to complete, in a form that does not depend on the shell."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import click

from gpurun.cli.gpuctl import gpuctl

# The kinds of value that a completion script gets by running `gpuctl _words KIND`.
LISTED_KINDS = ("jobs", "pools", "gpus")
# What to offer after an option or a command: one of LISTED_KINDS, "files", or a fixed list of words.
VALUES = {
    **dict.fromkeys(("--devices", "--among", "--prefer", "drain", "resume"), "gpus"),
    **dict.fromkeys(("--after", "--after-any", "--sweep", "show", "why", "cancel", "wait", "logs", "extend"), "jobs"),
    **dict.fromkeys(("hold", "release", "promote", "edit", "retry"), "jobs"),
    **dict.fromkeys(("--output", "--each-line", "--python", "--report", "--from"), "files"),
    "--pool": "pools",
    "--priority": "low normal high",
    "--notify-on": "start end fail",
    "--ids": "index uuid",
    "shell-init": "bash zsh fish",
}


class Flag(NamedTuple):
    """A command-line option."""

    names: list[str]
    takes_value: bool
    values: str  # Its entry in VALUES, or empty.
    help: str


def subcommands() -> Iterator[tuple[str, click.Command]]:
    """gpuctl's commands with their names, in the order of its help."""
    context = click.Context(gpuctl)
    for name in gpuctl.list_commands(context):
        if command := gpuctl.get_command(context, name):
            yield name, command


def flags_of(command: click.Command) -> list[Flag]:
    context = click.Context(command, help_option_names=["-h", "--help"])
    return [_flag(param) for param in command.get_params(context) if isinstance(param, click.Option)]


def names_with_values(command: click.Command) -> list[str]:
    """All the names of the command's options that take a value."""
    return [name for flag in flags_of(command) if flag.takes_value for name in flag.names]


def summary_of(command: click.Command) -> str:
    return _first_clause(command.get_short_help_str(80))


def _flag(option: click.Option) -> Flag:
    long_name = max(option.opts, key=len)
    return Flag(
        names=sorted(option.opts + option.secondary_opts),
        takes_value=not option.is_flag,
        values=VALUES.get(long_name, ""),
        help=_first_clause(option.help or ""),
    )


def _first_clause(text: str) -> str:
    """The first clause of a help text, without any character that a shell would need escaped."""
    clause = re.split(r"[.:] |\.$", text)[0]
    return re.sub(r"[^\w ,/-]", "", clause)
