"""The Python API of gpurun 0.1.0 starts its keeper with `from gpurun.keeper.start import spawned`."""

from gpurun.client.start import spawned

__all__ = ["spawned"]
