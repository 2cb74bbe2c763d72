"""The small programs with which `gpuctl doctor` tests CUDA, NVML and the guard.

Each runs in a process of its own, prints its answer as one line of JSON, and exits when its stdin is closed.
"""

import json
import os
import signal
from collections.abc import Callable
from typing import Any

from gpurun.driver import cuda
from gpurun.driver.variables import GUARD_VARIABLE, MASK
from gpurun.errors import DriverError
from gpurun.host import interpreter

TIME_LIMIT = 180  # A program that has no answer after this many seconds is killed by SIGALRM.
BOOKING = 3 << 29  # This leaves room for CUDA's own context.
_DATA_SIZE = 64 << 20
_DATA_VALUE = 0xA5


def command(program: Callable[[], None]) -> list[str]:
    """The command line that runs one of the programs below."""
    return interpreter.calling(__name__, program.__name__)


def use_cuda() -> None:
    """Start CUDA, and report which GPUs it shows. In a job that has a mask, also open a context on the first GPU."""
    signal.alarm(TIME_LIMIT)
    try:
        cuda.start()
        if "GPURUN_JOB" in os.environ and MASK in os.environ:
            cuda.occupy()
    except DriverError as error:
        _answer({"error": str(error)})
        return
    _answer({"seen": cuda.visible_uuids(), "job": _job_id(), "mask": os.environ.get(MASK)})


def keep_data() -> None:
    """Put data on the GPU, and answer. After a line on stdin, answer again with whether the data are intact."""
    signal.alarm(TIME_LIMIT)
    try:
        cuda.start()
        cuda.occupy()
        pointer = cuda.allocate(_DATA_SIZE, _DATA_VALUE)
        if _answer({"job": _job_id()} if pointer else {"error": "CUDA has no memory for the test job."}) and pointer:
            _answer({"intact": cuda.read(pointer, _DATA_SIZE) == bytes([_DATA_VALUE]) * _DATA_SIZE})
    except DriverError as error:
        _answer({"error": str(error)})


def exceed_booking() -> None:
    """Report whether a little memory can be had, and whether as much as the whole BOOKING can be had beside that."""
    signal.alarm(TIME_LIMIT)
    try:
        cuda.start()
        cuda.occupy()
        within, beyond = (cuda.allocate(size, 0) is not None for size in (_DATA_SIZE, BOOKING))
    except DriverError as error:
        _answer({"error": str(error)})
        return
    _answer({"job": _job_id(), "within": within, "beyond": beyond})


def monitor() -> None:
    """Use NVML as a monitor would, and report whether that loaded the guard, started CUDA or took a lease."""
    signal.alarm(TIME_LIMIT)
    guard_name = os.path.basename(os.environ[GUARD_VARIABLE])
    _use_nvml()
    with open("/proc/self/maps", "rb") as maps:
        guard_called = os.fsencode(guard_name) in maps.read()
    _answer({"guard_called": guard_called, "cuda_started": cuda.visible_uuids() is not None, "job": _job_id()})


def monitor_then_use_cuda() -> None:
    """Use NVML and then CUDA, as a program does that counts the GPUs before it computes."""
    signal.alarm(TIME_LIMIT)
    _use_nvml()
    use_cuda()


def _use_nvml() -> None:
    from gpurun.driver import nvml

    nvml.try_call("nvmlInit")  # nvml.init would turn the guard off.
    nvml.try_call("nvmlSystemGetCudaDriverVersion")


def _job_id() -> int:
    return int(os.environ.get("GPURUN_JOB", 0))


def _answer(answer: dict[str, Any]) -> bool:
    """Print the answer, and wait for stdin, so that the caller can inspect this process. Returns False at its end."""
    signal.alarm(0)
    print(json.dumps(answer), flush=True)
    return bool(os.read(0, 1))
