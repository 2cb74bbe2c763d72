"""The client's side of one request. A keeper that dies is replaced, and the request keeps its place."""

import os
from collections.abc import Mapping

from gpurun.errors import GpurunError
from gpurun.host import processes
from gpurun.keeper.protocol import Ask, Channel, Ending, Granted, Queued, Refused
from gpurun.keeper.start import start_keeper
from gpurun.model.request import Request

_MOST_DEATHS = 8  # In a row, with no word from any of them.


def ask_for(request: Request, environment: Mapping[str, str], arrived: float) -> Ask:
    """For this process, as a part of whatever job it is in."""
    job, uuids = environment.get("GPURUN_JOB", ""), environment.get("GPURUN_UUIDS")
    return Ask(
        request._replace(mask=environment.get("CUDA_VISIBLE_DEVICES")),
        os.getpid(),
        processes.new_mark(),
        arrived,
        outer_mark=processes.mark_of(os.getpid()),
        outer_job=int(job) if job.isascii() and job.isdigit() and len(job) < 10 else None,
        outer_uuids=tuple(uuids.split(",")) if uuids else (),
    )


class Petition:
    def __init__(self, ask: Ask, keeper: Channel | None = None, stderr: int = 2) -> None:
        self.ask = ask
        self._stderr = stderr
        self._deaths = 0
        self.keeper = keeper or start_keeper(stderr)
        self.keeper.send(ask)

    def news(self, timeout: float | None = None, *, revive: bool = True) -> Queued | Granted | Refused | Ending | None:
        try:
            message: Queued | Granted | Refused | Ending | None = self.keeper.receive(
                Queued, Granted, Refused, Ending, timeout=timeout
            )
        except EOFError:
            if revive:
                self._revive()
            return None
        if message is not None:
            self._deaths = 0
        return message

    def _revive(self) -> None:
        self._deaths += 1
        if self._deaths > _MOST_DEATHS:
            raise GpurunError("the keeper process dies as soon as it starts.\nIs the machine out of memory?")
        self.keeper.close()
        self.keeper = start_keeper(self._stderr)
        self.keeper.send(self.ask)
