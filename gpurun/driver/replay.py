"""Setting up the stand-in driver to give the answers that a report recorded."""

from collections.abc import Mapping
from typing import Any

from gpurun.driver import report_file, standin
from gpurun.driver.recording import Call
from gpurun.driver.standin import Device, Hardware, Process

_PID_OFFSET = 1 << 22  # Linux's largest pid. Adding it keeps a recorded pid from matching a process on this machine.
_LIST_KINDS = {"Compute": standin.COMPUTE, "Graphics": standin.GRAPHICS, "MPSCompute": standin.MPS}
# The calls whose answer is stored as it is, each with the field of `Device` that holds it.
_TEXT_FIELDS = {"GetUUID": "uuid", "GetName": "name"}
_NUMBER_FIELDS = {
    "GetMinorNumber": "minor",
    "GetComputeMode": "compute_mode",
    "GetPowerUsage": "power",
    "GetPersistenceMode": "persistence",
    "GetTemperature": "temperature",
    "GetNumaNodeId": "numa_memory",
    "GetDisplayActive": "display",
    "GetFieldValues": "recovery_action",
    "GetTotalEccErrors": "ecc_errors",
    "GetRetiredPagesPendingStatus": "retirement_pending",
    "GetCurrentClocksEventReasons": "clock_events",
    "GetMaxMigDeviceCount": "mig_slots",
}


def load(path: str, hardware: Hardware) -> None:
    """Give `hardware`, which has no GPU yet, the driver and the GPUs of the report."""
    report = report_file.read(path)
    hardware.nvml_starts_cuda = report.get("nvml_starts_cuda") is True
    hardware.crash = report.get("crashed") is True
    devices: dict[str, Device] = {}  # By label, such as `0` or `0:1`.
    for number, call in enumerate(report["calls"], 1):
        try:
            if call["gpu"] is None:
                _replay_driver_call(call, hardware, devices)
            else:
                _replay_device_call(call, devices)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise report_file.invalid(path, f"call number {number} is not as gpurun writes it") from None
    for device in devices.values():  # The stand-in adds the memory of processes itself.
        device.used -= sum(max(process.memory, 0) for process in device.processes)


def _replay_driver_call(call: Call, hardware: Hardware, devices: dict[str, Device]) -> None:
    """Set up the answer to a call that takes no device."""
    name = call["call"]
    error = int(call.get("error", 0))
    if name == "nvmlDeviceGetHandleByIndex":
        device = devices[str(call["arguments"][0])]
        device.hang = _never_returned(call)
        device.errors["GetHandleByIndex_v2"] = error
    elif _never_returned(call):
        hardware.hang = not hardware.crash
    elif name == "nvmlInit":
        hardware.init_error = error
    elif name == "nvmlDeviceGetCount":
        hardware.count_error = error
        count = int(call.get("answer", 0))
        if count > standin.MAX_GPUS:
            raise ValueError("too many GPUs")
        hardware.gpus = standin.ordinary_gpus(count)
        devices.update((str(index), gpu) for index, gpu in enumerate(hardware.gpus))
    elif name == "nvmlSystemGetDriverVersion":
        hardware.version = str(call.get("answer", ""))
    elif name == "nvmlSystemGetCudaDriverVersion":
        hardware.cuda_version = int(call.get("answer", 0))


def _replay_device_call(call: Call, devices: dict[str, Device]) -> None:
    """Set up the answer to a call about one GPU or MIG instance."""
    device = devices[call["gpu"]]
    name = call["call"].removeprefix("nvmlDevice")
    if _never_returned(call):
        device.hang = True
    elif name in ("GetP2PStatus", "GetTopologyCommonAncestor"):
        answers = device.links if name == "GetP2PStatus" else device.levels
        peer = str(int(call["arguments"][0]))
        answers[peer] = -int(call["error"]) if "error" in call else int(call["answer"])
    elif name == "GetMigDeviceHandleByIndex":
        if "answer" in call:  # The stand-in answers "not found" for the other slots.
            slot = int(call["arguments"][0])
            instance = Device("", reserved=0, instance=slot)
            device.instances.append(instance)
            devices[f"{call['gpu']}:{slot}"] = instance
    elif "error" in call:
        device.errors[name] = int(call["error"])
    else:
        _set_answer(device, name, call["answer"])


def _never_returned(call: Call) -> bool:
    return "answer" not in call and "error" not in call


def _set_answer(device: Device, name: str, answer: Any) -> None:
    """Make `device` give this answer to the call. A call that this version of gpurun does not make is skipped."""
    if name in _TEXT_FIELDS:
        setattr(device, _TEXT_FIELDS[name], str(answer))
    elif name in _NUMBER_FIELDS:
        setattr(device, _NUMBER_FIELDS[name], int(answer))
    elif name == "GetCpuAffinity":
        device.near_cpus = sum(int(word) << (64 * position) for position, word in enumerate(answer[:32]))
    elif name == "GetMemoryLimits_v1":
        device.memory_limits = True
    elif name == "GetMigMode":
        device.mig = bool(answer[0])
        device.mig_slots = standin.MIG_SLOTS
    elif name == "GetRemappedRows":
        device.rows_corrected, device.rows_uncorrected = int(answer[0]), int(answer[1])
        device.remap_pending, device.remap_failed = bool(answer[2]), bool(answer[3])
    elif name == "GetGpuFabricInfo":
        device.fabric_state, device.fabric_status = int(answer["state"]), int(answer["status"])
    elif name == "GetUtilizationRates":
        device.utilization = int(answer["gpu"])
    elif name.startswith("GetMemoryInfo"):
        device.memory, device.used = int(answer["total"]), int(answer["used"])
        device.reserved = int(answer.get("reserved", 0))
    elif name == "GetProcessUtilization":
        loads = {int(sample["pid"]) + _PID_OFFSET: int(sample["smUtil"]) for sample in answer}
        for process in device.processes:
            process.utilization = loads.get(process.pid, 0)
    elif "RunningProcesses" in name:
        kind = _LIST_KINDS[name.removeprefix("Get").partition("RunningProcesses")[0]]
        for entry in answer:
            _add_process(device, entry, kind)


def _add_process(device: Device, entry: Mapping[str, Any], kind: int) -> None:
    """Add one entry of a process list. The same process may be in several lists."""
    pid = int(entry["pid"]) + _PID_OFFSET
    memory = entry["usedGpuMemory"]
    for process in device.processes:
        if process.pid == pid:
            process.kinds |= kind
            return
    is_unknown = memory is None or memory >= 1 << 50
    device.processes.append(Process(pid, -1 if is_unknown else int(memory), kind))
