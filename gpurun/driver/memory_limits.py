"""Hard limits on the GPU memory of a cgroup, which the driver has from version 615 on."""

from collections.abc import Mapping

from gpurun.driver import nvml
from gpurun.driver.nvml import Device

_CGROUP_TREE = "/sys/fs/cgroup"  # The driver requires cgroup v2 to be mounted here.
_ROUNDING = 2 << 20  # The driver may round a limit to its page size.


def are_supported(device: Device) -> bool:
    try:
        device.get("MemoryLimits_v1", _CGROUP_TREE)
    except nvml.Error as error:
        return bool(error.value == nvml.NOT_FOUND)  # No limit is set there.
    return True


def apply(cgroup_folder: str, limits: Mapping[str, int]) -> str:
    """Set a limit in bytes for each UUID, and read it back. Returns what went wrong, or nothing. This may hang."""
    try:
        nvml.init()
        for uuid, limit in limits.items():
            device = nvml.device_with(uuid)
            nvml.call("nvmlDeviceSetMemoryLimits_v1", device, cgroup_folder, limit)
            if abs(device.get("MemoryLimits_v1", cgroup_folder) - limit) > _ROUNDING:
                return "the driver has not kept the limit"
    except nvml.Error as error:
        return f"the driver refused it ({error})"
    return ""
