"""Running one of the administrator's hooks, without blocking the keeper.

A helper process starts the hook, and kills it at its deadline. So the deadline holds even if the keeper exits or dies.
"""

import os
import signal
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpurun import log
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.host.ownership import files_named_by, weakness_of
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import helpers
from gpurun.keeper.helpers import Helper, Work
from gpurun.state import outcomes
from gpurun.text import printable, shorten
from gpurun.units import format_duration

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With these, a gpuctl in the hook finds the same ledger and driver, as it must in a sandbox.
_INHERITED = ("GPURUN_STATE_DIR", "GPURUN_CONFIG", "GPURUN_SANDBOX", "LD_LIBRARY_PATH")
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


def start(hook: Hook) -> None:
    """Start the hook, and do not wait for its result. Raises OSError."""
    os.close(helpers.start(_work(hook)))


def _work(hook: Hook) -> Work:
    return Work("gpurun-hook", lambda: _supervise(hook))


class HookRun:
    """Calls `on_end` once, with None if the hook has succeeded, and otherwise with a sentence about its failure."""

    def __init__(self, loop: Loop, hook: Hook, on_end: Callable[[str | None], None]) -> None:
        self._name = hook.name
        self._on_end = on_end
        self._helper = Helper(loop, _work(hook), hook.timeout + _HELPER_PATIENCE, self._take_answer)

    def close(self) -> None:
        """Stop waiting for the result. The hook goes on."""
        self._helper.close()

    def _take_answer(self, problem: str | None) -> None:
        if problem is None:
            error = self._helper.error
            problem = f"could not be started: {error.strerror}" if error else "did not finish"
        self._on_end(f"the administrator's {self._name} hook {problem}" if problem else None)


def _supervise(hook: Hook) -> str:
    """What went wrong, worded to follow "the hook", or nothing. This runs in the helper process."""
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
    return problem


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
