"""Finding the job's command, and adapting it to the lease."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from gpurun.agent import containers, environment, launchers
from gpurun.driver.variables import MASK
from gpurun.errors import NotFound, NotRunnable
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted
from gpurun.text import printable

_ASSIGNMENT = r"[A-Za-z_][A-Za-z0-9_]*="


class Command(NamedTuple):
    """A command line, with the environment that it runs in."""

    words: tuple[str, ...]
    environment: Mapping[str, str]
    path: str | None = None  # The program's file, once it has been located.


def split(words: Sequence[str], caller: Mapping[str, str]) -> Command:
    """The command in `words`. Leading VAR=value words are added to the caller's environment, as with env(1)."""
    assignments = list(takewhile(lambda word: re.match(_ASSIGNMENT, word), words))
    variables = dict(caller)
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        variables[name] = value
    return Command(tuple(words[len(assignments) :]), variables)


def without_folder(words: Sequence[str]) -> list[str]:
    """A command line with the program's folder left out, for showing."""
    if not words:
        return []
    return [os.path.basename(words[0]), *words[1:]]


def locate(command: Command, directory: str = "") -> str:
    """The file that execvp would run in `directory`. Raises NotFound or NotRunnable if there is none."""
    name = command.words[0] if command.words else ""
    candidates = _candidates(name, command.environment.get("PATH", os.defpath))
    for path in candidates:
        full_path = os.path.join(directory, path)
        if os.path.isfile(full_path) and os.access(full_path, os.X_OK):
            return path
    shown = printable(name)
    if "/" in name and os.path.isdir(name):
        raise NotRunnable(f"{shown} is a folder, not a program.")
    for path in candidates:
        if os.path.isfile(path):
            raise NotRunnable(f"{shown} is not executable.\nName its interpreter first, or: chmod +x {printable(path)}")
    raise NotFound(f"{shown or repr(name)}: command not found.{_not_found_hint(name)}")


def _candidates(name: str, search_path: str) -> list[str]:
    """The paths that execvp would try, in order."""
    if not name:
        return []
    if "/" in name:
        return [name]
    return [os.path.join(folder or ".", name) for folder in search_path.split(":")]


def _not_found_hint(name: str) -> str:
    """A further line for "command not found" if the mistake is a common one, and otherwise an empty string."""
    if os.path.isfile(name):
        prefix = "python " if name.endswith(".py") else "./"
        return f"\nFor the file here: gpurun {prefix}{printable(name)}"
    if " " in name:
        return "\nNo shell is involved. Leave out the quotes, or use: gpurun sh -c '...'"
    return ""


def warnings(command: Command, gpus: int | None) -> list[str]:
    """Warnings about running `command` in a job with this many GPUs. `gpus` is None if only the grant will tell."""
    texts = [containers.warning(command.words)]
    if gpus is not None:
        texts.append(launchers.warning(command.words, command.environment, gpus))
    return [f"warning: {text}" for text in texts if text]


def warning_after_grant(command: Command, granted: Granted, request: Request) -> str | None:
    """The warning that `warnings` had to leave out because the number of GPUs was not known yet."""
    if request.gpus is None and (text := launchers.warning(command.words, command.environment, len(granted.uuids))):
        return f"warning: {text}"
    return None


def adapted(command: Command, granted: Granted, mark: int, request: Request) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that keep the command within its lease."""
    words = list(command.words)
    variables = environment.for_job(command.environment, granted, request, words)
    variables |= containers.apptainer_variables(words, variables, granted)
    if run := containers.container_run(words):
        words = containers.confined(run, granted, mark, variables)
    elif launcher := launchers.find(words, variables):
        words = launcher.command(None if request.no_port else variables.get(environment.TORCH_PORT))
        variables[MASK] = launcher.mask(variables[MASK])
    return words, variables
