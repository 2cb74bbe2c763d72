"""What NVML says about a GPU's health. A question that the card or driver cannot answer counts as no fault."""

from typing import Any

from gpurun.driver import nvml
from gpurun.model.gpu import Gpu
from gpurun.text import counted

_RECOVERY_ACTION_FIELD = 230  # From driver 565.
_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_HARDWARE_SLOWDOWNS = 0x8 | 0x40 | 0x80
_FABRIC_NOT_STARTED, _FABRIC_IN_PROGRESS, _FABRIC_COMPLETED = 1, 2, 3

_NEEDS_RESET = "needs a reset"
_NEEDS_REBOOT = "needs a reboot of the machine"
_FATAL_ACTIONS = {1: _NEEDS_RESET, 2: _NEEDS_REBOOT, 4: _NEEDS_RESET, 6: "needs a reset of its bus", 7: _NEEDS_REBOOT}
_OTHER_ACTIONS = {3: "needs its peer-to-peer traffic stopped", 5: "needs its IMEX domain recovered"}


def with_health(gpu: Gpu, device: nvml.Device, detailed: bool) -> Gpu:
    """Add what is wrong with the GPU. Warnings that affect no grant are read only if `detailed`."""
    fatal, warnings = [], []

    def ask(what: str, *arguments: int) -> Any:
        try:
            return device.get(what, *arguments)
        except nvml.Error as error:
            if error.value == nvml.RESET_REQUIRED:
                fatal.append(_NEEDS_RESET)
            return None

    action = ask("FieldValues", _RECOVERY_ACTION_FIELD)
    if action in _FATAL_ACTIONS:
        fatal.append(_FATAL_ACTIONS[action])
    elif action:
        warnings.append(_OTHER_ACTIONS.get(action, f"needs recovery action {action}"))
    _, _, remap_pending, remap_failed = ask("RemappedRows") or (0, 0, 0, 0)
    if remap_failed:
        fatal.append("has failed to remap a bad row of its memory")
    if remap_pending:
        warnings.append("has a bad row of memory that a reset will remap")
    if ecc_errors := ask("TotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOAD) or 0:
        warnings.append(f"has had {counted(ecc_errors, 'uncorrected ECC error')}")
    if detailed:
        if ask("RetiredPagesPendingStatus"):
            warnings.append("has a bad page of memory that a reset will retire")
        if (ask("CurrentClocksEventReasons") or 0) & _HARDWARE_SLOWDOWNS:
            warnings.append("is slowed down by heat or its power supply")
        if (fabric := ask("GpuFabricInfo")) and _is_outside_fabric(fabric.state, fabric.status):
            warnings.append("has not joined its NVLink fabric")
    health = tuple(dict.fromkeys(fatal + warnings))
    return gpu._replace(health=health, unfit=fatal[0] if fatal else None, ecc_errors=ecc_errors)


def _is_outside_fabric(state: int, status: int) -> bool:
    return state in (_FABRIC_NOT_STARTED, _FABRIC_IN_PROGRESS) or (state == _FABRIC_COMPLETED and status != 0)
