"""Starting an agent, and ridding it of all that it inherits from the client that happened to start it."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpurun import log, paths
from gpurun.driver.reader import start_reader
from gpurun.errors import GpurunError, UsageError
from gpurun.host import daemon, limits, processes, system
from gpurun.host.loop import Loop
from gpurun.protocol import context, words

if TYPE_CHECKING:
    from gpurun.agent.agent_keeper import AgentKeeper

BACKLOG = 4096
_LEAVE_RETRY_INTERVAL = 1.0


def by_fork(
    first: int, listener: int | None, own_context: bytes, run: Callable[[list[int], bytes], None] | None = None
) -> None:
    """Start an agent that serves the connection `first`, and any that come to `listener`. Both are closed here.

    With `run`, the new process calls that instead of becoming an agent.
    """
    fds = _above_stdio(first, listener)
    try:
        daemon.fork_detached(lambda: (run or _run)(fds, own_context))
    finally:
        _close(fds)


def in_fresh_python(first: int, listener: int | None, own_context: bytes) -> None:
    """The same, for a process that may have threads or use the GPU, and so must not fork."""
    import subprocess

    from gpurun.host import interpreter

    fds = _above_stdio(first, listener)
    null = subprocess.DEVNULL
    try:
        command = [*interpreter.calling(__name__, "spawned"), own_context.hex(), *map(str, fds)]
        with daemon.hiding_sigchld():
            subprocess.call(command, pass_fds=fds, stdin=null, stdout=null, stderr=null, start_new_session=True)
    finally:
        _close(fds)


def spawned() -> None:
    """What that fresh Python runs. A waiting client of an earlier version may call this, so keep its arguments."""
    fds = [int(word) for word in sys.argv[2:]]
    try:
        daemon.fork(lambda: _run(fds, bytes.fromhex(sys.argv[1])))
    except OSError as error:
        report(error, socket.socket(fileno=fds[0]), "agent")


def _above_stdio(first: int, listener: int | None) -> list[int]:
    return [daemon.above_stdio(fd) for fd in (first, listener) if fd is not None]


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


def _run(fds: list[int], own_context: bytes) -> None:
    began = system.now()
    first, *others = (socket.socket(fileno=fd) for fd in fds)
    listener = next(iter(others), None)
    try:
        if listener:
            listener.listen(BACKLOG)  # Clients learn our pid from this call.
        detach(fds, context.variables(own_context), "gpurun-agent")
        limits.require_open_files()
        loop = Loop()
        if paths.is_enforced():
            keeper = _root_keeper(loop)
            if not _leave_job(loop) and listener:  # Inside a job, serve only the first client.
                listener.close()
                listener = None
        else:
            keeper = _local_keeper(loop, resident=listener is not None)
        from gpurun.agent.server import Agent

        agent = Agent(loop, keeper, own_context, listener)
    except Exception as error:
        report(error, first, "agent")
    else:
        agent.serve(first, began)


def report(error: Exception, client: socket.socket, role: str) -> None:
    """Tell the first client why the agent or the dispatcher cannot start."""
    failure = error if isinstance(error, GpurunError) else limits.explain(error) or limits.low_memory()
    if failure is None:
        log.error(f"the {role} cannot start", error)
    text = str(failure or f"the {role} cannot start: {error!r}.\n{log.HINT}")
    with suppress(ConnectionError):
        client.sendall(words.encode(words.FAIL, text.encode(errors="replace")))


def detach(kept_fds: list[int], variables: dict[bytes, bytes], title: str) -> None:
    """Keep nothing of the client's but these descriptors and variables, and leave the job that it may be in."""
    processes.set_mark(processes.NO_LEASE)
    limits.lift()
    daemon.close_all_except(kept_fds)
    daemon.default_signals()
    os.chdir("/")
    os.umask(0o022)
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    daemon.replace_environment(variables)
    daemon.set_title(title)


def _local_keeper(loop: Loop, *, resident: bool) -> "AgentKeeper":
    """The reader is started before the keeper is imported, so that the two get ready at the same time."""
    reader = None
    with suppress(OSError):  # It is tried again, and reported, when a request needs it.
        reader = start_reader()
    from gpurun.agent.local_keeper import LocalKeeper

    return LocalKeeper(loop, reader, resident=resident)


def _root_keeper(loop: Loop) -> "AgentKeeper":
    """Root's keeper is started before the rest is imported, so that the two get ready at the same time."""
    from gpurun.agent import launcher

    channel = None
    with suppress(OSError):
        channel = launcher.launch(None)
    from gpurun.agent.root_keeper import RootKeeper

    return RootKeeper(loop, channel)


def _leave_job(loop: Loop) -> bool:
    """Leave the cgroup of the job that we were started in, and return whether we have.

    That job may be our client's own. It cannot end while we are in it, so we retry after a temporary failure.
    """
    from gpurun.agent.root_connection import leave_job

    try:
        leave_job(os.getpid())
    except GpurunError as error:
        log.debug(f"the agent cannot leave the job around it: {error}")
        if not isinstance(error, UsageError):
            loop.schedule(partial(_leave_job, loop), system.now() + _LEAVE_RETRY_INTERVAL)
        return False
    return True
