"""What gpurun does with any reading, apart from scheduling: it reports new faults, and notes unmanaged use."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from gpurun import log
from gpurun.host import processes, system
from gpurun.keeper import fault_hook
from gpurun.ledger import locks, unmanaged
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.unmanaged import Span
from gpurun.model.gpu import Gpu, GpuProcess, Reading
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot


def note(
    machine: Machine,
    reading: Reading,
    snapshot: Snapshot,
    mutex: Callable[[], AbstractContextManager[HeldMutex]] | None = None,
) -> None:
    """Do not hold the mutex. A keeper passes its own way to take it, which does not block."""
    folder = machine.folder
    if not folder.exists or not folder.writes_for(os.geteuid()):  # In enforced mode, root has done this for us.
        return
    fault_hook.run_if_new(machine, reading, mutex or partial(locks.mutex, folder))
    gpus = [gpu for gpu in snapshot.gpus if any(process.job is None for process in gpu.processes)]
    states = gpu_states_of_machine(gpus, snapshot.scan.holders, snapshot.policy, snapshot.now) if gpus else {}
    when = round(reading.finished + system.epoch(), 3)
    seen = [_span(process, state.gpu, when) for state in states.values() for process in state.unmanaged_processes]
    try:
        unmanaged.note(folder, [span for span in seen if span])
    except OSError as error:  # On a full disk, a warning for each reading would push real errors out of the log.
        log.debug(f"cannot note unmanaged use in {folder.path}: {error}")


def _span(process: GpuProcess, gpu: Gpu, when: float) -> Span | None:
    """None for a process that has ended since the reading."""
    found = None if process.uid is None else processes.process(process.pid)
    if process.uid is not None and found is None:
        return None
    identity = f"{system.boot_id()[:8]} {process.pid} {found.start if found else ''}"
    return Span(identity, gpu.uuid, gpu.label, process.uid, when, when)
