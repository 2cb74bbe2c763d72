"""What gpuctl does, apart from showing it."""
