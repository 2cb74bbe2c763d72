"""The message with which a process asks for a lease."""

import os
from collections.abc import Mapping

from gpurun import log
from gpurun.agent.environment import in_batch_job
from gpurun.config import files
from gpurun.driver.variables import MASK
from gpurun.host import processes
from gpurun.model.request import Allocation, Request
from gpurun.protocol.messages import LeaseRequest
from gpurun.units import whole


def lease_request(request: Request, environment: Mapping[str, str], arrived: float, pid: int) -> LeaseRequest:
    """The message that asks for a lease for process `pid`. It names the job that the process is in, if any."""
    job, uuids = environment.get("GPURUN_JOB", ""), environment.get("GPURUN_UUIDS")
    if job == environment.get("GPURUN_ENDED_JOB"):  # This is a hook, which is in no job, so any mask is the user's.
        job, uuids = "", None
    mask = environment.get(MASK)
    if mask == uuids == "":  # That is the mask of a --no-gpu job, whose steps may ask for GPUs of their own.
        mask = None
    return LeaseRequest(
        request._replace(mask=mask, allocation=_allocation(environment)),
        pid,
        processes.new_mark(),
        arrived,
        outer_mark=processes.mark_of(pid),
        outer_job=whole(job),
        outer_uuids=tuple(uuids.split(",")) if uuids else (),
        debug=log.is_debugging(),
    )


def _allocation(environment: Mapping[str, str]) -> Allocation | None:
    """What a batch system has given this process, or None outside a batch job. The agent never gets here in one."""
    if not in_batch_job(environment):
        return None
    from gpurun.batch import allocation

    if files.machine().cpu_slots:
        return None
    # Use our own environment, as the batch system set it. A mask given as VAR=value can only narrow the allocation.
    return allocation.find(os.environ)
