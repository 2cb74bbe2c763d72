"""`gpuctl sandbox`, which lets anyone try gpurun without a GPU."""
