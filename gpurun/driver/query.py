"""Reading every GPU through NVML, within a time limit."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any, TypeVar

from gpurun.driver import nodes, nvml
from gpurun.driver.health import with_health
from gpurun.driver.nvml import Device
from gpurun.driver.timeouts import DRIVER_START_FACTOR
from gpurun.errors import DriverError
from gpurun.host import cgroups, processes, system
from gpurun.model.gpu import CLOSEST, FARTHEST, PROHIBITED, Gpu, GpuProcess, Reading

T = TypeVar("T")

_COMPUTE_MODE_DEFAULT, _COMPUTE_MODE_PROHIBITED = 0, 2
_P2P_NVLINK, _P2P_OK = 2, 0
_CORE_TEMPERATURE = 0
_CPU_WORDS = 32
_QUICK = 0.02
_AT_INIT = {
    nvml.LIBRARY_NOT_FOUND: "no NVIDIA driver is installed here: libnvidia-ml.so.1 was not found.\n"
    "In a container, start it with --gpus. To try gpurun without a GPU: gpuctl sandbox",
    nvml.DRIVER_NOT_LOADED: "the NVIDIA driver is installed but not loaded.\n"
    "An administrator can load it: sudo modprobe nvidia",
    nvml.VERSION_MISMATCH: "the NVIDIA library does not match the running driver.\n"
    "The driver was probably upgraded, and the machine needs a reboot.",
    nvml.NO_PERMISSION: "you may not open the NVIDIA devices.\nSee which group may: ls -l /dev/nvidiactl",
    nvml.UNKNOWN: "the NVIDIA driver failed with an unknown error.\n"
    "A container that has lost its devices must be restarted. Otherwise see what nvidia-smi says.",
}


class Driver:
    """NVML, started at the first reading."""

    def __init__(self) -> None:
        self.start_took: float | None = None
        self._versions: tuple[str | None, str | None] = (None, None)

    def read(self, timeout: float, earlier: Reading | None, detailed: bool) -> Reading:
        """Every GPU. One that hangs costs only itself. `earlier` supplies what cannot change."""
        begun = system.now()
        patience = timeout * DRIVER_START_FACTOR if self.start_took is None else timeout
        (count,) = _within(patience, [self._count])
        if count is None:
            raise DriverError.hung(patience)
        if count == 0:
            raise DriverError("the NVIDIA driver reports no GPU.\nIn a container or batch job, ask for one.")
        known = {gpu.uuid: gpu for gpu in earlier.gpus} if earlier else {}
        answers = _within(timeout / 4, [partial(_read_card, index, known, detailed) for index in range(count)])
        if not any(answers):
            raise DriverError.hung(timeout / 4)
        cards = [
            answer or [_unreadable(_unidentified(index), "does not answer")] for index, answer in enumerate(answers)
        ]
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
        return Reading(nodes.view(), begun, system.now(), gpus, *self._versions, detailed, has_health=True)

    def _count(self) -> int:
        try:
            if self.start_took is None:
                began = system.now()
                nvml.init()
                self.start_took = system.now() - began
                cuda = nvml.try_call("nvmlSystemGetCudaDriverVersion")
                self._versions = (
                    nvml.try_call("nvmlSystemGetDriverVersion"),
                    cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
                )
            return int(nvml.call("nvmlDeviceGetCount"))
        except nvml.Error as error:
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


def _unidentified(index: int) -> Gpu:
    return Gpu(index, f"unknown-{index}")


def _unreadable(gpu: Gpu, fault: str) -> Gpu:
    return gpu._replace(fault=fault, health=(fault, *gpu.health))


def _fault(error: Any) -> str:
    return "has fallen off the bus" if error.value == nvml.GPU_IS_LOST else f"cannot be read ({error})"


def _read_card(index: int, known: Mapping[str, Gpu], detailed: bool) -> list[Gpu]:
    """The GPU, followed by its MIG instances."""
    gpu = _unidentified(index)
    try:
        device = nvml.device(index)
        uuid = device.get("UUID")
        old = known.get(uuid)
        if old and old.name and old.near_cpus and old.minor is not None:
            gpu = Gpu(index, uuid, old.name, near_cpus=old.near_cpus, minor=old.minor)
        else:
            words = device.try_get("CpuAffinity", _CPU_WORDS) or ()
            near = sum(word << 64 * at for at, word in enumerate(words))
            name, minor = device.try_get("Name"), device.try_get("MinorNumber")
            gpu = Gpu(index, uuid, name or "", near_cpus=f"{near:x}", minor=minor)
        gpu = with_health(gpu, device, detailed)
        mode = device.get_if_supported("ComputeMode")
        if mode not in (None, _COMPUTE_MODE_DEFAULT):
            prohibited = mode == _COMPUTE_MODE_PROHIBITED
            gpu = gpu._replace(one_context=True, fault=PROHIBITED if prohibited else None)
        if detailed:
            gpu = _with_details(gpu, device)
        if (device.get_if_supported("MigMode") or [0])[0]:
            return [gpu._replace(partitioned=True), *_read_instances(gpu, device)]
        return [_with_use(gpu, device, detailed)]
    except nvml.Error as error:
        return [_unreadable(gpu, _fault(error))]


def _with_details(gpu: Gpu, device: Device) -> Gpu:
    """What people like to see, and no grant waits for."""
    milliwatts = device.try_get("PowerUsage")
    persistent = device.try_get("PersistenceMode")
    return gpu._replace(
        temperature=device.try_get("Temperature", _CORE_TEMPERATURE),
        power=None if milliwatts is None else milliwatts // 1000,
        persistent=None if persistent is None else bool(persistent),
    )


def _read_instances(parent: Gpu, parent_device: Device) -> list[Gpu]:
    instances = []
    for slot in range(parent_device.get("MaxMigDeviceCount")):
        device = Device(f"{parent.index}:{slot}", parent_device.try_get("MigDeviceHandleByIndex", slot))
        if device.handle is not None and (uuid := device.try_get("UUID")):  # Slots may have gaps.
            gpu = parent._replace(uuid=uuid, name=device.try_get("Name") or "", instance=slot)
            try:
                instances.append(_with_use(gpu, device, detailed=False))
            except nvml.Error as error:
                instances.append(_unreadable(gpu, _fault(error)))
    return instances


def _with_use(gpu: Gpu, device: Device, detailed: bool) -> Gpu:
    drawing = _process_list(device.try_get, "Graphics") or {}
    mps_clients = _process_list(device.try_get, "MPSCompute") or {}
    listed = _process_list(device.get_if_supported, "Compute")
    computing = mps_clients | (listed or {})
    # Version 1 counts the driver's own reserve as used, so it is only for drivers older than 510.
    exact_memory = device.get_if_supported("MemoryInfo_v2")
    memory = exact_memory or device.get_if_supported("MemoryInfo")
    unified = memory is None or memory.total == 0
    rates = device.try_get("UtilizationRates")
    # Some drivers name a node for ordinary cards too. Only a node without CPUs is the GPU's own memory.
    node = device.try_get("NumaNodeId")
    display_matters = detailed or bool(drawing) or listed is None
    gpu = gpu._replace(
        capacity=system.memory() if unified else memory.total,
        memory_total=None if unified else memory.total,
        memory_used=None if unified else memory.used,
        memory_tells=not unified and not (node is not None and system.is_memory_only_node(node)),
        counts_reserve=exact_memory is None and not unified,
        utilization=None if rates is None else rates.gpu,
        processes=tuple(
            _describe(GpuProcess(pid, size, compute=pid in computing, graphics=pid in drawing))
            for pid, size in (drawing | computing).items()
        ),
        lists_processes=listed is not None,
        display=display_matters and bool(device.try_get("DisplayActive")),
    )
    if listed is None and not gpu.memory_tells and rates is None:
        blind = "does not report whether it is in use"
        return gpu._replace(unfit=gpu.unfit or blind, health=(*gpu.health, blind))
    return gpu


def _process_list(get: Callable[[str], Any], kind: str) -> dict[int, int | None] | None:
    """Each process's memory by pid, from the newest call that the driver has. None if it has none."""
    for version in ("_v3", "_v2", ""):
        if (entries := get(f"{kind}RunningProcesses{version}")) is not None:
            return {entry.pid: _plausible(entry.usedGpuMemory) for entry in entries}
    return None


