"""The client's side of one request. A keeper that dies is replaced, and the request keeps its place."""

import os
from collections.abc import Callable, Mapping

from gpurun import places
from gpurun.config import files
from gpurun.errors import GpurunError
from gpurun.host import processes, system
from gpurun.keeper.protocol import Ask, Channel, Ending, Granted, Queued, Refused, ready
from gpurun.keeper.start import start_keeper
from gpurun.launch.environment import in_batch_job
from gpurun.model.request import Allocation, Request
from gpurun.units import whole

_MOST_DEATHS = 8  # In a row, with no word from any of them.
_PAUSE = 2.0
News = Queued | Granted | Refused | Ending


def ask_for(request: Request, environment: Mapping[str, str], arrived: float) -> Ask:
    """For this process, as a part of whatever job it is in."""
    job, uuids = environment.get("GPURUN_JOB", ""), environment.get("GPURUN_UUIDS")
    return Ask(
        request._replace(mask=environment.get("CUDA_VISIBLE_DEVICES"), allocation=_allocation(environment)),
        os.getpid(),
        processes.new_mark(),
        arrived,
        outer_mark=processes.mark_of(os.getpid()),
        outer_job=whole(job),
        outer_uuids=tuple(uuids.split(",")) if uuids else (),
    )


def leave_job(pid: int) -> None:
    """Make a process of ours no part of the job that it was started in."""
    processes.set_mark(processes.NO_LEASE, pid)
    if places.is_enforced():
        from gpurun.host import cgroups
        from gpurun.keeper.errands import StepOut
        from gpurun.keeper.visitor import Visitor

        if f"/{places.JOB_CGROUP}" in (cgroups.of(pid) or ""):
            Visitor(lenient=True).ask_once(StepOut(pid))


def _allocation(environment: Mapping[str, str]) -> Allocation | None:
    if not in_batch_job(environment):
        return None
    from gpurun.batch import allocation

    # The batch system's word is in our own environment: a mask given as VAR=value can only narrow that.
    return None if files.machine().cpu_slots else allocation.find(os.environ)


class Petition:
    def __init__(self, ask: Ask, keeper: Channel | None = None, start: Callable[[], Channel] = start_keeper) -> None:
        self.ask = ask
        self._start = start
        self._deaths = 0
        self._has_ticket = False
        self._revive_at: float | None = None
        self.keeper = keeper or start()
        self.keeper.send(ask)

    def fds(self) -> list[int]:
        """Empty while there is no keeper, when `news` must be called by the clock."""
        return [self.keeper.fileno()] if self._revive_at is None else []

    def news(self, timeout: float | None = None, *, revive: bool = True) -> News | None:
        if self._revive_at is not None:
            ready([], min(self._revive_at - system.now(), _PAUSE if timeout is None else timeout))
            if revive and system.now() >= self._revive_at:
                self._revive()
            return None
        try:
            message: News | None = self.keeper.receive(Queued, Granted, Refused, Ending, timeout=timeout)
        except EOFError:
            self._deaths += 1
            if self._deaths > _MOST_DEATHS and not self._has_ticket:
                raise GpurunError("the keeper dies as soon as it starts.\nIs the machine out of memory?") from None
            self._revive_at = system.now() + _PAUSE * (self._deaths > _MOST_DEATHS)
            return self.news(0, revive=revive)
        if isinstance(message, Refused) and self._has_ticket and self._deaths and message.error().passing:
            self._revive_at = system.now() + _PAUSE  # The keeper that it replaces would have sat this out.
            return None
        if message is not None:
            self._deaths, self._has_ticket = 0, True
        return message

    def _revive(self) -> None:
        try:
            keeper = self._start()
        except OSError:
            self._revive_at = system.now() + _PAUSE
            return
        self.keeper.close()
        self.keeper, self._revive_at = keeper, None
        keeper.send(self.ask)
