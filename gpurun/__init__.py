"""Run a command on a free GPU, or lease one from Python.

with gpurun.lease(gpus=1, wait=True, gpu_memory="10G") as lease:
    ...

with gpurun.Executor(gpus=1) as pool:
    scores = list(pool.map(train, settings))
"""

from gpurun.errors import (
    Cancelled,
    ConfigError,
    CudaInitialized,
    DriverError,
    GpurunError,
    LedgerError,
    Unavailable,
    UsageError,
)

TYPE_CHECKING = False  # Every launch imports this file, so it imports nothing slow, not even typing.
if TYPE_CHECKING:
    from gpurun.api import CallFailed, Executor, Lease, acquire, lease, status

__version__ = "0.2.0"
__all__ = [
    "CallFailed",
    "Cancelled",
    "ConfigError",
    "CudaInitialized",
    "DriverError",
    "Executor",
    "GpurunError",
    "Lease",
    "LedgerError",
    "Unavailable",
    "UsageError",
    "acquire",
    "lease",
    "status",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gpurun' has no attribute {name!r}")
        from gpurun import api

        return getattr(api, name)
