"""The tables and screens that gpuctl draws. Text that comes from users must go through `parts.cell`."""
