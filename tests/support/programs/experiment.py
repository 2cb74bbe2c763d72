"""A run that ends as its argument says. An allocation that fails is reported in PyTorch's words."""

import os
import sys
import time

how = sys.argv[1]
print(f"epoch 1 of {how}")
if how == "large" and float(os.environ.get("GPURUN_MEMORY_FRACTION", 1)) * 80 < 33:
    raise RuntimeError(
        "CUDA out of memory. Tried to allocate 30.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 9.50 GiB is "
        "free. Including non-PyTorch memory, this process has 3.00 GiB memory in use."
    )
if how == "buggy" and not os.path.exists("fixed"):
    raise KeyError("learning_rate")
while how == "slow" and not os.path.exists("fixed"):
    time.sleep(0.1)
