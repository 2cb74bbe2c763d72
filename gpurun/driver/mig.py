"""The rules for leasing GPUs in MIG mode, which splits a card into instances that each act as a small GPU."""

from collections.abc import Iterable, Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu


def leasable(gpus: Iterable[Gpu]) -> list[Gpu]:
    """The whole GPUs and the instances, without the cards that are split. Raises UsageError if there are none."""
    unsplit = [gpu for gpu in gpus if not gpu.partitioned]
    if not unsplit:
        raise UsageError(
            "every GPU here is in MIG mode and has no instance.\n"
            "An administrator can create instances with nvidia-smi mig."
        )
    return unsplit


def refuse_partitioned(requested: Iterable[Gpu], leasable_gpus: Sequence[Gpu]) -> None:
    """Raise UsageError if one of the `requested` GPUs is a split card. The message lists the card's instances."""
    for gpu in requested:
        if gpu.partitioned:
            instances = devices.labels(other for other in leasable_gpus if other.index == gpu.index) or "none yet"
            raise UsageError(f"GPU {gpu.label} is in MIG mode, so it is not leased whole. Its instances: {instances}.")


def whole_gpus(gpus: Iterable[Gpu]) -> list[Gpu]:
    """The GPUs that are not instances."""
    return [gpu for gpu in gpus if gpu.instance is None]


def usable_for(count: int, gpus: list[Gpu], *, listed: bool) -> list[Gpu]:
    """Those of `gpus` from which a job may get its `count`. Raises UsageError if it would need several instances.

    Nobody who asks for "a GPU" expects a slice of one. So while there are whole GPUs, instances are used only if
    the caller has `listed` the devices to choose from.
    """
    whole = whole_gpus(gpus)
    if count > 1:
        if len(whole) < count <= len(gpus):
            raise UsageError("a job can have only one MIG instance, as a CUDA process uses only one. Ask for -g 1.")
        return whole
    if whole and not listed:
        return whole
    return gpus
