"""Completion scripts, made from the click definitions. They call gpuctl only for job ids, pools and GPUs."""

from gpurun.cli.completion import bash, fish, zsh
from gpurun.cli.completion.definitions import subcommands

__all__ = ["SCRIPTS", "subcommands", "zsh_autoloaded"]

SCRIPTS = {"bash": bash.script, "zsh": zsh.script, "fish": fish.script}


def zsh_autoloaded() -> str:
    """The zsh script as a file for a folder on `fpath`. zsh runs the file at the first Tab."""
    return f'#compdef gpurun gpuctl\n{zsh.script()}_$service "$@"\n'
