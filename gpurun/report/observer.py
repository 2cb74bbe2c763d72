"""Snapshots for display, in which the processes of a job that has just ended do not count as unmanaged work.

The driver is read first, and the tickets afterwards. A job that ends in between leaves a process, or memory, with no
ticket. Scanning the tickets first would not help, because a job can start in between too. So unmanaged work is
reported only if the next reading and the next scan also show it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpurun.host import stderr, system
from gpurun.keeper import sightings
from gpurun.model.gpu import Gpu, Reading
from gpurun.scheduler.gpu_state import GpuState, gpu_states_of_machine
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller
from gpurun.state.snapshot import Snapshot

_Work = tuple[str, int | None]  # A GPU's UUID and a pid. The pid is None for work whose process is not listed.


class Observation(NamedTuple):
    """A snapshot, and the reading that it was made from."""

    reading: Reading
    snapshot: Snapshot


class Observer:
    """Turns readings into observations. It needs a second reading whenever it sees new unmanaged work."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._unconfirmed: Observation | None = None
        self._confirmed: set[_Work] = set()

    def add(self, reading: Reading) -> Observation | None:
        """The machine's state. If this returns None, call it again with a reading that begins after the call."""
        first, self._unconfirmed = self._unconfirmed, None
        observation = Observation(reading, self._machine.snapshot(reading))
        if first:
            observation = first._replace(snapshot=without_ended_work(first.snapshot, observation.snapshot))
        elif not _unmanaged_work(observation.snapshot) <= self._confirmed:
            self._unconfirmed = observation
            return None
        self._confirmed = _unmanaged_work(observation.snapshot)
        sightings.note(self._machine, *observation)
        return observation

    def reset(self) -> None:
        """Start again after a reading has failed, because the state that awaits confirmation is then too old."""
        self._unconfirmed = None

    def read(self, poller: GpuPoller) -> Observation:
        """Wait for as many readings as an observation needs."""
        while True:
            if observation := self.add(poller.read(system.now(), _report_slow_driver)):
                return observation


def observe(machine: Machine) -> Observation:
    """The machine as it is now. Both readings come from one reader, so the driver is started only once."""
    poller = GpuPoller(machine, detailed=True)
    try:
        return Observer(machine).read(poller)
    finally:
        poller.stop()


def without_ended_work(first: Snapshot, second: Snapshot) -> Snapshot:
    """`first`, without the unmanaged work that `second` does not show."""
    before, after = _gpu_states(first), _gpu_states(second)
    gpus = []
    for gpu in first.gpus:
        state, later = before.get(gpu.uuid), after.get(gpu.uuid)
        if state and later and later.gpu.capacity and (state.unmanaged or state.unmanaged_processes):
            gpu = _with_remaining_work(state, later)
        gpus.append(gpu)
    return first._replace(gpus=gpus)


def _with_remaining_work(state: GpuState, later: GpuState) -> Gpu:
    ended = _unmanaged_pids(state) - _unmanaged_pids(later)
    gpu = state.gpu._replace(processes=tuple(each for each in state.gpu.processes if each.pid not in ended))
    unlisted = _unlisted_bytes(later.gpu)
    if not state.occupants and not later.unmanaged:
        # The later memory and load may be those of the next job, if the driver does not list its processes.
        unlisted = 0
        if not gpu.lists_processes:
            gpu = gpu._replace(utilization=None)
    if gpu.memory_used is None:
        return gpu
    return gpu._replace(memory_used=min(gpu.memory_used, _listed_bytes(gpu) + unlisted))


def _listed_bytes(gpu: Gpu) -> int:
    return sum(process.memory or 0 for process in gpu.processes)


def _unlisted_bytes(gpu: Gpu) -> int:
    return max((gpu.memory_used or 0) - _listed_bytes(gpu), 0)


def _unmanaged_pids(state: GpuState) -> set[int]:
    return {process.pid for process in state.unmanaged_processes}


def _unmanaged_work(snapshot: Snapshot) -> set[_Work]:
    work: set[_Work] = set()
    for uuid, state in _gpu_states(snapshot).items():
        work.update((uuid, pid) for pid in _unmanaged_pids(state))
        if state.unmanaged and not state.unmanaged_processes:
            work.add((uuid, None))
    return work


def _gpu_states(snapshot: Snapshot) -> Mapping[str, GpuState]:
    return gpu_states_of_machine(snapshot.gpus, list(snapshot.tickets.values()), snapshot.policy, snapshot.now)


def _report_slow_driver(notice: str) -> None:
    stderr.write_or_drop(f"gpuctl: {notice}")
