"""Completion scripts, made from the click definitions. They call gpuctl only for job ids, pools and GPUs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import click

from gpurun.cli.gpuctl import gpuctl
from gpurun.cli.run import gpurun

# What an option's or a command's values are: a kind that `gpuctl _words` lists, files, or these very words.
_LISTED = ("jobs", "pools", "gpus")
_VALUES = {
    **dict.fromkeys(("--devices", "--among", "--prefer", "drain", "resume"), "gpus"),
    **dict.fromkeys(("--after", "why", "cancel", "wait", "logs", "extend", "release"), "jobs"),
    **dict.fromkeys(("--output", "--each-line", "--python", "--report", "--from"), "files"),
    "--pool": "pools",
    "--priority": "low normal high",
    "--ids": "index uuid",
    "shell-init": "bash zsh fish",
}


class Flag(NamedTuple):
    names: list[str]
    takes_value: bool
    values: str
    help: str


def _flags(command: click.Command) -> list[Flag]:
    context = click.Context(command, help_option_names=["-h", "--help"])
    options = (param for param in command.get_params(context) if isinstance(param, click.Option))
    return [
        Flag(
            sorted(each.opts + each.secondary_opts),
            not each.is_flag,
            _VALUES.get(max(each.opts, key=len), ""),
            _plain(each.help),
        )
        for each in options
    ]


def _plain(text: str | None) -> str:
    """Its first clause, with nothing that any of the shells would need escaped."""
    return re.sub(r"[^\w ,/-]", "", re.split(r"[.:] |\.$", text or "")[0])


def subcommands() -> Iterator[tuple[str, click.Command]]:
    context = click.Context(gpuctl)
    for name in gpuctl.list_commands(context):
        if (command := gpuctl.get_command(context, name)) and not command.hidden:
            yield name, command


def _with_values(command: click.Command) -> list[str]:
    return [name for flag in _flags(command) if flag.takes_value for name in flag.names]


def bash() -> str:
    def cases(command: click.Command, indent: str) -> str:
        valued = (flag for flag in _flags(command) if flag.takes_value)
        return "".join(f"{indent}{'|'.join(flag.names)}) kind='{flag.values}' ;;\n" for flag in valued)

    def names(command: click.Command) -> str:
        return " ".join(name for flag in _flags(command) for name in flag.names)

    per_command = "".join(
        f"    {name})\n        flags='{names(command)}' kind='{_VALUES.get(name, '')}'\n"
        f"        case $3 in\n{cases(command, ' ' * 8)}        esac ;;\n"
        for name, command in subcommands()
    )
    return f"""\
_gpurun_offer() {{
    local words=$1 typed=$2 before=
    case $1 in
    files) compopt -o default 2>/dev/null; return ;;
    {"|".join(_LISTED)}) words=$(command gpuctl _words "$1" 2>/dev/null) ;;
    esac
    [[ $typed == *,* ]] && before=${{typed%,*}},
    mapfile -t COMPREPLY < <(compgen -P "$before" -W "$words" -- "${{typed##*,}}")
}}
_gpurun() {{
    local at=1 kind option=$3 typed=$2
    while ((at < COMP_CWORD)); do
        case ${{COMP_WORDS[at]}} in
        --) ((at++)); break ;;
        {"|".join(_with_values(gpurun))}|=|:) [[ ${{COMP_WORDS[at + 1]}} == = ]] && ((at++)); ((at += 2)) ;;
        -*) ((at++)) ;;
        *) [[ ${{COMP_WORDS[at + 1]}} == = ]] || break; ((at++)) ;;
        esac
    done
    if ((at > COMP_CWORD)); then
        [[ $option == = ]] && option=${{COMP_WORDS[COMP_CWORD - 2]}}
        case $option in
{cases(gpurun, " " * 8)}        esac
        _gpurun_offer "$kind" "${{typed#=}}"
    elif ((at == COMP_CWORD)) && [[ $typed == -* ]]; then
        _gpurun_offer '{names(gpurun)}' "$typed"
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
    local flags='{names(gpuctl)}' kind='{" ".join(name for name, _ in subcommands())}'
    ((COMP_CWORD > 1)) && case ${{COMP_WORDS[1]}} in
{per_command}    esac
    [[ $2 == -* ]] && kind=$flags
    _gpurun_offer "$kind" "$2"
}}
complete -F _gpurun gpurun
complete -F _gpuctl gpuctl
"""


def zsh() -> str:
    def action(values: str) -> str:
        return (
            f"_gpurun_words {values}"
            if values in _LISTED
            else "_files"
            if values == "files"
            else f"({values})"
            if values
            else " "
        )

    def specs(command: click.Command) -> str:
        return " \\\n        ".join(
            f"'{name}{('=' if name[1] == '-' else '+') * flag.takes_value}[{flag.help}]"
            + (f":value:{action(flag.values)}'" if flag.takes_value else "'")
            for flag in _flags(command)
            for name in flag.names
        )

    described = " ".join(f"'{name}:{_plain(command.get_short_help_str(80))}'" for name, command in subcommands())
    per_command = "".join(
        f"    {name}) _arguments {specs(command)}"
        + (f" '*:value:{action(_VALUES[name])}'" if name in _VALUES else "")
        + " ;;\n"
        for name, command in subcommands()
    )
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
    _arguments -s -S -A '-*' {specs(gpurun)} \\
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


def fish() -> str:
    def offer(values: str) -> str:
        return (
            f"-xa '(command gpuctl _words {values} 2>/dev/null)'"
            if values in _LISTED
            else "-rF"
            if values == "files"
            else f"-xa '{values}'"
        )

    def lines(program: str, condition: str, command: click.Command) -> Iterator[str]:
        for flag in _flags(command):
            names = " ".join(f"-l {name[2:]}" if name[1] == "-" else f"-s {name[1]}" for name in flag.names)
            rule = f"complete -c {program} -n '{condition}' {names} -d '{flag.help}'"
            yield f"{rule} {offer(flag.values)}" if flag.takes_value else rule

    rules = list(lines("gpurun", "not __gpurun_command >/dev/null", gpurun))
    for name, command in subcommands():
        chosen = f"__fish_seen_subcommand_from {name}"
        rules.append(
            f"complete -c gpuctl -n __fish_use_subcommand -xa {name} -d '{_plain(command.get_short_help_str(80))}'"
        )
        rules += [f"complete -c gpuctl -n '{chosen}' {offer(_VALUES.get(name, ''))}", *lines("gpuctl", chosen, command)]
    return f"""\
function __gpurun_command
    set -l words (commandline -opc)[2..-1]
    while set -q words[1]
        if contains -- $words[1] {" ".join(_with_values(gpurun))}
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
""" + "".join(f"{rule}\n" for rule in rules)


def zsh_autoloaded() -> str:
    """As a file on fpath, which zsh runs at the first Tab."""
    return f'#compdef gpurun gpuctl\n{zsh()}_$service "$@"\n'


SCRIPTS = {"bash": bash, "zsh": zsh, "fish": fish}
