"""Finding out whether other workers of this process's pool keep leases, and whether they are idle.

A worker that keeps its lease after a task holds the GPU until the pool ends, while the pool waits for the tasks of the
workers that have no GPU. Only the worker itself can tell whether it is idle, so it answers that on a socket.
"""

import os
import socket
import struct
import sys
import threading
import traceback
from contextlib import suppress
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

import psutil

from gpurun import log
from gpurun.ledger.sockets import peer_of

_ANSWER = struct.Struct("Q?")  # A KeptLease.
_ANSWER_TIMEOUT = 0.2


class _Kind(Enum):
    """The library that runs a pool."""

    MULTIPROCESSING = auto()
    CONCURRENT_FUTURES = auto()
    JOBLIB = auto()
    XDIST = auto()


# The function that fetches a worker's tasks, by the end of its file's path and its name.
_LOOPS = {
    ("/multiprocessing/pool.py", "worker"): _Kind.MULTIPROCESSING,
    ("/concurrent/futures/process.py", "_process_worker"): _Kind.CONCURRENT_FUTURES,
    ("/loky/process_executor.py", "_process_worker"): _Kind.JOBLIB,
    ("/xdist/remote.py", "<module>"): _Kind.XDIST,
}


class KeptLease(NamedTuple):
    """The lease of another worker, which lasts until that worker ends."""

    job_id: int
    stuck: bool  # The worker has no task, and will not end before its pool does.


class _Loop(NamedTuple):
    """Where the main thread is in a pool's loop."""

    kind: _Kind
    frame: FrameType
    inner: list[FrameType]  # The calls that the loop is making, with the outermost first.


_announced_by: int | None = None  # A pid, because a forked child inherits this but not the thread.
_kept_job = 0


def is_running_task() -> bool:
    """Whether a pool waits for what this process is doing. It does not wait for a worker's initializer."""
    loop = _find_loop()
    if loop is None:
        return False
    return loop.kind is _Kind.XDIST or not {"task", "call_item"}.isdisjoint(loop.frame.f_locals)


def announce(job_id: int) -> None:
    """If this is a pool's worker, tell the other workers from now on that it keeps this lease until it ends."""
    global _announced_by, _kept_job
    _kept_job = job_id
    loop = _find_loop()
    if loop is None or _announced_by == os.getpid() or _is_last_task(loop):
        return
    _announced_by = os.getpid()
    with log.on_failure("cannot tell the pool's other workers of this lease", OSError, RuntimeError):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(_address(os.getpid()))
        listener.listen()
        threading.Thread(target=_answer, args=[listener, loop.kind], name="gpurun-kept-lease", daemon=True).start()


def kept_by_siblings() -> list[KeptLease]:
    """The leases that the other children of our parent have announced."""
    try:
        siblings = psutil.Process(os.getppid()).children()
    except psutil.Error:  # The parent has ended, or cannot be seen.
        return []
    return [kept for sibling in siblings if (kept := _ask(sibling.pid))]


def _address(pid: int) -> str:
    return f"\0gpurun-kept-lease-{os.geteuid()}-{pid}"


def _ask(pid: int) -> KeptLease | None:
    # Most processes do not listen. One that does may be too busy to answer, and then it is not idle.
    with suppress(OSError, struct.error), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_TIMEOUT)
        connection.connect(_address(pid))
        if peer_of(connection)[0] == pid:  # Any user can take a name.
            return KeptLease(*_ANSWER.unpack(connection.recv(_ANSWER.size)))
    return None


def _answer(listener: socket.socket, kind: _Kind) -> None:
    with log.on_failure("cannot tell the pool's other workers of this lease any longer", OSError), listener:
        while True:
            connection, _ = listener.accept()
            with connection, suppress(ConnectionError):  # The other worker has stopped waiting for the answer.
                connection.send(_ANSWER.pack(_kept_job, _is_stuck(kind)), socket.MSG_NOSIGNAL)


def _is_stuck(kind: _Kind) -> bool:
    if kind is _Kind.JOBLIB:  # Its workers exit when they have been idle for some minutes.
        return False
    loop = _find_loop()
    if kind is _Kind.XDIST:
        return loop is None or not any(frame.f_code.co_name == "pytest_runtest_protocol" for frame in loop.inner)
    return loop is not None and bool(loop.inner) and loop.inner[0].f_code.co_filename.endswith("/queues.py")


def _is_last_task(loop: _Loop) -> bool:
    """Whether the pool replaces this worker after its present task, because of a limit such as `maxtasksperchild`."""
    variables = loop.frame.f_locals
    if loop.kind is _Kind.MULTIPROCESSING:
        return bool(variables.get("completed", 0) + 1 == variables.get("maxtasks"))
    return bool(variables.get("exit_pid"))


def _find_loop() -> _Loop | None:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    if innermost is None:
        return None
    inner: list[FrameType] = []
    for frame, _ in traceback.walk_stack(innermost):
        path, name = frame.f_code.co_filename, frame.f_code.co_name
        if name == "_bootstrap" and path.endswith("/process.py"):  # Any older frames are those of a forked parent.
            return None
        for (ending, function), kind in _LOOPS.items():
            if name == function and path.endswith(ending):
                return _Loop(kind, frame, inner[::-1])
        inner.append(frame)
    return None
