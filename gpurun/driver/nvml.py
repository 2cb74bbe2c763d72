"""Every call to NVML goes through here. Calls may hang or crash, so only helper processes make them."""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pynvml

from gpurun.driver.variables import GUARD_VARIABLE

Error = pynvml.NVMLError  # Its `value` is one of the codes below, from nvml.h.
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
INSUFFICIENT_SIZE = 7
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
VERSION_MISMATCH = 18
UNKNOWN = 999

# A hook for recording calls. It gets each call's name and arguments, and a function that makes the call.
observer: Callable[[str, tuple[Any, ...], Callable[[], Any]], Any] | None = None


class Device(NamedTuple):
    """A handle to a GPU or a MIG instance."""

    label: str  # As users name it, such as `0` or `0:1`.
    handle: Any

    def get(self, what: str, *arguments: Any) -> Any:
        """Call the function whose name is `nvmlDeviceGet` followed by `what`."""
        if arguments or observer:
            return call(f"nvmlDeviceGet{what}", self, *arguments)
        return _call_binding(f"nvmlDeviceGet{what}", self.handle)

    def get_if_supported(self, what: str, *arguments: Any) -> Any:
        """Like `get`, but return None if this card or driver does not offer the call."""
        try:
            return self.get(what, *arguments)
        except Error as error:
            if error.value in (NOT_SUPPORTED, FUNCTION_NOT_FOUND):
                return None
            raise

    def try_get(self, what: str, *arguments: Any) -> Any:
        """Like `get`, but return None on any failure."""
        try:
            return self.get(what, *arguments)
        except (Error, UnicodeDecodeError):
            return None


def init() -> None:
    """Start NVML with the guard turned off. NVML may start CUDA, and the guard would then wait for this reading."""
    os.environ.pop(GUARD_VARIABLE, None)
    call("nvmlInit")


def device(index: int) -> Device:
    return Device(str(index), call("nvmlDeviceGetHandleByIndex", index))


def device_with(uuid: str) -> Device:
    return Device(uuid, call("nvmlDeviceGetHandleByUUID", uuid))


def call(name: str, *arguments: Any) -> Any:
    """Call an NVML function. It is given by name, so that the observer can record every call."""
    raw_arguments = [argument.handle if isinstance(argument, Device) else argument for argument in arguments]
    if observer is None:
        return _call_binding(name, *raw_arguments)
    return observer(name, arguments, partial(_call_binding, name, *raw_arguments))


def try_call(name: str, *arguments: Any) -> Any:
    """Like `call`, but return None on any failure."""
    try:
        return call(name, *arguments)
    except (Error, UnicodeDecodeError):  # pynvml decodes names as UTF-8, and some drivers return other bytes.
        return None


def _call_binding(name: str, *arguments: Any) -> Any:
    try:
        function = _OUR_BINDINGS.get(name) or getattr(pynvml, name)
        return function(*arguments)
    except AttributeError:
        # The old `pynvml` package, which lacks newer names, can replace nvidia-ml-py in a user's environment.
        raise Error(FUNCTION_NOT_FOUND) from None


class _ProcessInfoV1(ctypes.Structure):
    """An entry of the process lists as drivers before 460 write it."""

    _fields_ = (("pid", ctypes.c_uint), ("usedGpuMemory", ctypes.c_ulonglong))


def _process_list_v1(name: str, handle: Any) -> list[_ProcessInfoV1]:
    """A process list from version 1 of the call, the one with no suffix, which is all that drivers before 460 have.

    pynvml's function of the same name calls version 3. No public function of pynvml reaches version 1, so this uses
    its private lookup, which finds the symbol in the library that pynvml has loaded.
    """
    function = pynvml._nvmlGetFunctionPointer(name)
    count = ctypes.c_uint(0)
    entries = (_ProcessInfoV1 * 0)()
    result = function(handle, ctypes.byref(count), None)
    while result == INSUFFICIENT_SIZE:
        count.value = count.value * 2 + 8  # More processes may start in the meantime.
        entries = (_ProcessInfoV1 * count.value)()
        result = function(handle, ctypes.byref(count), entries)
    if result:
        raise Error(result)
    return list(entries[: count.value])


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t, as nvml.h defines it."""

    _fields_ = (
        ("clusterUuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("cliqueId", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def _fabric_info(handle: Any) -> _FabricInfo:
    """The GPU's state in its NVLink fabric.

    pynvml's function fills a structure that the caller provides. Its own structure is not used, because older
    versions of nvidia-ml-py give the first field the wrong length, and so misread the others.
    """
    info = _FabricInfo()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return info


def _field_value(handle: Any, field: int) -> int:
    """The value of one unsigned field. pynvml does not check the error code that each field has, so this does."""
    (answer,) = pynvml.nvmlDeviceGetFieldValues(handle, [field])
    if answer.nvmlReturn:
        raise Error(answer.nvmlReturn)
    return int(answer.value.uiVal)


def _memory_info_v2(handle: Any) -> Any:
    """Version 2 of the memory call. pynvml has no function of that name, and takes the version as an argument."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)


class _MemoryLimits(ctypes.Structure):
    """nvmlGetMemoryLimits_v1_t. The structure for setting them is the same without the last field."""

    _fields_ = (
        ("nameSpace", ctypes.c_char_p),
        ("softLimit", ctypes.c_ulonglong),
        ("hardLimit", ctypes.c_ulonglong),
        ("currentUsed", ctypes.c_ulonglong),
    )


def _memory_limits(name: str, handle: Any, cgroup_folder: str, hard_limit: int = 0) -> int:
    """Get or set a cgroup's hard limit. Only the newest pynvml has these calls.

    The soft limit is 0, because any other stays on the cgroup's ancestors when the cgroup is removed.
    """
    limits = _MemoryLimits(os.fsencode(cgroup_folder), 0, hard_limit)
    if result := pynvml._nvmlGetFunctionPointer(name)(handle, ctypes.byref(limits)):
        raise Error(result)
    return int(limits.hardLimit)


# The calls for which pynvml's function of the same name is missing, or does not do what gpurun needs.
_OUR_BINDINGS: dict[str, Callable[..., Any]] = {
    "nvmlDeviceGetComputeRunningProcesses": partial(_process_list_v1, "nvmlDeviceGetComputeRunningProcesses"),
    "nvmlDeviceGetGraphicsRunningProcesses": partial(_process_list_v1, "nvmlDeviceGetGraphicsRunningProcesses"),
    "nvmlDeviceGetMPSComputeRunningProcesses": partial(_process_list_v1, "nvmlDeviceGetMPSComputeRunningProcesses"),
    "nvmlDeviceGetMemoryInfo_v2": _memory_info_v2,
    "nvmlDeviceGetGpuFabricInfo": _fabric_info,
    "nvmlDeviceGetFieldValues": _field_value,
    "nvmlDeviceGetMemoryLimits_v1": partial(_memory_limits, "nvmlDeviceGetMemoryLimits_v1"),
    "nvmlDeviceSetMemoryLimits_v1": partial(_memory_limits, "nvmlDeviceSetMemoryLimits_v1"),
}
