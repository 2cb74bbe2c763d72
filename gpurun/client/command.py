"""Finding the job's command, adapting it to the lease, and executing it."""

import errno
import os
import re
import resource
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, NoReturn

from gpurun.agent import container_watcher, containers, environment, launchers
from gpurun.client import display
from gpurun.driver.variables import MASK
from gpurun.errors import NotFound, NotRunnable
from gpurun.host import daemon, processes
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted
from gpurun.text import printable

_LOCK_FD = 500  # Above the numbers that scripts redirect, and below what select() can take.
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


def locate(command: Command) -> str:
    """The file that execvp would run. Raises NotFound or NotRunnable if there is none."""
    name = command.words[0] if command.words else ""
    candidates = _candidates(name, command.environment.get("PATH", os.defpath))
    for path in candidates:
        if os.path.isfile(path) and os.access(path, os.X_OK):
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


def warn_after_grant(command: Command, granted: Granted, request: Request) -> None:
    """Show the warning that `warnings` had to leave out because the number of GPUs was not known yet."""
    if request.gpus is None and (text := launchers.warning(command.words, command.environment, len(granted.uuids))):
        display.say(f"warning: {text}")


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


def exec_job(command: Command, granted: Granted, lock: int | None, mark: int, request: Request) -> NoReturn:
    """Replace this process with the command, running under its lease."""
    path = command.path or locate(command)
    words, variables = adapted(command, granted, mark, request)
    warn_after_grant(command, granted, request)
    if run := containers.container_run(words):
        container_watcher.start(run, variables, mark, lock)
    processes.set_mark(mark)
    if granted.cpus:
        os.sched_setaffinity(0, granted.cpus)
    if lock is not None:
        _pass_on(lock)
    daemon.restore_hidden_signals()
    try:
        _exec(path, words, variables)
    except FileNotFoundError:
        raise NotFound(
            f"{printable(path)} needs an interpreter that was not found.\nCheck its #! line, and its line endings."
        ) from None
    except OSError as error:
        raise NotRunnable(f"cannot run {printable(path)}: {error.strerror}.") from None


def _pass_on(lock: int) -> None:
    """Let the command inherit the lease's lock, under a high number if the limit on open files allows."""
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if max_open_files > 2 * _LOCK_FD:
        lock = daemon.above_stdio(lock, _LOCK_FD)
    os.set_inheritable(lock, True)


def _exec(path: str, words: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Execute the file. As with execvp, a script that has no #! line runs under sh."""
    try:
        os.execve(path, words, variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC or _is_binary(path):
            raise
        os.execve("/bin/sh", ["sh", path, *words[1:]], variables)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        first_line = file.read(128).partition(b"\n")[0]
    return b"\0" in first_line
