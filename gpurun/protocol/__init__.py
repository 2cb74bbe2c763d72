"""The messages that gpurun's processes exchange, and their transport."""
