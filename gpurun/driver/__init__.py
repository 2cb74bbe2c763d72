"""Everything that is particular to NVIDIA: NVML, CUDA, the syntax of masks and UUIDs, and device nodes."""
