"""A pretend training run: it takes some GPU memory and keeps the GPU busy. Usage: train.py NAME SECONDS"""

import ctypes
import os
import sys
import time

name, seconds = sys.argv[1], float(sys.argv[2])
cuda = ctypes.CDLL("libcuda.so.1")
context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(2 << 30)
if (
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(ctypes.byref(memory), size)
):
    sys.exit(f"{name}: no GPU")

print(f"{name}: training with CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}", flush=True)
end = time.monotonic() + seconds
while time.monotonic() < end:
    cuda.cuMemsetD8_v2(memory, 0, size)
    time.sleep(0.1)
print(f"{name}: finished", flush=True)
