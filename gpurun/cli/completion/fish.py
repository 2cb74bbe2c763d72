"""The completion script for fish."""

from collections.abc import Iterator

import click

from gpurun.cli.completion.definitions import LISTED_KINDS, VALUES, flags_of, names_with_values, subcommands, summary_of
from gpurun.cli.run import gpurun


def script() -> str:
    rules = "\n".join(_rules())
    return f"""\
function __gpurun_command
    set -l words (commandline -opc)[2..-1]
    while set -q words[1]
        if contains -- $words[1] {" ".join(names_with_values(gpurun))}
            set words $words[3..-1]
        else if string match -qr -- '^(-|\\w+=)' $words[1]
            set -e words[1]
        else
            string escape -- $words
            return 0
        end
    end
    return 1
end
complete -c gpurun -e
complete -c gpuctl -e
complete -c gpurun -xa '(complete -C (string join " " -- (__gpurun_command) (commandline -ct)))'
{rules}
"""


def _rules() -> Iterator[str]:
    """The `complete` commands for gpurun's options, and for gpuctl's commands and their options."""
    yield from _option_rules("gpurun", "not __gpurun_command >/dev/null", gpurun)
    for name, command in subcommands():
        condition = f"__fish_seen_subcommand_from {name}"
        yield f"complete -c gpuctl -n __fish_use_subcommand -xa {name} -d '{summary_of(command)}'"
        yield f"complete -c gpuctl -n '{condition}' {_offer(VALUES.get(name, ''))}"
        yield from _option_rules("gpuctl", condition, command)


def _option_rules(program: str, condition: str, command: click.Command) -> Iterator[str]:
    for flag in flags_of(command):
        names = " ".join(f"-l {name[2:]}" if name.startswith("--") else f"-s {name[1]}" for name in flag.names)
        rule = f"complete -c {program} -n '{condition}' {names} -d '{flag.help}'"
        if flag.takes_value:
            rule += f" {_offer(flag.values)}"
        yield rule


def _offer(values: str) -> str:
    """The arguments with which `complete` offers these values."""
    if values in LISTED_KINDS:
        return f"-xa '(command gpuctl _words {values} 2>/dev/null)'"
    if values == "files":
        return "-rF"
    return f"-xa '{values}'"
