"""A lease that this process holds for itself. It may have threads, so nothing here forks or touches a signal."""

import os
import sys
from contextlib import suppress

import psutil

from gpurun import log
from gpurun.agent import command, display, environment, redaction
from gpurun.agent.requests import lease_request
from gpurun.agent.root_connection import leave_job
from gpurun.client import pool_deadlock, pool_workers
from gpurun.client.connection import KeeperConnection
from gpurun.driver import cuda, devices
from gpurun.errors import CudaInitialized, GpurunError, UsageError
from gpurun.host import processes, system
from gpurun.model.request import Request
from gpurun.protocol import wire
from gpurun.protocol.messages import Granted, LeaseRequest, Notice, Queued, Refused, Release, Released, Reply
from gpurun.text import counted

# Two requests that agree in these fields can be served by the same lease.
_LEASE_FIELDS = ("gpus", "mode", "fraction", "memory", "devices", "among", "pool", "model", "min_memory", "time")
_RELEASE_TIMEOUT = 15
_MAX_RELEASE_ATTEMPTS = 4


class OwnLease:
    """A lease of this process. Creating one waits for the grant and sets the job's environment."""

    lingers = False  # It was released, but processes that were started in it keep it alive.
    _connection: KeeperConnection

    def __init__(self, request: Request, quiet: bool, earlier: "OwnLease | None") -> None:
        """If an `earlier` lease for the same request lingers, the new one nests in it instead of waiting for it."""
        self._quiet = quiet
        self._request = request
        request = redaction.for_listings(request, command.without_folder(sys.orig_argv))
        asked = lease_request(request, os.environ, system.now(), os.getpid())._replace(quiet=quiet, in_process=True)
        self._cuda_uuids = cuda.visible_uuids()  # None unless CUDA has already started in this process.
        if earlier and earlier.lingers and earlier._matches(request):
            outer = earlier._connection.asked
            asked = asked._replace(outer_mark=outer.outer_mark or outer.mark)
        self._connection = KeeperConnection(_within_cuda(asked, self._cuda_uuids))
        self._saved_environment: dict[str, str | None] = {}
        self._saved_mark_limit = processes.mark_limit()
        self._locks: list[int] = []
        try:
            self.granted = self._in_cuda_order(self._await_grant())
            self._locks = self._connection.keeper.take_fds()
            processes.set_mark(asked.mark)
            self.enter()
        except BaseException:  # KeyboardInterrupt too: the request must not outlive the call.
            self._release()
            raise

    def _await_grant(self) -> Granted:
        asked = self._connection.asked
        shown_place = job_id = deadlock = None
        if pool_workers.is_running_task():
            deadlock = pool_deadlock.DeadlockCheck(self._say, has_timeout=asked.request.wait_timeout is not None)
        while True:
            message = self._connection.receive(pool_deadlock.CHECK_INTERVAL if deadlock else None)
            if isinstance(message, Granted):
                break
            if isinstance(message, Refused):
                raise refusal_error(message, asked)
            if isinstance(message, Notice):
                self._say(message.text)
            if isinstance(message, Queued) and message.place != shown_place:
                self._say(f"job {message.id} is waiting, {display.queue_status(message)}.")
                shown_place, job_id = message.place, message.id
            if deadlock and job_id is not None:
                deadlock.check(job_id)
        if shown_place is not None:
            self._say(display.started(message, system.now() - asked.arrived))
        return message

    def _in_cuda_order(self, granted: Granted) -> Granted:
        """The grant with its GPUs in CUDA's order, which cannot change once CUDA has started."""
        if not self._cuda_uuids:
            return granted
        uuids = [devices.bare_uuid(uuid) for uuid in granted.uuids]
        return granted.in_order([uuids.index(uuid) for uuid in self._cuda_uuids])

    def _matches(self, request: Request) -> bool:
        return all(getattr(request, field) == getattr(self._request, field) for field in _LEASE_FIELDS)

    def require_same(self, request: Request) -> None:
        """Raise UsageError unless a second request of this process is for what it already has."""
        if not self._matches(request):
            raise UsageError(
                f"this process already has job {self.granted.id}, on GPU {','.join(self.granted.labels)}, "
                "and can have only one mask.\nAsk for the same, or use another process."
            )

    def enter(self) -> None:
        """Set the job's environment, unless it is set already."""
        if self._saved_environment:
            return
        wanted = environment.for_job(os.environ, self.granted, self._request)
        changed = {name for name in wanted.keys() | os.environ.keys() if wanted.get(name) != os.environ.get(name)}
        self._saved_environment = {name: os.environ.get(name) for name in changed}
        _update_environment({name: wanted.get(name) for name in changed})

    def leave(self) -> bool:
        """Restore the environment. Returns whether the lease was released too."""
        if cuda.visible_uuids() is None:
            _unmark_resource_tracker(self._connection.asked.mark)
            self._release()
            if self.lingers:
                self._say(f"job {self.granted.id} keeps its GPU until the processes started in it have ended.")
            return True
        self._restore_environment()
        self._say(f"job {self.granted.id} keeps its GPU until this process ends, as CUDA is still running in it.")
        self._quiet = True  # Say that only once.
        pool_workers.announce(self.granted.id)
        return False

    def _restore_environment(self) -> None:
        _update_environment(self._saved_environment)
        self._saved_environment = {}

    def _release(self) -> None:
        self._restore_environment()
        processes.set_mark(self._saved_mark_limit)
        while self._locks:
            os.close(self._locks.pop())
        try:
            self.lingers = self._tell_keeper()
        finally:
            self._connection.keeper.close()

    def _tell_keeper(self) -> bool:
        """Send the Release, to a new keeper if ours has died. Returns whether other processes keep the lease alive."""
        connection = self._connection
        confirms = (connection.keeper.peer_version or 0) >= wire.AGENT_VERSION  # An older one just hangs up.
        for _ in range(_MAX_RELEASE_ATTEMPTS):
            connection.keeper.send(Release())
            try:
                return _is_kept_alive(connection)
            except EOFError:
                # Root's notices need a process to relay them, which would count as a leftover of the job.
                if not (confirms and connection.is_granted and connection.reconnect(direct=True, with_notices=False)):
                    break
        return False

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(text)


