"""Batch systems: working inside their allocations, and on top of Slurm."""
