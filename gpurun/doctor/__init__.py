"""The checks of `gpuctl doctor`, and its self-test."""
