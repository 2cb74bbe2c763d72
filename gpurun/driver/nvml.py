"""Every call to NVML goes through here. Calls may hang or crash, so only helper processes make them."""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpurun.deferral import deferring
from gpurun.driver.variables import GUARD_VARIABLE

with deferring("ctypes.util", "find_library"):  # It brings subprocess, tempfile and shutil, and is never called.
    import pynvml

Error = pynvml.NVMLError  # Its `value` is one of these codes, from nvml.h.
NOT_SUPPORTED = 3
NO_PERMISSION = 4
INSUFFICIENT_SIZE = 7
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
VERSION_MISMATCH = 18
UNKNOWN = 999

# If set, it is given each call's name, its arguments, and a function that makes the call. `doctor --report` sets it.
observer: Callable[[str, tuple[Any, ...], Callable[[], Any]], Any] | None = None


class Device(NamedTuple):
    """A handle to a GPU or a MIG instance."""

    label: str
    handle: Any

    def get(self, what: str, *arguments: Any) -> Any:
        """Call nvmlDeviceGet`what`."""
        return call(f"nvmlDeviceGet{what}", self, *arguments)

    def get_if_supported(self, what: str, *arguments: Any) -> Any:
        """None if this card or driver does not offer it. Other failures are raised."""
        try:
            return self.get(what, *arguments)
        except Error as error:
            if error.value in (NOT_SUPPORTED, FUNCTION_NOT_FOUND):
                return None
            raise

    def try_get(self, what: str, *arguments: Any) -> Any:
        return try_call(f"nvmlDeviceGet{what}", self, *arguments)


def init() -> None:
    os.environ.pop(GUARD_VARIABLE, None)  # NVML may start CUDA, and the guard would then wait for this very reading.
    call("nvmlInit")


def device(index: int) -> Device:
    return Device(str(index), call("nvmlDeviceGetHandleByIndex", index))


def call(name: str, *arguments: Any) -> Any:
    bound = partial(_through_bindings, name, *(each.handle if isinstance(each, Device) else each for each in arguments))
    return bound() if observer is None else observer(name, arguments, bound)


def _through_bindings(name: str, *arguments: Any) -> Any:
    try:
        return (_OUR_BINDINGS.get(name) or getattr(pynvml, name))(*arguments)
    except AttributeError:  # The old `pynvml` package can take the place of nvidia-ml-py in a user's environment.
        raise Error(FUNCTION_NOT_FOUND) from None


def try_call(name: str, *arguments: Any) -> Any:
    """None on any failure."""
    try:
        return call(name, *arguments)
    except (Error, UnicodeDecodeError):
        return None


class _FirstProcessInfo(ctypes.Structure):
    """An entry of the process lists as drivers before 460 write it."""

    _fields_ = (("pid", ctypes.c_uint), ("usedGpuMemory", ctypes.c_ulonglong))


def _first_process_list(name: str, handle: Any) -> list[_FirstProcessInfo]:
    """The call with no version suffix. pynvml's function of this name calls version 3."""
    function, count = pynvml._nvmlGetFunctionPointer(name), ctypes.c_uint(0)
    entries = (_FirstProcessInfo * 0)()
    while (result := function(handle, ctypes.byref(count), entries or None)) == INSUFFICIENT_SIZE:
        count.value = count.value * 2 + 8  # More may start in the meantime.
        entries = (_FirstProcessInfo * count.value)()
    if result:
        raise Error(result)
    return list(entries[: count.value])


class _FabricInfo(ctypes.Structure):
    """As in nvml.h. Older nvidia-ml-py gives the first field the wrong length, and so misreads the others."""

    _fields_ = (
        ("clusterUuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def _fabric_info(handle: Any) -> _FabricInfo:
    info = _FabricInfo()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return info


def _field_value(handle: Any, field: int) -> int:
    """One unsigned field. Each has an error code of its own."""
    (answer,) = pynvml.nvmlDeviceGetFieldValues(handle, [field])
    if answer.nvmlReturn:
        raise Error(answer.nvmlReturn)
    return int(answer.value.uiVal)


_OUR_BINDINGS: dict[str, Callable[..., Any]] = {
    "nvmlDeviceGetComputeRunningProcesses": partial(_first_process_list, "nvmlDeviceGetComputeRunningProcesses"),
    "nvmlDeviceGetGraphicsRunningProcesses": partial(_first_process_list, "nvmlDeviceGetGraphicsRunningProcesses"),
    "nvmlDeviceGetMPSComputeRunningProcesses": partial(_first_process_list, "nvmlDeviceGetMPSComputeRunningProcesses"),
    "nvmlDeviceGetMemoryInfo_v2": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
    "nvmlDeviceGetGpuFabricInfo": _fabric_info,
    "nvmlDeviceGetFieldValues": _field_value,
}
