"""What NVML says about a GPU's health. A question that the card or driver cannot answer counts as no fault."""

from typing import Any

from gpurun.driver import nvml
from gpurun.model.gpu import Gpu
from gpurun.text import counted

# From nvml.h.
_RECOVERY_ACTION_FIELD = 230  # From driver 565.
_UNCORRECTED = 1
_SINCE_DRIVER_LOAD = 0
_HARDWARE_SLOWDOWNS = 0x8 | 0x40 | 0x80  # The general slowdown, the thermal one, and the power brake.
_FABRIC_NOT_STARTED = 1
_FABRIC_IN_PROGRESS = 2
_FABRIC_COMPLETED = 3

_NEEDS_RESET = "needs a reset"
_NEEDS_REBOOT = "needs a reboot of the machine"
# The recovery actions that the driver can ask for, by their numbers.
_FATAL_ACTIONS = {1: _NEEDS_RESET, 2: _NEEDS_REBOOT, 4: _NEEDS_RESET, 6: "needs a reset of its bus", 7: _NEEDS_REBOOT}
_OTHER_ACTIONS = {3: "needs its peer-to-peer traffic stopped", 5: "needs its IMEX domain recovered"}


def with_health(gpu: Gpu, device: nvml.Device, detailed: bool) -> Gpu:
    """Add what is wrong with the GPU. Some warnings, which affect no grant, are read only if `detailed`."""
    check = _HealthCheck(device)
    check.read_recovery_action()
    check.read_remapped_rows()
    ecc_errors = check.read_ecc_errors()
    if detailed:
        check.read_details()
    if not (check.fatal or check.warnings):
        return gpu
    health = tuple(dict.fromkeys(check.fatal + check.warnings))
    return gpu._replace(health=health, unfit=check.fatal[0] if check.fatal else None, ecc_errors=ecc_errors)


class _HealthCheck:
    """Collects the problems of one GPU, each worded to follow "GPU 0"."""

    def __init__(self, device: nvml.Device) -> None:
        self._device = device
        self.fatal: list[str] = []  # These stop grants.
        self.warnings: list[str] = []

    def read_recovery_action(self) -> None:
        action = self._get("FieldValues", _RECOVERY_ACTION_FIELD)
        if action in _FATAL_ACTIONS:
            self.fatal.append(_FATAL_ACTIONS[action])
        elif action:
            self.warnings.append(_OTHER_ACTIONS.get(action, f"needs recovery action {action}"))

    def read_remapped_rows(self) -> None:
        rows = self._get("RemappedRows")
        if not rows:
            return
        _, _, pending, failed = rows
        if failed:
            self.fatal.append("has failed to remap a bad row of its memory")
        if pending:
            self.warnings.append("has a bad row of memory that a reset will remap")

    def read_ecc_errors(self) -> int:
        """Warn of any uncorrected errors, and return their number."""
        count: int = self._get("TotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOAD) or 0
        if count:
            self.warnings.append(f"has had {counted(count, 'uncorrected ECC error')}")
        return count

    def read_details(self) -> None:
        if self._get("RetiredPagesPendingStatus"):
            self.warnings.append("has a bad page of memory that a reset will retire")
        slowdowns = self._get("CurrentClocksEventReasons") or 0
        if slowdowns & _HARDWARE_SLOWDOWNS:
            self.warnings.append("is slowed down by heat or its power supply")
        fabric = self._get("GpuFabricInfo")
        if fabric and _is_outside_fabric(fabric.state, fabric.status):
            self.warnings.append("has not joined its NVLink fabric")

    def _get(self, what: str, *arguments: int) -> Any:
        """NVML's answer, or None if the call fails. Any call may fail because the GPU needs a reset, which is fatal."""
        try:
            return self._device.get(what, *arguments)
        except nvml.Error as error:
            if error.value == nvml.RESET_REQUIRED:
                self.fatal.append(_NEEDS_RESET)
            return None


def _is_outside_fabric(state: int, status: int) -> bool:
    return state in (_FABRIC_NOT_STARTED, _FABRIC_IN_PROGRESS) or (state == _FABRIC_COMPLETED and status != 0)
