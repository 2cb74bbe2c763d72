"""The Python API: a lease for this process, and an executor that gives each call a process and a lease."""

import concurrent.futures
import json
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, TypeVar

from gpurun.agent import options
from gpurun.client import pool_workers
from gpurun.client.in_process import OwnLease, say
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.executor.errors import CallFailed as CallFailed
from gpurun.host import interpreter
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Options(TypedDict, total=False):
    """The options of gpurun's command line, as keywords. Sizes and durations need their units: "10G", "30m"."""

    gpus: int | Literal["all"]
    exclusive: bool
    shared: bool
    fraction: str | float | Fraction | None
    gpu_memory: str | None
    devices: str | int | Sequence[str | int] | None
    among: str | int | Sequence[str | int] | None
    prefer: str | int | Sequence[str | int] | None
    pool: str | None
    gpu_model: str | None
    min_gpu_memory: str | None
    wait: bool
    wait_timeout: str | timedelta | None
    time: str | timedelta | None
    deadline: str | timedelta | datetime | None
    begin: str | timedelta | datetime | None
    priority: Literal["low", "normal", "high"]
    preemptible: bool
    signal: str | None
    suspendable: bool
    after: int | Sequence[int] | None
    after_any: int | Sequence[int] | None
    name: str | None
    ids: Literal["index", "uuid"] | None
    no_port: bool
    quiet: bool


@dataclass(frozen=True)
class Lease:
    """A granted lease. `indices` are as `gpuctl status` shows them. To CUDA, the GPUs are 0, 1, ... in this order."""

    id: int
    indices: list[int]
    uuids: list[str]


class _ProcessState:
    """The lease that all threads and nested blocks share, because a process has only one mask."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.current: OwnLease | None = None
        self.previous: OwnLease | None = None
        self.references = 0  # Calls of `acquire`, less the `lease` blocks that have ended.
        self.first_thread: threading.Thread | None = None  # The one that took the first of those references.
        self.has_explained_sharing = False


# Another thread may be about to get the lease without queueing, so every request waits at least this long for it.
_MIN_LOCK_TIMEOUT = 5.0
_state = _ProcessState()
os.register_at_fork(after_in_child=_state.reset)  # A child is part of the job, but the lease is its parent's.


def acquire(**keywords: "Unpack[Options]") -> Lease:
    """Lease GPUs until this process ends. Call it before anything uses CUDA. Calling it again gives the same lease."""
    acquired = _take_reference(*_request(dict(keywords)))
    pool_workers.announce(acquired.id)
    return acquired


@contextmanager
def lease(**keywords: "Unpack[Options]") -> Iterator[Lease]:
    """Lease GPUs for a block, and restore the environment after it.

    CUDA cannot be shut down, so once this process has used it, the lease lasts until the process ends.
    """
    acquired = _take_reference(*_request(dict(keywords)))
    pid = os.getpid()
    try:
        yield acquired
    finally:
        if os.getpid() == pid:  # A child that was forked inside the block has nothing to release.
            _drop_reference()


class Executor(concurrent.futures.Executor):
    """Runs each call in a fresh process, with a lease of its own. The keywords are those of `lease`.

    Calls wait for their GPUs by default. As many run at once as the queue allows, or at most `max_workers`.
    """

    def __init__(self, max_workers: int | None = None, **keywords: "Unpack[Options]") -> None:
        from gpurun.executor.dispatcher import Dispatcher  # `lease` does not need it, or cloudpickle.

        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise UsageError(f"max_workers={max_workers!r} is not a number from 1 up.\nFor example: max_workers=4")
        given = dict(keywords)
        if given.get("wait") is None:
            given["wait"] = True
        self._dispatcher = Dispatcher(*_request(given), max_workers)

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> "concurrent.futures.Future[_Result]":
        """Queue `fn(*args, **kwargs)`. Its future can be cancelled until the call has its GPUs."""
        return self._dispatcher.submit(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. With `cancel_futures`, also cancel those that have no GPUs yet."""
        self._dispatcher.close(cancel=cancel_futures)
        if wait:
            self._dispatcher.wait()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Wait for all calls. If Ctrl-C has ended the block, end them first."""
        if isinstance(error, KeyboardInterrupt):
            self._dispatcher.interrupt()
        self.shutdown()


def status() -> dict[str, Any]:
    """The state of the GPUs and the queue, as `gpuctl status --json` prints it."""
    words = [*interpreter.calling("gpurun.cli.entry", "gpuctl"), "status", "--json"]
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not result.stdout:
        raise GpurunError(result.stderr.decode(errors="replace").strip().removeprefix("gpuctl: "))
    return dict(json.loads(result.stdout))


def _take_reference(request: Request, quiet: bool) -> Lease:
    """Get the process's lease, or join it if the process has it already."""
    if not _state.lock.acquire(timeout=_lock_timeout(request)):
        raise Unavailable("another thread of this process is still waiting for a GPU.")
    try:
        if _state.current is None:
            _state.current = OwnLease(request, quiet, _state.previous)
        else:
            _state.current.require_same(request)
            _state.current.enter()
        granted = _state.current.granted
        if _state.references == 0:
            _state.first_thread = threading.current_thread()
        elif _state.first_thread is not threading.current_thread() and not quiet:
            _explain_sharing(granted)
        _state.references += 1
    finally:
        _state.lock.release()
    indices = [int(label.partition(":")[0]) for label in granted.labels]
    return Lease(granted.id, indices, list(granted.uuids))


def _lock_timeout(request: Request) -> float:
    """How long `request` waits for another thread that is getting the lease. To a Lock, -1 means no limit."""
    if request.wait and request.wait_timeout is None:
        return -1
    return max(request.wait_timeout or 0, _MIN_LOCK_TIMEOUT)


def _explain_sharing(granted: Granted) -> None:
    """Say once that a second thread gets no GPU of its own. That is allowed, but is often not what was meant."""
    if not _state.has_explained_sharing:
        _state.has_explained_sharing = True
        say(
            f"the threads of this process all share job {granted.id}, on GPU {','.join(granted.labels)}, because a "
            "process has only one set of GPUs.\nTo give each task its own, as with Optuna's n_jobs, use "
            "gpurun.Executor. If you mean to share, pass quiet=True."
        )


def _drop_reference() -> None:
    """End one `lease` block. The last one to end leaves the lease."""
    with _state.lock:
        _state.references -= 1
        if _state.references == 0 and _state.current:
            released = _state.current.leave()
            if released:
                _state.previous = _state.current
                _state.current = None


def _request(keywords: dict[str, Any]) -> tuple[Request, bool]:
    """The request that the keywords make, and whether to be quiet."""
    if unknown := keywords.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: _as_text(value) for name, value in keywords.items() if value is not None}
    return options.request_for_process([options.from_command_line(given, _as_keywords), *options.below_command_line()])


def _as_keywords(*words: str, instead: object = ()) -> str:
    """Flags and their values as keyword arguments, for the example in an error: `time='30m'` for `-t 30m`."""
    keywords = []
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if option := options.option_for(flag):
            keywords.append(f"{option.name}={value!r}")
    return ", ".join(keywords)


def _as_text(value: object) -> str:
    """A keyword's value as it would be typed on the command line."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float):
        return str(Fraction(value).limit_denominator(1_000_000))
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)
