"""CUDA in this process."""

import ctypes
import os
import uuid

from gpurun.errors import DriverError

_LIBRARY = "libcuda.so.1"


def visible() -> list[str] | None:
    """The UUIDs that CUDA sees, without their GPU- or MIG- prefix, or None if it has not read its mask yet.

    Asking never loads or starts it.
    """
    try:
        cuda = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None
    count = ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None
    found = []
    for ordinal in range(count.value):
        raw = ctypes.create_string_buffer(16)
        (getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid)(raw, ordinal)
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


def start() -> None:
    _call("cuInit", 0)


def occupy() -> None:
    """Hold a context on the first GPU, which is what makes the driver list a process."""
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), 0)


def _call(name: str, *arguments: object) -> None:
    try:
        error = getattr(ctypes.CDLL(_LIBRARY), name)(*arguments)
    except OSError:
        raise DriverError(f"{_LIBRARY} was not found, so CUDA programs cannot run here.") from None
    if error:
        raise DriverError(f"CUDA's {name} failed with error {error}.")
