"""The one door to NVML. Calls may hang or crash, so only a reader process comes in here."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from gpurun.deferral import deferring
from gpurun.errors import DriverError
from gpurun.host import cgroups, processes, system
from gpurun.model.gpu import FARTHEST, NVLINK, Gpu, GpuProcess, Reading

with deferring("ctypes.util", "find_library"):  # It brings subprocess, tempfile and shutil, and is never called.
    import pynvml

T = TypeVar("T")

_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_P2P_NVLINK = 2
_CPU_WORDS = 32
_QUICK = 0.02
_AT_INIT = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed here: libnvidia-ml.so.1 was not found.\n"
    "In a container, start it with --gpus. To try gpurun without a GPU: gpuctl sandbox",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is installed but not loaded.\n"
    "An administrator can load it: sudo modprobe nvidia",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA library does not match the running driver.\n"
    "The driver was probably upgraded, and the machine needs a reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "you may not open the NVIDIA devices.\nSee which group may: ls -l /dev/nvidiactl",
    pynvml.NVML_ERROR_UNKNOWN: "the NVIDIA driver failed with an unknown error.\n"
    "A container that has lost its devices must be restarted. Otherwise see what nvidia-smi says.",
}


class Driver:
    def __init__(self) -> None:
        self.start_took: float | None = None
        self._versions: tuple[str | None, str | None] = (None, None)

    def read(self, timeout: float, earlier: Reading | None, detailed: bool) -> Reading:
        """Every GPU. One that hangs costs only itself. `earlier` supplies what cannot change."""
        begun = system.now()
        (count,) = _within(timeout, [self._count])
        if count is None:
            raise DriverError.hung(timeout)
        if count == 0:
            raise DriverError("the NVIDIA driver reports no GPU.\nIn a container or batch job, ask for one.")
        known = {gpu.uuid: gpu for gpu in earlier.gpus} if earlier else {}
        answers = _within(timeout / 4, [partial(_read_card, index, known, detailed) for index in range(count)])
        if not any(answers):
            raise DriverError.hung(timeout / 4)
        cards = [answer or [_unreadable(index, "does not answer")] for index, answer in enumerate(answers)]
        before = [gpu for gpu in known.values() if gpu.instance is None]
        for card, old in zip(cards, before if len(before) == count else (), strict=False):
            if not card[0].identified:  # A lost GPU keeps its slot, and must still be named to be drained.
                card[0] = card[0]._replace(uuid=old.uuid, name=old.name)
        wholes = [card[0] for card in cards]
        if all(gpu.uuid in known and len(known[gpu.uuid].distances) == count for gpu in wholes):
            distances = [known[gpu.uuid].distances for gpu in wholes]
        else:
            distances = _within(timeout / 4, [partial(_distances, wholes)])[0] or [()] * count
        gpus = tuple(gpu._replace(distances=row) for card, row in zip(cards, distances, strict=True) for gpu in card)
        return Reading(system.view(), begun, system.now(), gpus, *self._versions, detailed)

    def _count(self) -> int:
        try:
            if self.start_took is None:
                began = system.now()
                pynvml.nvmlInit()
                self.start_took = system.now() - began
                cuda = _extra(pynvml.nvmlSystemGetCudaDriverVersion)
                self._versions = (
                    _extra(pynvml.nvmlSystemGetDriverVersion),
                    cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
                )
            return int(pynvml.nvmlDeviceGetCount())
        except pynvml.NVMLError as error:
            fallback = f"the NVIDIA driver failed: {error}.\nSee what nvidia-smi says."
            raise DriverError(_AT_INIT.get(error.value, fallback)) from None


def _within(timeout: float, tasks: Sequence[Callable[[], T]]) -> list[T | None]:
    """Each task's result, or None for one that is not done in time. Its thread is abandoned.

    One thread is fastest while the driver is quick. Once it is not, each remaining task gets a thread of its own.
    """
    results: list[T | None] = [None] * len(tasks)
    errors: list[Exception] = []
    todo = iter(range(len(tasks)))

    def work() -> None:
        try:
            for at in todo:
                results[at] = tasks[at]()
        except Exception as error:
            errors.append(error)

    def start() -> threading.Thread:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    deadline = system.now() + timeout
    threads = [start()]
    threads[0].join(min(_QUICK, timeout))
    if threads[0].is_alive():
        threads += [start() for _ in tasks[1:]]
    for thread in threads:
        thread.join(max(deadline - system.now(), 0))
    if errors:
        raise errors[0]
    return list(results)


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for what this card or driver does not offer. Any other failure makes the card unreadable."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _extra(call: Callable[..., Any], *arguments: Any) -> Any:
    """None on any failure, for what no grant depends on."""
    try:
        return call(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _unreadable(index: int, fault: str) -> Gpu:
    return Gpu(index, f"unknown-{index}", fault=fault)


def _fault(error: Any) -> str:
    return "has fallen off the bus" if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else f"cannot be read ({error})"


def _read_card(index: int, known: Mapping[str, Gpu], detailed: bool) -> list[Gpu]:
    """The GPU, followed by its MIG instances."""
    gpu = _unreadable(index, "")
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        old = known.get(uuid)
        if old and old.name and old.near_cpus and old.minor is not None:
            gpu = Gpu(index, uuid, old.name, near_cpus=old.near_cpus, minor=old.minor)
        else:
            words = _extra(pynvml.nvmlDeviceGetCpuAffinity, handle, _CPU_WORDS) or ()
            near = sum(word << 64 * at for at, word in enumerate(words))
            name, minor = _extra(pynvml.nvmlDeviceGetName, handle), _extra(pynvml.nvmlDeviceGetMinorNumber, handle)
            gpu = Gpu(index, uuid, name or "", near_cpus=f"{near:x}", minor=minor)
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT):
            prohibited = mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
            gpu = gpu._replace(one_context=True, fault="is in the compute mode Prohibited" if prohibited else None)
        if detailed:
            gpu = _with_details(gpu, handle)
        if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            return [gpu._replace(partitioned=True), *_read_instances(gpu, handle)]
        return [_with_use(gpu, handle)]
    except pynvml.NVMLError as error:
        return [gpu._replace(fault=_fault(error))]


def _with_details(gpu: Gpu, handle: Any) -> Gpu:
    """What people like to see, and no grant waits for."""
    milliwatts = _extra(pynvml.nvmlDeviceGetPowerUsage, handle)
    persistent = _extra(pynvml.nvmlDeviceGetPersistenceMode, handle)
    return gpu._replace(
        temperature=_extra(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        power=None if milliwatts is None else milliwatts // 1000,
        persistent=None if persistent is None else bool(persistent),
    )


def _read_instances(parent: Gpu, parent_handle: Any) -> list[Gpu]:
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent_handle)):
        handle = _extra(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent_handle, slot)  # Slots may have gaps.
        if handle is not None and (uuid := _extra(pynvml.nvmlDeviceGetUUID, handle)):
            gpu = parent._replace(uuid=uuid, name=_extra(pynvml.nvmlDeviceGetName, handle) or "", instance=slot)
            try:
                instances.append(_with_use(gpu, handle))
            except pynvml.NVMLError as error:
                instances.append(gpu._replace(fault=_fault(error)))
    return instances


def _with_use(gpu: Gpu, handle: Any) -> Gpu:
    found: dict[int, GpuProcess] = {}
    for kind in ("Graphics", "MPSCompute", "Compute"):  # A process in several lists ends up as compute.
        for entry in _processes(handle, kind):
            found[entry.pid] = _describe(entry.pid, entry.usedGpuMemory, kind != "Graphics")
    # Version 1 counts the driver's own reserve as used, so it is only for drivers older than 510.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    unified = memory is None or memory.total == 0
    rates = _extra(pynvml.nvmlDeviceGetUtilizationRates, handle)
    numa_node = getattr(pynvml, "nvmlDeviceGetNumaNodeId", None)  # Supported only where the memory is a NUMA node.
    node = numa_node and _extra(numa_node, handle)
    return gpu._replace(
        capacity=system.memory() if unified else memory.total,
        memory_total=None if unified else memory.total,
        memory_used=None if unified else memory.used,
        memory_tells=not unified and (node is None or node < 0),
        utilization=None if rates is None else rates.gpu,
        processes=tuple(found.values()),
    )


def _processes(handle: Any, kind: str) -> list[Any]:
    for version in ("_v3", "_v2"):
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses{version}", None)
        entries = call and (_optional if kind == "Compute" else _extra)(call, handle)
        if entries is not None:
            return list(entries)
    return []


def _describe(pid: int, memory: int | None, compute: bool) -> GpuProcess:
    memory = memory if memory is not None and memory < 1 << 50 else None  # Early 535 drivers return garbage.
    found = processes.process(pid)
    if found is None:
        return GpuProcess(pid, memory, compute)
    name, uid, mark = processes.program(pid), processes.owner(pid), processes.mark_of(pid)
    return GpuProcess(pid, memory, compute, name, uid, mark, found.group, cgroup=cgroups.of(pid))


def _distances(gpus: Sequence[Gpu]) -> list[tuple[int, ...]]:
    handles = [_extra(pynvml.nvmlDeviceGetHandleByIndex, gpu.index) if gpu.capacity else None for gpu in gpus]
    table = [[FARTHEST] * len(gpus) for _ in gpus]
    for row, one in enumerate(handles):
        for column, other in enumerate(handles[:row]):
            if one is None or other is None:
                continue
            if _extra(pynvml.nvmlDeviceGetP2PStatus, one, other, _P2P_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
                table[row][column] = table[column][row] = NVLINK
            elif (level := _extra(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)) is not None:
                table[row][column] = table[column][row] = level + 5
    return [tuple(row) for row in table]
