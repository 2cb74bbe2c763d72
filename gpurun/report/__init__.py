"""The documents that gpuctl prints: status, history, usage, metrics and settings."""
