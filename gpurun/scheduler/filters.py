"""Narrowing the machine's GPUs to those that a request's options and environment allow."""

from collections.abc import Sequence

from gpurun.driver import devices, masks, mig, models, variables
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.ticket import Ticket
from gpurun.text import printable
from gpurun.units import format_size


class _Candidates:
    """The GPUs that have passed every filter so far."""

    def __init__(self, gpus: Sequence[Gpu], device_names: Sequence[str]) -> None:
        self.gpus = mig.leasable(gpus)
        self._required = devices.named(device_names, gpus)  # The job must have every GPU that --devices names.
        mig.refuse_partitioned(self._required, self.gpus)
        if self._required:
            self.gpus = [gpu for gpu in self.gpus if gpu in self._required]

    def keep(self, allowed: Sequence[Gpu], reason: str) -> None:
        """Keep only the `allowed` GPUs. Raises UsageError with `reason` if the request then cannot be granted."""
        uuids = {gpu.uuid for gpu in allowed}
        for gpu in self._required:
            if gpu.uuid not in uuids:
                raise UsageError(f"GPU {gpu.label} is ruled out: {reason}")
        self.gpus = [gpu for gpu in self.gpus if gpu.uuid in uuids]
        if not self.gpus:
            raise UsageError(f"no GPU fits the request: {reason}")


def candidate_gpus(request: Request, gpus: Sequence[Gpu], parent: Ticket | None) -> list[Gpu]:
    """The GPUs that `request` allows, before any pool's rules. Raises UsageError that names the filter at fault."""
    candidates = _Candidates(gpus, request.devices)
    _filter_by_environment(candidates, request, gpus, parent)
    _filter_by_options(candidates, request, gpus)
    return candidates.gpus


def _filter_by_environment(
    candidates: _Candidates, request: Request, gpus: Sequence[Gpu], parent: Ticket | None
) -> None:
    """Apply the limits that the caller runs under: an outer job, a batch system's allocation, and a mask."""
    if parent:
        leased = [gpu for gpu in gpus if gpu.uuid in parent.gpus]
        candidates.keep(leased, f"this runs inside job {parent.id}, which has GPU {devices.labels(leased) or 'none'}.")
    elif request.allocation:
        allocated = devices.allocated(request.allocation, gpus)
        candidates.keep(allocated, f"{request.allocation.system} gave this job only GPU {devices.labels(allocated)}.")
    if request.mask is not None:
        visible = masks.masked(request.mask, gpus)
        effect = f"allows only GPU {devices.labels(visible)}" if visible else "hides every GPU"
        fix = f"To choose among all: unset {variables.MASK}"
        candidates.keep(visible, f"your {variables.MASK}={printable(request.mask)} {effect}.\n{fix}")


def _filter_by_options(candidates: _Candidates, request: Request, gpus: Sequence[Gpu]) -> None:
    """Apply the limits that the request itself states."""
    if request.drained:
        drained = [gpu for gpu in gpus if gpu.drained]
        candidates.keep(drained, "--drained is for GPUs that are drained.\nTo see them: gpuctl status")
    if request.among:
        listed = devices.named(request.among, gpus)
        candidates.keep(listed, f"--among allows only {printable(','.join(request.among))}.")
    if request.avoid:
        not_dropped = [gpu for gpu in candidates.gpus if gpu.uuid not in request.avoid]
        candidates.keep(not_dropped, "the sweep has dropped the GPUs that this job could use.")
    if request.model is not None:
        names = ", ".join(sorted({gpu.name for gpu in candidates.gpus if gpu.name}))
        matching = models.of_model(request.model, gpus)
        candidates.keep(matching, f'no model name matches "{printable(request.model)}". The models are: {names}.')
    if request.min_memory is not None:
        large = [gpu for gpu in candidates.gpus if models.advertised_memory(gpu) >= request.min_memory]
        largest = format_size(max(gpu.capacity for gpu in candidates.gpus))
        candidates.keep(large, f"--min-gpu-memory is {format_size(request.min_memory)}, and the largest has {largest}.")