def say(text: str) -> None:
    """Write a message through Python's stderr, so that a notebook shows it in the cell."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):  # A closed or full stderr is no reason not to run.
            sys.stderr.write(f"gpurun: {text}\n")
            sys.stderr.flush()


def _is_kept_alive(connection: KeeperConnection) -> bool:
    """Wait for the keeper's answer to a Release, and return whether other processes keep the lease alive."""
    while True:
        message = connection.keeper.receive(Queued, Granted, Notice, Refused, Released, Reply, timeout=_RELEASE_TIMEOUT)
        if not isinstance(message, Queued | Granted | Notice):
            return isinstance(message, Reply)
        # The keeper sent this before it saw the Release. The locks that come with a grant would keep the lease.
        for lock in connection.keeper.take_fds():
            os.close(lock)


def _within_cuda(asked: LeaseRequest, cuda_uuids: list[str] | None) -> LeaseRequest:
    """The request, limited to the GPUs that CUDA sees if it has started already. CUDA reads its mask only once."""
    if cuda_uuids is None:
        return asked
    request = asked.request
    if request.gpus not in (None, len(cuda_uuids)):
        raise _too_late(len(cuda_uuids))
    if request.devices:
        request = request._replace(among=request.devices)
    return asked._replace(request=request._replace(devices=tuple(cuda_uuids), mask=None), adopt=True)


def refusal_error(refused: Refused, asked: LeaseRequest) -> GpurunError:
    """The exception for a refusal. Its advice names keyword arguments instead of flags."""
    if asked.adopt and isinstance(refused.error(), UsageError):
        return _too_late(len(asked.request.devices))

    def retype(flag: str, limit: str = "") -> str:
        return f"time={limit!r}" if flag == "-t" else {"-w": "wait=True", "--preemptible": "preemptible=True"}[flag]

    return display.refusal(refused, asked, retype)


def _too_late(count: int) -> CudaInitialized:
    return CudaInitialized(
        f"CUDA has already started here, with {counted(count, 'GPU')}, and reads its mask only once.\n"
        "Take the lease before anything uses CUDA, even torch.cuda.is_available(). "
        "In a notebook, restart the kernel."
    )


def _unmark_resource_tracker(mark: int) -> None:
    """Take multiprocessing's resource tracker out of the job. It lives as long as we do, and would keep the lease."""
    for child in psutil.Process().children():
        is_tracker = any("resource_tracker" in word for word in processes.command_line(child.pid))
        if is_tracker and processes.mark_of(child.pid) == mark:
            with log.on_failure("cannot take the resource tracker out of its job", GpurunError):
                leave_job(child.pid)


def _update_environment(values: dict[str, str | None]) -> None:
    """Set these variables, and remove those whose value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
