"""What CUDA has already settled in this process. Asking never loads or starts it."""

import ctypes
import os
import uuid


def visible() -> list[str] | None:
    """The UUIDs that CUDA sees, without their GPU- or MIG- prefix, or None if it has not read its mask yet."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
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
