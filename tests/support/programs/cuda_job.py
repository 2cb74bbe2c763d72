"""A CUDA program for the real driver or the stand-in. It prints its pid and the UUIDs that it sees, allocates on the
first, and holds that until stdin closes. With `answer`, it says for each line of stdin whether its data are intact.
Usage: cuda_job.py [MIB] [busy] [answer]"""

import ctypes
import os
import select
import sys
import uuid

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if error := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with {error}")


call("cuInit", 0)
count, context, pointer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
call("cuDeviceGetCount", ctypes.byref(count))
seen = []
for ordinal in range(count.value):
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", raw, ordinal)
    seen.append(str(uuid.UUID(bytes=raw.raw)))
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
call("cuCtxSetCurrent", context)
size = ctypes.c_size_t(int(sys.argv[1] if len(sys.argv) > 1 else 16) << 20)
call("cuMemAlloc_v2", ctypes.byref(pointer), size)
if "answer" in sys.argv:
    call("cuMemsetD8_v2", pointer, 1, size)
print(os.getpid(), *seen, flush=True)
while True:
    if "busy" in sys.argv:
        call("cuMemsetD8_v2", pointer, 1, size)
    if select.select([0], [], [], 0.1)[0]:
        if not os.read(0, 100):
            break
        if "answer" in sys.argv:
            data = ctypes.create_string_buffer(4096)
            call("cuMemcpyDtoH_v2", data, pointer, ctypes.c_size_t(len(data)))
            print("intact" if set(data.raw) == {1} else "changed", flush=True)
