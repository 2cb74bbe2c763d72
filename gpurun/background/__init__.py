"""Detached jobs and sweeps, and the supervisor that runs each of their jobs."""
