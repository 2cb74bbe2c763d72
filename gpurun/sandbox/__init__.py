"""`gpuctl sandbox`."""
