"""Asking and starting the CUDA library in this process."""

import ctypes
import os
import uuid

from gpurun.errors import DriverError

_LIBRARY = "libcuda.so.1"


def visible_uuids() -> list[str] | None:
    """The UUIDs that CUDA sees, without their GPU- or MIG- prefix, or None if it has not read its mask yet.

    This never loads or starts CUDA.
    """
    try:
        cuda = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:  # The library is not loaded.
        return None
    count = ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None
    # Older drivers lack version 2, which gives a MIG instance's own UUID.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        buffer = ctypes.create_string_buffer(16)
        get_uuid(buffer, ordinal)
        uuids.append(str(uuid.UUID(bytes=buffer.raw)))
    return uuids


def start() -> None:
    """Initialize CUDA, which makes it read its mask."""
    _call("cuInit", 0)


def occupy() -> None:
    """Open a context on the first GPU, so that the driver lists this process."""
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), 0)


def _call(name: str, *arguments: object) -> None:
    try:
        error = getattr(ctypes.CDLL(_LIBRARY), name)(*arguments)
    except OSError:
        raise DriverError(f"{_LIBRARY} was not found, so CUDA programs cannot run here.") from None
    if error:
        raise DriverError(f"CUDA's {name} failed with error {error}.")
