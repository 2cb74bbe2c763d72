"""Command lines to suggest in place of the one that the user typed."""

import shlex
from collections.abc import Collection, Iterator, Sequence

from gpurun.agent import options
from gpurun.agent.options import Option
from gpurun.cli.commands import COMMANDS
from gpurun.errors import BadValue, UsageError
from gpurun.text import printable


def retyped(typed: Sequence[str], command: Sequence[str], *added: str, instead: Collection[str] = ()) -> str:
    """The user's line with `added` put in, less the options named in `instead` and those that `added` overrides."""
    dropped = set(instead)
    for option in filter(None, map(options.option_for, added)):
        if option.name not in instead:
            dropped.update(options.conflicting(option.name))
    kept = [word for option, words in _split(typed) if option.name not in dropped for word in words]
    separator = ["--"] if command and command[0].startswith("-") else []
    return printable(shlex.join(["gpurun", *kept, *added, *separator, *command]))


def refuse_separate_unit(typed: Sequence[str], command: Sequence[str]) -> None:
    """In `-t 2 hours python`, the unit would be taken for the command."""
    if not (typed and command):
        return
    for option, words in list(_split(typed))[-1:]:
        value = words[-1] if len(words) > 1 else words[0].partition("=")[2] or words[0][2:]
        if value[-1:].isdigit() and not _accepts(option, value) and _accepts(option, f"{value} {command[0]}"):
            line = shlex.join(["gpurun", *typed[:-1], typed[-1] + command[0], *command[1:]])
            problem = f"{option.long_flag} {printable(value)} has a space before its unit"
            raise UsageError(f"{problem}.\nFor example: {printable(line)}")


def _accepts(option: Option, value: str) -> bool:
    try:
        option.parse(value)
    except BadValue:
        return False
    return True


def _split(typed: Sequence[str]) -> Iterator[tuple[Option, list[str]]]:
    """Each option that click has accepted, with its words. A cluster such as `-wg2` is taken apart."""
    words = list(typed)
    while words:
        word = words.pop(0)
        is_long = word.startswith("--")
        flag = word.partition("=")[0] if is_long else word[:2]
        option = options.option_for(flag)
        if option is None:  # The `--` before the command.
            return
        if option.metavar is None:
            yield option, [flag]
            if word != flag and not is_long:
                words.insert(0, f"-{word[2:]}")
        elif word == flag:
            yield option, [flag, words.pop(0)]
        else:
            yield option, [word]


def gpuctl_command(words: Sequence[str]) -> str | None:
    """The same words after `gpuctl`, if that has such a command."""
    if any(words[0] in names for names in COMMANDS.values()):
        return printable(shlex.join(["gpuctl", *words]))
    return None
