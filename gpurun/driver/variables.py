"""The environment variables that NVIDIA's software reads, and the name of its CUDA library."""

MASK = "CUDA_VISIBLE_DEVICES"
CONTAINER_MASK = "NVIDIA_VISIBLE_DEVICES"  # Read by the container runtime.
INDEX_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # Makes CUDA number the GPUs as nvidia-smi does.


GUARD_VARIABLE = "CUDA_INJECTION64_PATH"  # The variable that names the guard's library.
CUDA_LIBRARY = "libcuda.so.1"
