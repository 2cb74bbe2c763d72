"""The completion script for bash."""

import click

from gpurun.cli.completion.definitions import LISTED_KINDS, VALUES, flags_of, names_with_values, subcommands
from gpurun.cli.gpuctl import gpuctl
from gpurun.cli.run import gpurun


def script() -> str:
    per_command = "".join(_command_case(name, command) for name, command in subcommands())
    return f"""\
_gpurun_offer() {{
    local words=$1 typed=$2 before=
    case $1 in
    files) compopt -o default 2>/dev/null; return ;;
    {"|".join(LISTED_KINDS)}) words=$(command gpuctl _words "$1" 2>/dev/null) ;;
    esac
    [[ $typed == *,* ]] && before=${{typed%,*}},
    mapfile -t COMPREPLY < <(compgen -P "$before" -W "$words" -- "${{typed##*,}}")
}}
_gpurun() {{
    local at=1 kind option=$3 typed=$2
    while ((at < COMP_CWORD)); do
        case ${{COMP_WORDS[at]}} in
        --) ((at++)); break ;;
        {"|".join(names_with_values(gpurun))}|=|:) [[ ${{COMP_WORDS[at + 1]}} == = ]] && ((at++)); ((at += 2)) ;;
        -*) ((at++)) ;;
        *) [[ ${{COMP_WORDS[at + 1]}} == = ]] || break; ((at++)) ;;
        esac
    done
    if ((at > COMP_CWORD)); then
        [[ $option == = ]] && option=${{COMP_WORDS[COMP_CWORD - 2]}}
        case $option in
{_value_cases(gpurun)}        esac
        _gpurun_offer "$kind" "${{typed#=}}"
    elif ((at == COMP_CWORD)) && [[ $typed == -* ]]; then
        _gpurun_offer '{_flag_names(gpurun)}' "$typed"
    elif declare -F _comp_command_offset >/dev/null; then
        _comp_command_offset "$at"
    elif declare -F _command_offset >/dev/null; then
        _command_offset "$at"
    elif ((at == COMP_CWORD)); then
        mapfile -t COMPREPLY < <(compgen -c -- "$typed")
    else
        _gpurun_offer files
    fi
}}
_gpuctl() {{
    local flags='{_flag_names(gpuctl)}' kind='{" ".join(name for name, _ in subcommands())}'
    ((COMP_CWORD > 1)) && case ${{COMP_WORDS[1]}} in
{per_command}    esac
    [[ $2 == -* ]] && kind=$flags
    _gpurun_offer "$kind" "$2"
}}
complete -F _gpurun gpurun
complete -F _gpuctl gpuctl
"""


def _command_case(name: str, command: click.Command) -> str:
    """The branch of the `case` statement for one of gpuctl's commands."""
    return (
        f"    {name})\n"
        f"        flags='{_flag_names(command)}' kind='{VALUES.get(name, '')}'\n"
        f"        case $3 in\n{_value_cases(command)}        esac ;;\n"
    )


def _value_cases(command: click.Command) -> str:
    """The branches of a `case` statement that says what to offer after each option that takes a value."""
    flags = [flag for flag in flags_of(command) if flag.takes_value]
    return "".join(f"        {'|'.join(flag.names)}) kind='{flag.values}' ;;\n" for flag in flags)


def _flag_names(command: click.Command) -> str:
    return " ".join(name for flag in flags_of(command) for name in flag.names)
