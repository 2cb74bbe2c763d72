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

_MAX_DEATHS = 8  # In a row, with no word from any of them.
_PAUSE = 2.0
News = Queued | Granted | Refused | Ending


def lease_request(request: Request, environment: Mapping[str, str], arrived: float) -> LeaseRequest:
    """For this process, as a part of whatever job it is in."""
    job, uuids = environment.get("GPURUN_JOB", ""), environment.get("GPURUN_UUIDS")
    return LeaseRequest(
        request._replace(mask=environment.get(MASK), allocation=_allocation(environment)),
        os.getpid(),
        processes.new_mark(),
        arrived,
        outer_mark=processes.mark_of(os.getpid()),
        outer_job=whole(job),
        outer_uuids=tuple(uuids.split(",")) if uuids else (),
        debug=log.is_debugging(),
    )


def leave_job(pid: int) -> None:
    """Make a process of ours no part of the job that it was started in."""
    processes.set_mark(processes.NO_LEASE, pid)
    if paths.is_enforced():
        from gpurun.client.root_connection import RootConnection
        from gpurun.host import cgroups
        from gpurun.protocol.root_calls import Leave

        if f"/{paths.JOB_CGROUP}" in (cgroups.of(pid) or ""):
            with closing(RootConnection()) as root:
                root.call(Leave(pid), Reply)


def _allocation(environment: Mapping[str, str]) -> Allocation | None:
    if not in_batch_job(environment):
        return None
    from gpurun.batch import allocation

    # The batch system's word is in our own environment: a mask given as VAR=value can only narrow that.
    return None if files.machine().cpu_slots else allocation.find(os.environ)


class KeeperConnection:
    def __init__(
        self, ask: LeaseRequest, keeper: Channel | None = None, start: Callable[[], Channel] = start_keeper
    ) -> None:
        self.ask = ask
        self._start = start
        self._deaths = 0
        self._has_ticket = False
        self._revive_at: float | None = None
        require_keeper_support(ask)
        self.keeper = keeper or start()
        self.keeper.send(ask)

    def fds(self) -> list[int]:
        """Empty while there is no keeper, when `news` must be called by the clock."""
        return [self.keeper.fileno()] if self._revive_at is None else []

    def receive(self, timeout: float | None = None, *, revive: bool = True) -> News | None:
        if self._revive_at is not None:
            ready([], min(self._revive_at - system.now(), _PAUSE if timeout is None else timeout))
            if revive and system.now() >= self._revive_at:
                self._revive()
            return None
        try:
            message: News | None = self.keeper.receive(Queued, Granted, Refused, Ending, timeout=timeout)
        except EOFError:
            self._deaths += 1
            if self._deaths > _MAX_DEATHS and not self._has_ticket:
                raise GpurunError("the keeper dies as soon as it starts.\nIs the machine out of memory?") from None
            self._revive_at = system.now() + _PAUSE * (self._deaths > _MAX_DEATHS)
            return self.receive(0, revive=revive)
        if isinstance(message, Refused) and self._has_ticket and self._deaths and message.error().transient:
            self._revive_at = system.now() + _PAUSE  # The keeper that it replaces would have sat this out.
            return None
        if message is not None:
            self._deaths, self._has_ticket = 0, True
        return message

    def _revive(self) -> None:
        try:
            keeper = self._start()
        except OSError as error:
            log.warning("cannot start a new keeper yet", error)
            self._revive_at = system.now() + _PAUSE
            return
        self.keeper.close()
        self.keeper, self._revive_at = keeper, None
        keeper.send(self.ask)
