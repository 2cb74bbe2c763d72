"""Running the administrator's `gpu_fault` hook when a reading shows that a GPU has become faulty."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from gpurun import log
from gpurun.driver import devices
from gpurun.errors import LedgerError
from gpurun.keeper import hook_process
from gpurun.keeper.hook_process import Hook
from gpurun.keeper.mutex import Busy
from gpurun.ledger import faults
from gpurun.ledger.locks import HeldMutex
from gpurun.model.gpu import Gpu, Reading
from gpurun.model.settings import GPU_FAULT
from gpurun.state.machine import Machine


def run_if_new(machine: Machine, reading: Reading, mutex: Callable[[], AbstractContextManager[HeldMutex]]) -> None:
    """Nothing waits for the hook. If the mutex is taken, a later reading finds the fault again."""
    hooks = machine.config.hooks
    if not hooks.gpu_fault or not machine.folder.exists:
        return
    ignored = devices.named(machine.policy.ignore_health, reading.gpus, strict=False)
    cards = {gpu.label: gpu for gpu in reading.gpus if gpu.instance is None}
    faulty = {label for label, gpu in cards.items() if gpu.is_lost or (gpu.unfit and gpu not in ignored)}
    with log.on_failure(f"cannot run the {GPU_FAULT} hook", LedgerError, OSError), suppress(Busy):
        reported = faults.reported(machine.folder)
        faulty |= reported - cards.keys()  # A reading in a container may not have all the GPUs.
        if faulty == reported:
            return
        with mutex() as held:
            new = faults.update(held, machine.folder, faulty)
        for label in sorted(new):
            variables = _variables(cards[label])
            hook = Hook(GPU_FAULT, hooks.gpu_fault, hooks.timeout, f"GPU {label}", variables, machine.folder.root_only)
            hook_process.start(hook)


def _variables(gpu: Gpu) -> dict[str, str]:
    return {
        "GPURUN_GPU": gpu.label,
        "GPURUN_UUIDS": gpu.uuid if gpu.identified else "",
        "GPURUN_FAULT": f"GPU {gpu.label} {gpu.unfit or gpu.fault}",
    }