def _plausible(memory: int | None) -> int | None:
    """All ones means unknown, and early 535 drivers return garbage."""
    return memory if memory is not None and memory < 1 << 50 else None


def _describe(listed: GpuProcess) -> GpuProcess:
    pid = listed.pid
    found = processes.process(pid)
    if found is None:
        return listed
    name, uid, mark = processes.program(pid), processes.owner(pid), processes.mark_of(pid)
    return listed._replace(name=name, uid=uid, mark=mark, group=found.group, cgroup=cgroups.of(pid))


def _distances(gpus: Sequence[Gpu]) -> list[tuple[int, ...]]:
    devices: dict[int, Device] = {}
    for at, gpu in enumerate(gpus):
        if gpu.capacity:
            with suppress(nvml.Error):
                devices[at] = nvml.device(gpu.index)
    table = [[FARTHEST] * len(gpus) for _ in gpus]
    for column, row in combinations(devices, 2):
        one, other = devices[row], devices[column]
        if one.try_get("P2PStatus", other, _P2P_NVLINK) == _P2P_OK:
            table[row][column] = table[column][row] = CLOSEST
        elif (level := one.try_get("TopologyCommonAncestor", other)) is not None:
            table[row][column] = table[column][row] = level + 5
    return [tuple(row) for row in table]
