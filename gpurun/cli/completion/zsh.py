"""The completion script for zsh."""

import click

from gpurun.cli.completion.definitions import LISTED_KINDS, VALUES, Flag, flags_of, subcommands, summary_of
from gpurun.cli.run import gpurun


def script() -> str:
    described = " ".join(f"'{name}:{summary_of(command)}'" for name, command in subcommands())
    per_command = "".join(_command_case(name, command) for name, command in subcommands())
    return f"""\
_gpurun_words() {{
    compset -P '*,'
    compadd -- ${{(f)"$(command gpuctl _words ${{@[-1]}} 2>/dev/null)"}}
}}
_gpurun_command() {{
    while ((CURRENT > 1)) && [[ $words[1] == [A-Za-z_]*=* ]]; do shift words; ((CURRENT--)); done
    _normal
}}
_gpurun() {{
    _arguments -s -S -A '-*' {_specs(gpurun)} \\
        '*::command:_gpurun_command'
}}
_gpuctl() {{
    local -a subcommands=({described})
    ((CURRENT == 2)) && {{ _describe command subcommands; return }}
    shift words; ((CURRENT--))
    case $words[1] in
{per_command}    esac
}}
if (($+functions[compdef])); then compdef _gpurun gpurun; compdef _gpuctl gpuctl; fi
"""


def _command_case(name: str, command: click.Command) -> str:
    """The branch of the `case` statement for one of gpuctl's commands."""
    specs = _specs(command)
    if name in VALUES:
        specs += f" '*:value:{_action(VALUES[name])}'"
    return f"    {name}) _arguments {specs} ;;\n"


def _specs(command: click.Command) -> str:
    """A command's options, in the syntax of zsh's `_arguments`."""
    return " \\\n        ".join(_spec(name, flag) for flag in flags_of(command) for name in flag.names)


def _spec(name: str, flag: Flag) -> str:
    if not flag.takes_value:
        return f"'{name}[{flag.help}]'"
    # These suffixes let the value be in the same word, as in `--time=1h` and `-t1h`.
    suffix = "=" if name.startswith("--") else "+"
    return f"'{name}{suffix}[{flag.help}]:value:{_action(flag.values)}'"


def _action(values: str) -> str:
    """What `_arguments` does to offer these values."""
    if values in LISTED_KINDS:
        return f"_gpurun_words {values}"
    if values == "files":
        return "_files"
    if values:
        return f"({values})"
    return " "
