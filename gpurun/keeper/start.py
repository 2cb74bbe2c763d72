"""The Python API of gpurun 0.1.0 starts its keeper with `from gpurun.keeper.start import spawned`."""

from gpurun.agent.first_release import spawned

__all__ = ["spawned"]
