"""A lease that this process holds for itself. It may have threads, so nothing here forks or touches a signal."""

import os
import sys
from contextlib import suppress

import psutil

from gpurun.agent import environment, redaction
from gpurun.client import display
from gpurun.client.connection import KeeperConnection, lease_request, leave_job
from gpurun.client.start import spawn_keeper
from gpurun.driver import cuda
from gpurun.errors import CudaInitialized, GpurunError, UsageError
from gpurun.host import processes, system
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused, Release, Reply
from gpurun.text import counted


class OwnLease:
    lingers = False  # Given up, but kept alive by processes that were started in it.
    _connection: KeeperConnection

    def __init__(self, request: Request, quiet: bool, earlier: "OwnLease | None") -> None:
        """If processes of an `earlier`, like lease keep that alive, this one nests in it rather than wait for it."""
        self._quiet = quiet
        self._request = request
        command = redaction.shown([os.path.basename(sys.orig_argv[0]), *sys.orig_argv[1:]]) if sys.orig_argv else ""
        request = request._replace(command=command, name=redaction.redacted(request.name))
        ask = lease_request(request, os.environ, system.now())._replace(quiet=quiet, in_process=True)
        self._seen = cuda.visible_uuids()
        if earlier and earlier.lingers and earlier._is_like(request):
            ask = ask._replace(outer_mark=earlier._connection.ask.outer_mark or earlier._connection.ask.mark)
        self._connection = KeeperConnection(_within_cuda(ask, self._seen), start=spawn_keeper)
        self._saved: dict[str, str | None] = {}
        self._outer_limit = processes.mark_limit()
        self._lock: int | None = None
        try:
            self.granted = self._await_grant()
            self._lock = self._connection.keeper.take_fd()
            processes.set_mark(ask.mark)
            self.enter()
        except BaseException:  # KeyboardInterrupt too: the request must not outlive the call.
            self._release()
            raise

    def _await_grant(self) -> Granted:
        ask, told = self._connection.ask, None
        while not isinstance(news := self._connection.receive(), Granted):
            if isinstance(news, Refused) and ask.adopt and isinstance(news.error(), UsageError):
                raise _too_late(len(ask.request.devices))
            if isinstance(news, Refused):
                raise display.refusal(news, ask, lambda flag, limit="": f"time={limit!r}" if limit else "wait=True")
            if isinstance(news, Queued) and news.place != told:
                self._say(f"job {news.id} is waiting, {display.standing(news)}.")
                told = news.place
        if told is not None:
            self._say(display.started(news, system.now() - ask.arrived))
        if self._seen:  # In CUDA's order, which is settled.
            return news.in_order([[uuid[4:] for uuid in news.uuids].index(uuid) for uuid in self._seen])
        return news

    def _is_like(self, request: Request) -> bool:
        what = ("gpus", "mode", "fraction", "memory", "devices", "among", "pool", "model", "min_memory", "time")
        return all(getattr(request, field) == getattr(self._request, field) for field in what)

    def check_serves(self, request: Request) -> None:
        """A second request in the same process can only be for what it has."""
        have = self.granted
        if not self._is_like(request):
            raise UsageError(
                f"this process already has job {have.id}, on GPU {','.join(have.labels)}, and can have only one mask.\n"
                "Ask for the same, or use another process."
            )

    def enter(self) -> None:
        if not self._saved:
            wanted = environment.for_job(os.environ, self.granted, self._request)
            changed = {name for name in wanted.keys() | os.environ.keys() if wanted.get(name) != os.environ.get(name)}
            self._saved = {name: os.environ.get(name) for name in changed}
            _set({name: wanted.get(name) for name in changed})

    def leave(self) -> bool:
        """Restore the environment. Returns whether the lease was given up too."""
        if cuda.visible_uuids() is None:
            _unmark_resource_tracker(self._connection.ask.mark)
            self._release()
            if self.lingers:
                self._say(f"job {self.granted.id} keeps its GPU until the processes started in it have ended.")
            return True
        self._restore()
        self._say(f"job {self.granted.id} keeps its GPU until this process ends, as CUDA is still running in it.")
        self._quiet = True
        return False

    def _restore(self) -> None:
        _set(self._saved)
        self._saved = {}

    def _release(self) -> None:
        self._restore()
        processes.set_mark(self._outer_limit)
        if self._lock is not None:
            os.close(self._lock)
        keeper = self._connection.keeper
        keeper.send(Release())
        try:
            with suppress(EOFError):
                while isinstance(last := keeper.receive(Queued, Granted, Refused, Reply, timeout=15), Queued | Granted):
                    if (lock := keeper.take_fd()) is not None:
                        os.close(lock)
                self.lingers = isinstance(last, Reply)
        finally:
            keeper.close()

    def _say(self, text: str) -> None:
        if not self._quiet and sys.stderr is not None:  # Through Python, so that a notebook shows it in the cell.
            print(f"gpurun: {text}", file=sys.stderr, flush=True)


def _within_cuda(ask: LeaseRequest, seen: list[str] | None) -> LeaseRequest:
    """CUDA reads its mask once. After that, only the GPUs that it already sees will do."""
    request = ask.request
    if seen is None:
        return ask
    if request.gpus not in (None, len(seen)):
        raise _too_late(len(seen))
    if request.devices:
        request = request._replace(among=request.devices)
    return ask._replace(request=request._replace(devices=tuple(seen), mask=None), adopt=True)


def _too_late(count: int) -> CudaInitialized:
    return CudaInitialized(
        f"CUDA has already started here, with {counted(count, 'GPU')}, and reads its mask only once.\n"
        "Take the lease before anything uses CUDA, even torch.cuda.is_available(). "
        "In a notebook, restart the kernel."
    )


def _unmark_resource_tracker(mark: int) -> None:
    """multiprocessing starts it with its first worker, and keeps it until this process ends."""
    for child in psutil.Process().children():
        is_tracker = any("resource_tracker" in word for word in processes.command_line(child.pid))
        if is_tracker and processes.mark_of(child.pid) == mark:
            with suppress(GpurunError):
                leave_job(child.pid)


def _set(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
