"""Telling work on a GPU from a desktop, and noticing work that the driver does not list."""

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.settings import Policy

_BUSY_UTILIZATION = 25  # Percent. An idle desktop stays below this.


def is_work(process: GpuProcess, gpu: Gpu, policy: Policy) -> bool:
    """Whether this process makes the GPU busy.

    Terminals and file managers that draw with Vulkan are listed as both compute and graphics, as is a CUDA program
    that also renders. Their size tells them apart.
    """
    if not process.compute or process.name in policy.ignore_processes:
        return False
    return not (process.graphics and is_small(process, gpu, policy))


def is_small(process: GpuProcess, gpu: Gpu, policy: Policy) -> bool:
    """Whether the process is known to use less memory than a desktop program may."""
    return process.memory is not None and process.memory < _max_desktop_memory(gpu, policy)


def unlisted_memory(gpu: Gpu, policy: Policy) -> int:
    """The bytes in use that no listed process accounts for, or 0 if they are too few to be a sign of work."""
    if not gpu.memory_tells:
        return 0
    unlisted = (gpu.memory_used or 0) - sum(process.memory or 0 for process in gpu.processes)
    threshold = policy.idle_memory if gpu.lists_processes or gpu.counts_reserve else _max_desktop_memory(gpu, policy)
    return unlisted if unlisted >= max(threshold, 1) else 0


def has_unlisted_load(gpu: Gpu) -> bool:
    """Whether the GPU's utilization shows work that the driver cannot list.

    Utilization stays high for a while after a job ends, so it counts only where the driver lists no processes.
    """
    return not gpu.lists_processes and (gpu.utilization or 0) >= _BUSY_UTILIZATION


def _max_desktop_memory(gpu: Gpu, policy: Policy) -> int:
    """The most memory that a desktop program is assumed to use. Without a display, large ones are unlikely."""
    return policy.idle_memory if gpu.display else policy.idle_memory // 4
