"""Guards that were built by gpurun 0.1.0 run `from gpurun.launch.guard import main`."""

from gpurun.client.guard import main

__all__ = ["main"]
