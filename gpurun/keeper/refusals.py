"""Turning any error into one that a client can be told."""

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import limits


def as_refusal(error: Exception) -> GpurunError:
    """What to tell a client whose request has met this error. One that was not expected is logged."""
    if isinstance(error, GpurunError):
        return error
    if exhausted := limits.explain(error):
        return exhausted
    log.error("the keeper failed", error)
    return GpurunError(f"the keeper failed: {error!r}.\nThis is a bug in gpurun. Please report it. {log.HINT}")
