"""What is left on drained GPUs, for `gpuctl drain --wait`."""

import time
from collections.abc import Callable, Collection

from gpurun.errors import DriverError, GpurunError, Unavailable
from gpurun.model.gpu import Gpu
from gpurun.report.observer import observe
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot
from gpurun.text import first_sentence

_INTERVAL = 1.0


def wait_until_empty(machine: Machine, labels: Collection[str], say: Callable[[str], None]) -> None:
    """Wait until nothing is on these GPUs, and say what is whenever that changes.

    Raises an error if one is resumed, or cannot be read once the others are empty.
    """
    told: list[str] = []
    while found := _read(machine, labels):
        if found != told:
            say(f"waiting for {'; '.join(found)}.")
            told = found
        time.sleep(_INTERVAL)
        _wait_for_leases(machine, labels)


def _read(machine: Machine, labels: Collection[str]) -> list[str]:
    try:
        return _occupants(observe(machine).snapshot, labels)
    except DriverError as error:  # What cannot be read is not known to be empty.
        return [f"the driver ({first_sentence(error)})"]


def _wait_for_leases(machine: Machine, labels: Collection[str]) -> None:
    """Wait for half a minute, or less if the jobs on these GPUs change. This does not keep the driver busy."""

    def holders() -> set[int]:
        return {ticket.id for ticket in machine.scan().live.values() if not set(ticket.labels).isdisjoint(labels)}

    before = holders()
    for _ in range(30):
        if not before or holders() != before:
            return
        time.sleep(_INTERVAL)


def _occupants(snapshot: Snapshot, labels: Collection[str]) -> list[str]:
    """Draining a partitioned card drains its instances, so those count too. A full UUID may stand for a label."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.label in labels or str(gpu.index) in labels or gpu.uuid in labels]
    if resumed := [gpu.label for gpu in gpus if not gpu.drained and gpu.identified]:
        raise GpurunError(f"GPU {','.join(resumed)} has been put back in service.\nTo see by whom: gpuctl audit")
    found = _describe(snapshot, gpus, labels)
    lost = [gpu.label for gpu in gpus if gpu.is_lost]
    if lost and not found:
        raise Unavailable(f"no job is left, but GPU {','.join(lost)} cannot be read, so other processes may be on it.")
    return found


def _describe(snapshot: Snapshot, gpus: list[Gpu], labels: Collection[str]) -> list[str]:
    states = gpu_states_of_machine(gpus, list(snapshot.tickets.values()), snapshot.policy, snapshot.now).values()
    # A lease counts even if its GPU can no longer be read.
    job_ids = {each.id for each in snapshot.tickets.values() if {*each.labels, *each.gpus}.intersection(labels)}
    job_ids.update(occupant.id for state in states for occupant in state.occupants)
    found = [explain.job(snapshot.tickets[job_id]) for job_id in sorted(job_ids)]
    for state in states:
        found += [explain.unmanaged_process(process._replace(memory=None)) for process in state.unmanaged_processes]
        if state.unmanaged and not state.unmanaged_processes:
            found.append(f"something on GPU {state.gpu.label} that cannot be seen from here")
    return found
