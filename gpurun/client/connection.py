"""The client's side of one request. A keeper that dies is replaced, and the request keeps its place."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing

from gpurun import log, paths
from gpurun.agent.environment import in_batch_job
from gpurun.client.start import require_keeper_support, start_keeper
from gpurun.config import files
from gpurun.driver.variables import MASK
from gpurun.errors import GpurunError
from gpurun.host import processes, system
from gpurun.host.system import ready
from gpurun.model.request import Allocation, Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Ending, Granted, LeaseRequest, Queued, Refused, Reply
from gpurun.units import whole

_MAX_DEATHS = 8  # After this many keepers in a row have died without a message, the client slows down or gives up.
_RESTART_DELAY = 2.0
KeeperMessage = Queued | Granted | Refused | Ending


def lease_request(request: Request, environment: Mapping[str, str], arrived: float) -> LeaseRequest:
    """The message that asks for a lease for this process. It names the job that the process is in, if any."""
    uuids = environment.get("GPURUN_UUIDS")
    return LeaseRequest(
        request._replace(mask=environment.get(MASK), allocation=_allocation(environment)),
        os.getpid(),
        processes.new_mark(),
        arrived,
        outer_mark=processes.mark_of(os.getpid()),
        outer_job=whole(environment.get("GPURUN_JOB", "")),
        outer_uuids=tuple(uuids.split(",")) if uuids else (),
        debug=log.is_debugging(),
    )


def leave_job(pid: int) -> None:
    """Take one of our processes out of the job that it was started in."""
    processes.set_mark(processes.NO_LEASE, pid)
    if paths.is_enforced():
        from gpurun.client.root_connection import RootConnection
        from gpurun.host import cgroups
        from gpurun.protocol.root_calls import Leave

        if f"/{paths.JOB_CGROUP}" in (cgroups.of(pid) or ""):
            with closing(RootConnection()) as root:
                root.call(Leave(pid), Reply)


def _allocation(environment: Mapping[str, str]) -> Allocation | None:
    """What a batch system has given this process, or None outside a batch job."""
    if not in_batch_job(environment):
        return None
    from gpurun.batch import allocation

    if files.machine().cpu_slots:
        return None
    # Use our own environment, as the batch system set it. A mask given as VAR=value can only narrow the allocation.
    return allocation.find(os.environ)


class KeeperConnection:
    """A connection to the keeper of one request, which starts a new keeper if that one dies."""

    def __init__(
        self, asked: LeaseRequest, keeper: Channel | None = None, start: Callable[[], Channel] = start_keeper
    ) -> None:
        self.asked = asked
        self._start = start
        self._deaths = 0  # Since the last message.
        self._has_ticket = False
        self._restart_at: float | None = None  # Set while there is no keeper.
        require_keeper_support(asked)
        self.keeper = keeper or start()
        self.keeper.send(asked)

    def fds(self) -> list[int]:
        """The descriptors to wait on. While there is no keeper there are none, and `receive` must be polled."""
        return [self.keeper.fileno()] if self._restart_at is None else []

    def receive(self, timeout: float | None = None, *, restart: bool = True) -> KeeperMessage | None:
        """The keeper's next message, or None if there is none yet. A dead keeper is replaced only if `restart`."""
        if self._restart_at is not None:
            ready([], min(self._restart_at - system.now(), _RESTART_DELAY if timeout is None else timeout))
            if restart and system.now() >= self._restart_at:
                self._restart()
            return None
        try:
            message: KeeperMessage | None = self.keeper.receive(Queued, Granted, Refused, Ending, timeout=timeout)
        except EOFError:
            self._restart_at = system.now() + self._count_death()
            return self.receive(0, restart=restart)
        if isinstance(message, Refused) and self._has_ticket and self._deaths and message.error().transient:
            # The keeper that died would have waited for the fault to pass, so its replacement must not end the job.
            log.debug(f"a new keeper cannot take over yet: {message.message}")
            self._restart_at = system.now() + _RESTART_DELAY
            return None
        if message is not None:
            self._deaths = 0
            self._has_ticket = True
        return message

    def _count_death(self) -> float:
        """Count a keeper's death, and return how long to wait before starting another."""
        self._deaths += 1
        if self._deaths <= _MAX_DEATHS:
            return 0
        if not self._has_ticket:
            raise GpurunError(
                f"the keeper dies as soon as it starts.\nIs the machine out of memory? {log.HINT}"
            ) from None
        return _RESTART_DELAY

    def _restart(self) -> None:
        log.debug(f"replacing the keeper of process {self.asked.pid}")
        try:
            keeper = self._start()
        except OSError as error:
            log.warning("cannot start a new keeper yet", error)
            self._restart_at = system.now() + _RESTART_DELAY
            return
        self.keeper.close()
        self.keeper = keeper
        self._restart_at = None
        keeper.send(self.asked)
