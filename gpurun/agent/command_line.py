"""Taking a well-formed gpurun command line apart, as click does. For any other line, click explains the mistake."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.agent import options
from gpurun.agent.options import Option


class Typed(NamedTuple):
    """One option as it was typed. A cluster such as `-wg2` gives one for each option in it."""

    option: Option
    words: tuple[str, ...]
    value: str | bool


class CommandLine(NamedTuple):
    """gpurun's arguments: its own options, and the command that follows them."""

    options: tuple[Typed, ...]
    before_command: tuple[str, ...]
    command: tuple[str, ...]

    @property
    def values(self) -> dict[str, str | bool | tuple[str | bool, ...]]:
        """By each option's name, the last value that it was given, or all of them if it is repeatable."""
        values: dict[str, str | bool | tuple[str | bool, ...]] = {each.option.name: each.value for each in self.options}
        for name in values.keys() & options.REPEATABLE:
            values[name] = tuple(each.value for each in self.options if each.option.name == name)
        return values


def split(arguments: Sequence[str]) -> CommandLine | None:
    """The parts of the line, or None if it has an unknown option, such as --help, or an option lacks its value."""
    typed: list[Typed] = []
    position, rest_of_cluster = 0, ""
    while rest_of_cluster or (position < len(arguments) and arguments[position].startswith("-")):
        word, is_in_cluster = rest_of_cluster or arguments[position], bool(rest_of_cluster)
        if word == "-":
            break
        position += not is_in_cluster
        if word == "--" and not is_in_cluster:
            break
        is_long = word.startswith("--") and not is_in_cluster
        flag = word.partition("=")[0] if is_long else word[:2]
        option, attached = options.option_for(flag), word[len(flag) :]
        if option is None or (option.metavar is None and is_long and attached):
            return None
        rest_of_cluster = f"-{attached}" if option.metavar is None and attached else ""
        if option.metavar is None:
            typed.append(Typed(option, (flag,), flag != option.flags.partition("/")[2]))
        elif attached:
            typed.append(Typed(option, (word,), attached[1:] if is_long else attached))
        elif position < len(arguments):
            typed.append(Typed(option, (flag, arguments[position]), arguments[position]))
            position += 1
        else:
            return None
    return CommandLine(tuple(typed), tuple(arguments[:position]), tuple(arguments[position:]))
