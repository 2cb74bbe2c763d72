"""Finding the command, and becoming it."""

import errno
import os
import re
import resource
from collections.abc import Mapping, Sequence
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


class Command(NamedTuple):
    words: tuple[str, ...]
    environment: Mapping[str, str]
    path: str | None = None  # Once it has been located.


def split(words: Sequence[str], caller: Mapping[str, str]) -> Command:
    """Leading VAR=value words go into the environment, as with env(1)."""
    count = next((at for at, word in enumerate(words) if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", word)), len(words))
    settings = (word.partition("=") for word in words[:count])
    return Command(tuple(words[count:]), {**caller, **{name: value for name, _, value in settings}})


def locate(command: Command) -> str:
    """The file that execvp would run."""
    name = command.words[0] if command.words else ""
    folders = command.environment.get("PATH", os.defpath).split(":")
    paths = [name] if "/" in name else [os.path.join(folder or ".", name) for folder in folders if name]
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    shown = printable(name)
    if "/" in name and os.path.isdir(name):
        raise NotRunnable(f"{shown} is a folder, not a program.")
    if found := next(filter(os.path.isfile, paths), None):
        raise NotRunnable(f"{shown} is not executable.\nName its interpreter first, or: chmod +x {printable(found)}")
    raise NotFound(f"{shown or repr(name)}: command not found.{_guess(name)}")


def _guess(name: str) -> str:
    if os.path.isfile(name):
        return f"\nFor the file here: gpurun {'python ' if name.endswith('.py') else './'}{printable(name)}"
    if " " in name:
        return "\nNo shell is involved. Leave out the quotes, or use: gpurun sh -c '...'"
    return ""


def warnings(command: Command, gpus: int | None) -> list[str]:
    """What may go wrong with this command in a job of so many GPUs. None is a number that only the grant will tell."""
    found = [containers.warning(command.words)]
    if gpus is not None:
        found.append(launchers.warning(command.words, command.environment, gpus))
    return [f"warning: {text}" for text in found if text]


def late_warning(command: Command, granted: Granted, request: Request) -> None:
    """Say what `warnings` could not, because only the grant tells the number of GPUs."""
    if request.gpus is None and (text := launchers.warning(command.words, command.environment, len(granted.uuids))):
        display.say(f"warning: {text}")


def adapted(command: Command, granted: Granted, mark: int, request: Request) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that keep the command within its lease."""
    words = list(command.words)
    settings = environment.for_job(command.environment, granted, request, words)
    settings |= containers.apptainer_settings(words, settings, granted)
    if run := containers.container_run(words):
        words = containers.confined(run, granted, mark, settings)
    elif launcher := launchers.find(words, settings):
        words = launcher.command(None if request.no_port else settings.get(environment.TORCH_PORT))
        settings[MASK] = launcher.mask(settings[MASK])
    return words, settings


def exec_job(command: Command, granted: Granted, lock: int | None, mark: int, request: Request) -> NoReturn:
    path = command.path or locate(command)
    words, settings = adapted(command, granted, mark, request)
    late_warning(command, granted, request)
    if run := containers.container_run(words):
        container_watcher.start(run, settings, mark, lock)
    processes.set_mark(mark)
    if granted.cpus:
        os.sched_setaffinity(0, granted.cpus)
    if lock is not None:
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        os.set_inheritable(daemon.above_stdio(lock, _LOCK_FD) if room > 2 * _LOCK_FD else lock, True)
    daemon.restore_hidden_signals()
    try:
        try:
            os.execve(path, words, settings)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
            os.execve("/bin/sh", ["sh", path, *words[1:]], settings)  # A script with no #! line.
    except FileNotFoundError:
        raise NotFound(
            f"{printable(path)} needs an interpreter that was not found.\nCheck its #! line, and its line endings."
        ) from None
    except OSError as error:
        raise NotRunnable(f"cannot run {printable(path)}: {error.strerror}.") from None


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(128).partition(b"\n")[0]
