"""Asking and starting the CUDA library in this process."""

import ctypes
import os
import uuid

from gpurun.driver.variables import CUDA_LIBRARY
from gpurun.errors import DriverError

_OUT_OF_MEMORY = 2


def visible_uuids() -> list[str] | None:
    """The UUIDs that CUDA sees, without their GPU- or MIG- prefix, or None if it has not read its mask yet.

    This never loads or starts CUDA.
    """
    try:
        cuda = ctypes.CDLL(CUDA_LIBRARY, os.RTLD_NOLOAD)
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
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)


def allocate(size: int, value: int) -> ctypes.c_uint64 | None:
    """The address of new memory on that GPU, with this value in every byte. None if there is too little."""
    pointer = ctypes.c_uint64()
    if _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size), expected=_OUT_OF_MEMORY):
        return None
    _call("cuMemsetD8_v2", pointer, value, ctypes.c_size_t(size))
    return pointer


def read(pointer: ctypes.c_uint64, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    _call("cuMemcpyDtoH_v2", buffer, pointer, ctypes.c_size_t(size))
    return buffer.raw


def _call(name: str, *arguments: object, expected: int = 0) -> bool:
    """Returns whether the call has failed with the `expected` error. Any other is raised."""
    try:
        error = getattr(ctypes.CDLL(CUDA_LIBRARY), name)(*arguments)
    except OSError:
        raise DriverError(f"{CUDA_LIBRARY} was not found, so CUDA programs cannot run here.") from None
    if error not in (0, expected):
        raise DriverError(f"CUDA's {name} failed with error {error}.")
    return bool(error)
