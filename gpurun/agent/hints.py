"""Command lines to suggest in place of the one that the user typed."""

import shlex
from collections.abc import Collection, Sequence

from gpurun.agent import command_line, options
from gpurun.agent.command_line import Typed
from gpurun.agent.options import Option
from gpurun.errors import BadValue, UsageError
from gpurun.gpuctl_commands import COMMANDS
from gpurun.text import printable


def retyped(typed: Sequence[str], command: Sequence[str], *added: str, instead: Collection[str] = ()) -> str:
    """The user's command line with the words `added`.

    The options that are named in `instead` are left out, and so are those that conflict with the added ones.
    """
    dropped = set(instead)
    for word in added:
        added_option = options.option_for(word)
        if added_option is not None and added_option.name not in instead:
            dropped.update(options.conflicting(added_option.name))
    line = ["gpurun"]
    for each in _split_options(typed):
        if each.option.name not in dropped:
            line += _shown(each)
    line += added
    if command and command[0].startswith("-"):
        line.append("--")
    return printable(shlex.join([*line, *command]))


def refuse_separate_unit(typed: Sequence[str], command: Sequence[str]) -> None:
    """Raise UsageError for a line such as `-t 2 hours python`, in which the unit would be taken for the command."""
    typed_options = _split_options(typed)
    if not typed_options or not command:
        return
    option, _, value = typed_options[-1]
    if not isinstance(value, str):
        return
    if value[-1:].isdigit() and not _accepts(option, value) and _accepts(option, f"{value} {command[0]}"):
        *words, number = (word for each in typed_options for word in _shown(each))
        line = shlex.join(["gpurun", *words, number + command[0], *command[1:]])
        problem = f"{option.long_flag} {printable(value)} has a space before its unit"
        raise UsageError(f"{problem}.\nFor example: {printable(line)}")


def gpuctl_command(words: Sequence[str]) -> str | None:
    """The same words as a gpuctl command line, or None if gpuctl has no such command."""
    if words[0] in COMMANDS:
        return printable(shlex.join(["gpuctl", *words]))
    return None


def _shown(typed: Typed) -> tuple[str, ...]:
    """The URL of --notify is a secret, and our messages may go to a log that others can read."""
    return ("--notify", "URL") if typed.option.name == "notify" and typed.value else typed.words


def _accepts(option: Option, value: str) -> bool:
    try:
        option.parse(value)
    except BadValue:
        return False
    return True


def _split_options(typed: Sequence[str]) -> tuple[Typed, ...]:
    line = command_line.split(typed)
    return line.options if line else ()
