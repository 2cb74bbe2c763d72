"""What gpurun says about a GPU's compute mode."""

PROHIBITED = "is in the compute mode Prohibited"  # A value of `Gpu.fault`.
