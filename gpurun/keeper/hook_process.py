"""Running one of the administrator's hooks, without blocking the keeper.

A helper process starts the hook, and kills it at its deadline. So the deadline holds even if the keeper exits or dies.
"""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from gpurun import log
from gpurun.host import daemon, system
from gpurun.host.loop import Loop
from gpurun.host.ownership import files_named_by, weakness_of
from gpurun.host.processes import ProcessHandle
from gpurun.state import outcomes
from gpurun.text import printable, shorten
from gpurun.units import format_duration

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With these, a gpuctl in the hook finds the same ledger and driver, as it must in a sandbox.
_INHERITED = ("GPURUN_STATE_DIR", "GPURUN_CONFIG", "GPURUN_SANDBOX", "LD_LIBRARY_PATH")
_SUCCESS = b"\n"
_HELPER_PATIENCE = 5  # Seconds after the deadline. The helper itself can hang, on a file system that does.
_POLL = 0.1
_MAX_OUTPUT = 2000
_MAX_LINE = 200


class Hook(NamedTuple):
    """One run of a hook."""

    name: str
    command: tuple[str, ...]
    timeout: float
    subject: str  # For the log, such as "job 41".
    variables: Mapping[str, str]
    as_root: bool  # It runs as root for another user, so only root may be able to change its files.


def start(hook: Hook) -> int:
    """Start the hook. Returns a descriptor from which its result can be read. Raises OSError."""
    ours, theirs = map(daemon.above_stdio, os.pipe())
    try:
        daemon.fork_detached(lambda: _supervise(hook, theirs))
    except OSError:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    return ours


class HookRun:
    """Calls `on_end` once, with None if the hook has succeeded, and otherwise with a sentence about its failure."""

    def __init__(self, loop: Loop, hook: Hook, on_end: Callable[[str | None], None]) -> None:
        self._loop = loop
        self._hook = hook
        self._on_end = on_end
        self._fd: int | None = None
        self._problem = "did not finish"  # If the helper says nothing.
        self._give_up_at = system.now() + hook.timeout + _HELPER_PATIENCE
        try:
            self._fd = start(hook)
            loop.watch(self._check, [self._fd])
        except OSError as error:
            log.warning(f"cannot start the {hook.name} hook for {hook.subject}", error)
            self._problem, self._give_up_at = f"could not be started: {error.strerror}", 0.0
        loop.schedule(self._check, self._give_up_at)

    def close(self) -> None:
        """Stop waiting for the result. The hook goes on."""
        self._loop.forget(self._check)
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _check(self) -> None:
        answer = os.read(self._fd, 4096) if self._fd is not None and system.ready([self._fd], 0) else None
        if answer is None and system.now() < self._give_up_at:
            return
        self.close()
        problem = answer.decode(errors="replace") if answer else self._problem
        self._on_end(None if answer == _SUCCESS else f"the administrator's {self._hook.name} hook {problem}")


def _supervise(hook: Hook, result_fd: int) -> None:
    """The whole life of the helper process."""
    daemon.close_all_except({result_fd})
    daemon.default_signals()
    daemon.set_title("gpurun-hook")
    log.write_through(None)
    os.chdir("/")
    os.umask(0o022)
    signal.alarm(int(hook.timeout) + _HELPER_PATIENCE)
    try:
        problem, output = _run(hook)
    except OSError as error:
        problem, output = f"could not be started: {printable(hook.command[0])}: {error.strerror}", ""
    if problem:
        ending = f". Its output ends with:\n{output}" if output else "."
        log.warning(f"the {hook.name} hook for {hook.subject} {problem}{ending}")
    if problem and output:
        problem += ": " + shorten(printable(output.splitlines()[-1].strip().rstrip(".")), _MAX_LINE)
    with suppress(BrokenPipeError):  # Nobody waits for the result.
        os.write(result_fd, problem.encode() or _SUCCESS)


def _run(hook: Hook) -> tuple[str, str]:
    """What went wrong, worded to follow "the hook", and the end of the output. The first is empty after a success."""
    for path in files_named_by(hook.command) if hook.as_root else ():
        if weakness := weakness_of(path):
            return f"was not run, because {weakness}, and only root may be able to change it", ""
    ours, theirs = os.pipe()
    variables = {name: printable(value) for name, value in hook.variables.items()}  # A NUL would keep it from running.
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ and not hook.as_root}
    pid = os.posix_spawn(
        hook.command[0],
        hook.command,
        {"PATH": _PATH, "HOME": os.path.expanduser("~"), "GPURUN_HOOK": hook.name, **inherited, **variables},
        file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 1), (os.POSIX_SPAWN_DUP2, theirs, 2)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    status, output = _await(pid, ours, system.now() + hook.timeout)
    text = output.decode(errors="replace").strip()
    if status is None:
        os.killpg(pid, signal.SIGKILL)
        return f"was killed at its deadline of {format_duration(hook.timeout)}", text
    return f"failed ({outcomes.status_words(status)})" if status else "", text


def _await(pid: int, output_fd: int, deadline: float) -> tuple[int | None, bytes]:
    """The exit status, or None at the deadline, and the end of the output. The hook may leave processes behind."""
    process, output, status = ProcessHandle(pid), b"", None
    while status is None and system.now() < deadline:
        system.ready([output_fd] if process.fd is None else [output_fd, process.fd], _POLL)
        ended, raw_status = os.waitpid(pid, os.WNOHANG)
        if ended:
            status = os.waitstatus_to_exitcode(raw_status)
        if system.ready([output_fd], 0):
            output = (output + os.read(output_fd, 1 << 16))[-_MAX_OUTPUT:]
    return status, output
