"""Moving a process's GPU memory to the host and back, with CUDA's checkpoint calls. Only helper processes do that.

Both directions begin by asking for the process's state, so either can be repeated after a crash. The calls are served
by a thread of that process, which must not be stopped meanwhile.
"""

import ctypes
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpurun.driver import numbering
from gpurun.driver.deadlines import run_within
from gpurun.driver.timeouts import DRIVER_START_FACTOR
from gpurun.driver.variables import CUDA_LIBRARY, GUARD_VARIABLE, MASK
from gpurun.model.gpu import Gpu
from gpurun.units import MIB, format_duration, format_size, whole

# From cuda.h.
_RUNNING, _LOCKED, _CHECKPOINTED, _FAILED, _CHECKPOINTING, _RESTORING = range(6)
_NOT_READY = 600
_NOT_SUPPORTED = 801

_FIRST_DRIVER = 570
_SLOWEST_COPY = 256 * MIB  # Bytes a second.
_POLL = 0.1

# Where a process is after `save` or `restore`.
ON_GPU = "on-gpu"  # It runs.
ON_HOST = "on-host"
BROKEN = "broken"  # It can never use its GPU memory again.
UNKNOWN = "unknown"


class Outcome(NamedTuple):
    """The result of `save` or `restore`. The problem is worded to follow "because"."""

    where: str = UNKNOWN
    problem: str = ""


class _Failed(Exception):
    """A call has failed with this error code, or has not returned if that is None."""

    def __init__(self, problem: str, code: int | None = None) -> None:
        super().__init__(problem)
        self.code = code


def obstacle(gpu: Gpu, driver: str | None) -> str:
    """Why no process on this GPU can be suspended, or nothing."""
    major = whole((driver or "").partition(".")[0])
    if major is not None and major < _FIRST_DRIVER:
        return f"that needs version {_FIRST_DRIVER} of the NVIDIA driver, and this is {major}"
    if gpu.instance is not None:
        return "it is on a MIG instance"
    if any(process.name == numbering.MPS_SERVER for process in gpu.processes):
        return "MPS is running on its GPU"
    if gpu.capacity and not gpu.memory_tells:
        return "its GPU's memory is a part of the host's"
    return ""


def slowest_copy(size: int) -> float:
    """The seconds to allow for moving this many bytes in one direction."""
    return size / _SLOWEST_COPY


class Process:
    """One CUDA process, with the bytes that it has on each GPU, by UUID."""

    def __init__(self, pid: int, memory: Mapping[str, int], timeout: float) -> None:
        """`timeout` is the policy's `driver_timeout`."""
        self._pid = pid
        self._memory = memory
        self._timeout = timeout
        self._copy_timeout = timeout * DRIVER_START_FACTOR + slowest_copy(sum(memory.values()))

    @property
    def longest(self) -> float:
        """The most that `save` or `restore` can take."""
        return 2 * self._copy_timeout + (2 * DRIVER_START_FACTOR + 4) * self._timeout

    def save(self, become_owner: Callable[[], None]) -> Outcome:
        """`become_owner` is called before the driver looks at the process, whose descriptors it opens."""
        become_owner()
        where = ON_GPU
        try:
            state = self._state()
            where = UNKNOWN
            if state == _RUNNING:
                self._call("Lock", self._timeout, _arguments(int(self._timeout / 2 * 1000) or 1))
            if state != _CHECKPOINTED:
                self._call("Checkpoint", self._copy_timeout, _arguments())
        except _Failed as failed:
            return Outcome(ON_GPU if failed.code == _NOT_READY else where, str(failed))
        return Outcome(ON_HOST)

    def restore(self, become_owner: Callable[[], None]) -> Outcome:
        """Make the process run, from whatever state it is in."""
        free_memory = self._start_driver()
        become_owner()
        try:
            state = self._state()
            if state == _CHECKPOINTED:
                # A Restore that fails cannot be repeated, so it is not made unless all is ready for it.
                if problem := self._shortage(free_memory):
                    return Outcome(ON_HOST, problem)
                try:
                    self._call("Restore", self._copy_timeout, _arguments())
                except _Failed as failed:
                    return Outcome(UNKNOWN if failed.code is None else BROKEN, str(failed))
            if state == _FAILED:
                return Outcome(BROKEN, "the driver reports that its CUDA state is lost")
            if state != _RUNNING:
                self._call("Unlock", self._timeout, _arguments())
        except _Failed as failed:
            return Outcome(UNKNOWN, str(failed))
        return Outcome(ON_GPU)

    def _start_driver(self) -> Callable[[], list[int]] | None:
        """Start CUDA, which Restore needs, and NVML. Returns a function that reads the free bytes of each GPU."""
        from gpurun.driver import nvml

        def start() -> Callable[[], list[int]] | None:
            os.environ.pop(GUARD_VARIABLE, None)
            os.environ[MASK] = ",".join(self._memory)
            try:
                if ctypes.CDLL(CUDA_LIBRARY).cuInit(0):
                    return None
                nvml.init()
                devices = [nvml.device_with(uuid) for uuid in self._memory]
            except (OSError, nvml.Error):
                return None
            return lambda: [getattr(device.try_get("MemoryInfo_v2"), "free", 0) for device in devices]

        return run_within(self._timeout * DRIVER_START_FACTOR, [start])[0]

    def _shortage(self, free_memory: Callable[[], list[int]] | None) -> str:
        sizes = run_within(self._timeout, [free_memory])[0] if free_memory else None
        if sizes is None:
            return "the driver cannot open its GPU"
        for needed, free in zip(self._memory.values(), sizes, strict=True):
            if free < needed:
                return f"it needs {format_size(needed)} of its GPU's memory, and only {format_size(free)} is free"
        return ""

    def _state(self) -> int:
        """The process's state, once any copy that an earlier helper began has finished."""
        state, deadline = ctypes.c_int(), time.monotonic() + self._copy_timeout
        while True:
            self._call("GetState", self._timeout, ctypes.byref(state))
            if state.value not in (_CHECKPOINTING, _RESTORING):
                return state.value
            if time.monotonic() > deadline:
                raise _Failed("the driver is still copying its memory")
            time.sleep(_POLL)

    def _call(self, verb: str, timeout: float, argument: object) -> None:
        name = f"cuCheckpointProcess{verb}"
        try:
            function = getattr(ctypes.CDLL(CUDA_LIBRARY), name)
        except (OSError, AttributeError):
            raise _Failed(f"the driver has no {name}") from None
        (code,) = run_within(timeout, [lambda: function(self._pid, argument)])
        if code is None:
            raise _Failed(f"the driver's {name} did not return within {format_duration(timeout)}")
        if code == _NOT_READY:
            raise _Failed(f"its work on the GPU did not pause within {format_duration(timeout / 2)}", code)
        if code == _NOT_SUPPORTED:
            raise _Failed("the driver cannot save what it uses, such as managed or shared GPU memory", code)
        if code:
            raise _Failed(f"the driver's {name} failed with error {code}", code)


def _arguments(first: int = 0) -> "ctypes.Array[ctypes.c_uint]":
    """Each call takes 64 bytes. For Lock, they begin with its timeout in milliseconds."""
    return (ctypes.c_uint * 16)(first)
