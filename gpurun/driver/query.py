"""Reading every GPU through NVML, within a time limit."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from gpurun import log
from gpurun.driver import memory_limits, nodes, nvml
from gpurun.driver.deadlines import run_within
from gpurun.driver.health import with_health
from gpurun.driver.nvml import Device
from gpurun.driver.timeouts import DRIVER_START_FACTOR
from gpurun.driver.wording import PROHIBITED
from gpurun.errors import DriverError
from gpurun.host import cgroups, limits, processes, system
from gpurun.model.gpu import CLOSEST, FARTHEST, PLACEHOLDER_PREFIX, Gpu, GpuProcess, Reading

_Card = list[Gpu]  # A whole GPU, followed by its MIG instances.

# From nvml.h.
_COMPUTE_MODE_DEFAULT = 0
_COMPUTE_MODE_PROHIBITED = 2
_P2P_CAPS_INDEX_NVLINK = 2
_P2P_STATUS_OK = 0
_TEMPERATURE_GPU = 0

_ALL_SAMPLES = 0  # In place of a time, this asks for all that the driver still has, which covers the last seconds.
_CPU_MASK_WORDS = 32  # Of 64 bits each.
_TOPOLOGY_OFFSET = 5  # Added to NVML's topology levels, so that NVLink is closer than any of them.
_START_ERRORS = {
    nvml.LIBRARY_NOT_FOUND: "no NVIDIA driver is installed here: libnvidia-ml.so.1 was not found.\n"
    "In a container, start it with --gpus. To try gpurun without a GPU: gpuctl sandbox",
    nvml.DRIVER_NOT_LOADED: "the NVIDIA driver is installed but not loaded.\n"
    "An administrator can load it: sudo modprobe nvidia",
    nvml.VERSION_MISMATCH: "the NVIDIA library does not match the running driver.\n"
    "The driver was probably upgraded, and the machine needs a reboot.",
    nvml.NO_PERMISSION: "you may not open the NVIDIA devices.\nTo see which group has access: ls -l /dev/nvidiactl",
    nvml.UNKNOWN: "the NVIDIA driver failed with an unknown error.\n"
    "A container that has lost its devices must be restarted. Otherwise see what nvidia-smi says.",
}


class _Identified(NamedTuple):
    """What stays true of a card for as long as NVML is open."""

    device: Device
    gpu: Gpu
    has_kernel_memory: bool


class Driver:
    """NVML, which is started at the first reading."""

    def __init__(self) -> None:
        self.start_took: float | None = None  # Seconds. None until NVML has started.
        self._gpu_count = 0  # NVML finds its GPUs when it starts, so these two stay as they are.
        self._view = ""
        self._identified: dict[int, _Identified] = {}
        self._version: str | None = None
        self._cuda_version: str | None = None

    def read(self, timeout: float, earlier: Reading | None, detailed: bool) -> Reading:
        """Read every GPU. One that hangs is marked as unreadable, and the others are still read.

        Facts that cannot change, such as names and topology, are taken from the `earlier` reading.
        """
        begun = system.now()
        if not self._gpu_count:
            self._gpu_count, self._view = self._count_within(timeout), nodes.view()
        count = self._gpu_count
        known = {gpu.uuid: gpu for gpu in earlier.gpus} if earlier else {}
        cards = _read_cards(count, partial(_read_card, self._identified, known, detailed), timeout / 4)
        _restore_lost_identities(cards, known)
        distances = _distances([card[0] for card in cards], known, timeout / 4)
        gpus = []
        for card, row in zip(cards, distances, strict=True):
            gpus += [gpu._replace(distances=row) for gpu in card]
        return Reading(
            self._view, begun, system.now(), tuple(gpus), self._version, self._cuda_version, detailed, has_health=True
        )

    def read_only(self, indices: Sequence[int], timeout: float) -> tuple[Gpu, ...]:
        """Those of these cards that answer in time, without their distances. A whole reading must have come first."""
        tasks = [partial(_read_card, self._identified, {}, False, index) for index in indices]
        return tuple(gpu for card in run_within(timeout, tasks) for gpu in card or ())

    def close(self) -> bool:
        """Shut NVML down until the next reading. Returns whether that has closed all the driver's device nodes."""
        if self.start_took is not None:
            self.start_took, self._gpu_count, self._identified = None, 0, {}
            nvml.try_call("nvmlShutdown")
        return not nodes.has_any_open(os.getpid())

    def _count_within(self, timeout: float) -> int:
        """The number of GPUs, which is at least 1. The time limit is longer if NVML has yet to start."""
        if self.start_took is None:
            timeout *= DRIVER_START_FACTOR
        (count,) = run_within(timeout, [self._count])
        if count is None:
            raise DriverError.hung(timeout)
        if count == 0:
            raise DriverError("the NVIDIA driver reports no GPU.\nIn a container or batch job, ask for one.")
        return count

    def _count(self) -> int:
        try:
            if self.start_took is None:
                self._start()
            return int(nvml.call("nvmlDeviceGetCount"))
        except nvml.Error as error:
            fallback = f"the NVIDIA driver failed: {error}.\nSee what nvidia-smi says."
            if error.value in (nvml.LIBRARY_NOT_FOUND, nvml.UNKNOWN) and (exhausted := limits.low_memory()):
                raise exhausted from None
            raise DriverError(_START_ERRORS.get(error.value, fallback)) from None

    def _start(self) -> None:
        begun = system.now()
        nvml.init()
        self.start_took = system.now() - begun
        if cuda := nvml.try_call("nvmlSystemGetCudaDriverVersion"):  # 12040 stands for 12.4.
            self._cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}"
        self._version = nvml.try_call("nvmlSystemGetDriverVersion")


def _read_cards(count: int, read_card: Callable[[int], _Card], timeout: float) -> list[_Card]:
    """Every card, by index. It is an error only if none answers in time."""
    answers = run_within(timeout, [partial(read_card, index) for index in range(count)])
    if not any(answers):
        raise DriverError.hung(timeout)
    return [answer or [_unreadable(_unidentified(index), "does not answer")] for index, answer in enumerate(answers)]


def _restore_lost_identities(cards: Sequence[_Card], known: Mapping[str, Gpu]) -> None:
    """Give each card that did not report its UUID the one that it had before, so that it can still be drained.

    A lost GPU keeps its index, so this is safe as long as the number of GPUs has not changed.
    """
    earlier_gpus = [gpu for gpu in known.values() if gpu.instance is None]
    if len(earlier_gpus) != len(cards):
        return
    for card, earlier in zip(cards, earlier_gpus, strict=True):
        if not card[0].identified:
            card[0] = card[0]._replace(uuid=earlier.uuid, name=earlier.name)


def _unidentified(index: int) -> Gpu:
    return Gpu(index, f"{PLACEHOLDER_PREFIX}{index}")


def _unreadable(gpu: Gpu, fault: str) -> Gpu:
    return gpu._replace(fault=fault, health=(fault, *gpu.health))


def _describe_fault(error: Any) -> str:
    return "has fallen off the bus" if error.value == nvml.GPU_IS_LOST else f"cannot be read ({error})"


def _read_card(identified: dict[int, _Identified], known: Mapping[str, Gpu], detailed: bool, index: int) -> _Card:
    """Read one card. If a call fails, the GPU is marked as unreadable and keeps what was read until then."""
    gpu = None
    try:
        if index not in identified:
            device = nvml.device(index)
            identified[index] = _Identified(device, _read_identity(index, device, known), _has_kernel_memory(device))
        device, gpu, has_kernel_memory = identified[index]
        gpu = with_health(gpu, device, detailed)
        mode = device.get_if_supported("ComputeMode")
        if mode not in (None, _COMPUTE_MODE_DEFAULT):
            gpu = gpu._replace(one_context=True, fault=PROHIBITED if mode == _COMPUTE_MODE_PROHIBITED else None)
        if detailed:
            gpu = _with_details(gpu, device)
        if _is_in_mig_mode(device):
            return [gpu._replace(partitioned=True), *_read_instances(gpu, device)]
        return [_with_use(gpu, device, detailed, has_kernel_memory)]
    except nvml.Error as error:
        return [_unreadable(gpu or _unidentified(index), _describe_fault(error))]


def _read_identity(index: int, device: Device, known: Mapping[str, Gpu]) -> Gpu:
    """The GPU with only the facts that cannot change. They are asked for unless an earlier reading has them all."""
    uuid = device.get("UUID")
    gpu = Gpu(index, uuid, can_limit=memory_limits.are_supported(device))  # A reading of 0.1.0 would lack this.
    earlier = known.get(uuid)
    if earlier and earlier.name and earlier.near_cpus and earlier.minor is not None:
        return gpu._replace(name=earlier.name, near_cpus=earlier.near_cpus, minor=earlier.minor)
    words = device.try_get("CpuAffinity", _CPU_MASK_WORDS) or ()
    near_cpus = sum(word << (64 * position) for position, word in enumerate(words))
    name = device.try_get("Name") or ""
    return gpu._replace(name=name, near_cpus=f"{near_cpus:x}", minor=device.try_get("MinorNumber"))


def _is_in_mig_mode(device: Device) -> bool:
    modes = device.get_if_supported("MigMode")  # The current mode, and the one after the next reset.
    return bool(modes and modes[0])


def _with_details(gpu: Gpu, device: Device) -> Gpu:
    """Add the facts that are only for display. No grant depends on them."""
    milliwatts = device.try_get("PowerUsage")
    persistent = device.try_get("PersistenceMode")
    return gpu._replace(
        temperature=device.try_get("Temperature", _TEMPERATURE_GPU),
        power=None if milliwatts is None else milliwatts // 1000,
        persistent=None if persistent is None else bool(persistent),
    )


def _read_instances(parent: Gpu, parent_device: Device) -> list[Gpu]:
    """The MIG instances of a GPU."""
    instances = []
    for slot in range(parent_device.get("MaxMigDeviceCount")):
        handle = parent_device.try_get("MigDeviceHandleByIndex", slot)
        if handle is None:  # Any slot may be empty.
            continue
        device = Device(f"{parent.index}:{slot}", handle)
        uuid = device.try_get("UUID")
        if not uuid:
            continue
        gpu = parent._replace(uuid=uuid, name=device.try_get("Name") or "", instance=slot, can_limit=False)
        try:
            instances.append(_with_use(gpu, device, False, _has_kernel_memory(device)))
        except nvml.Error as error:
            instances.append(_unreadable(gpu, _describe_fault(error)))
    return instances


def _with_use(gpu: Gpu, device: Device, detailed: bool, has_kernel_memory: bool) -> Gpu:
    """Add the signs that the GPU is in use. A GPU that can show none of them is unfit, since it may be busy."""
    if (rates := device.try_get("UtilizationRates")) is not None:
        gpu = gpu._replace(utilization=rates.gpu)
    gpu = _with_processes(gpu, device)
    gpu = _with_memory(gpu, device)
    if has_kernel_memory:
        gpu = gpu._replace(memory_tells=False)
    if detailed or not gpu.lists_processes or any(process.graphics for process in gpu.processes):
        gpu = gpu._replace(display=bool(device.try_get("DisplayActive")))
    if not gpu.lists_processes and not gpu.memory_tells and rates is None:
        problem = "does not report whether it is in use"
        return gpu._replace(unfit=gpu.unfit or problem, health=(*gpu.health, problem))
    return gpu


def _has_kernel_memory(device: Device) -> bool:
    """Some drivers name a NUMA node for ordinary cards too. Only a node without CPUs is the GPU's own memory."""
    node = device.try_get("NumaNodeId")
    return node is not None and system.is_memory_only_node(node)


def _with_memory(gpu: Gpu, device: Device) -> Gpu:
    # Version 1 counts the driver's own reserve as used, so it is only for drivers older than 510.
    exact_memory = device.get_if_supported("MemoryInfo_v2")
    memory = exact_memory or device.get_if_supported("MemoryInfo")
    if memory is None or memory.total == 0:  # The GPU has no memory of its own, and uses the host's.
        return gpu._replace(capacity=system.memory(), memory_tells=False)
    return gpu._replace(
        capacity=memory.total, memory_total=memory.total, memory_used=memory.used, counts_reserve=exact_memory is None
    )


def _with_processes(gpu: Gpu, device: Device) -> Gpu:
    graphics = _memory_by_pid(device.try_get, "Graphics") or {}
    mps_clients = _memory_by_pid(device.try_get, "MPSCompute") or {}
    compute_list = _memory_by_pid(device.get_if_supported, "Compute")
    compute = mps_clients | (compute_list or {})
    listed = tuple(
        _with_host_facts(GpuProcess(pid, memory, compute=pid in compute, graphics=pid in graphics))
        for pid, memory in (graphics | compute).items()
    )
    if gpu.utilization and len(listed) > 1 and not mps_clients:  # Under MPS, the load may be put down to the server.
        listed = _with_loads(listed, device)
    return gpu._replace(processes=listed, lists_processes=compute_list is not None)


def _with_loads(listed: tuple[GpuProcess, ...], device: Device) -> tuple[GpuProcess, ...]:
    """Add the utilization of each process on a busy GPU, if the driver's samples account for the load.

    The driver has no sample for an idle process. So an answer that has no load, an unknown pid or an impossible
    value would make busy processes look idle, and is not used.
    """
    samples = device.try_get("ProcessUtilization", _ALL_SAMPLES) or ()
    loads: dict[int, int] = {}
    for sample in samples:
        if load := max(sample.smUtil, sample.encUtil, sample.decUtil, min(sample.memUtil, 1)):
            loads[sample.pid] = max(load, loads.get(sample.pid, 0))
    if not loads or max(loads.values()) > 100 or not loads.keys() <= {process.pid for process in listed}:
        return listed
    return tuple(process._replace(utilization=loads.get(process.pid, 0)) for process in listed)


def _memory_by_pid(get: Callable[[str], Any], kind: str) -> dict[int, int | None] | None:
    """One of the process lists, from the newest call that the driver has for it. None if the driver has none."""
    for version in ("_v3", "_v2", ""):
        if (entries := get(f"{kind}RunningProcesses{version}")) is not None:
            return {entry.pid: _plausible_memory(entry.usedGpuMemory) for entry in entries}
    return None


def _plausible_memory(memory: int | None) -> int | None:
    """`memory`, or None if it is absurd. NVML sets every bit to mean unknown, and early 535 drivers return garbage."""
    return memory if memory is not None and memory < 1 << 50 else None


def _with_host_facts(listed: GpuProcess) -> GpuProcess:
    """Add what /proc shows about a process that NVML listed."""
    pid = listed.pid
    process = processes.process(pid)
    if process is None:
        return listed
    return listed._replace(
        name=processes.program(pid),
        uid=processes.owner(pid),
        mark=processes.mark_of(pid),
        group=process.group,
        cgroup=cgroups.of(pid),
    )


def _distances(gpus: Sequence[Gpu], known: Mapping[str, Gpu], timeout: float) -> list[tuple[int, ...]]:
    """Each whole GPU's distances to the others. The rows are empty if the driver does not answer in time."""
    if all(gpu.uuid in known and len(known[gpu.uuid].distances) == len(gpus) for gpu in gpus):
        return [known[gpu.uuid].distances for gpu in gpus]
    (table,) = run_within(timeout, [partial(_read_distances, gpus)])
    return table or [() for _ in gpus]


def _read_distances(gpus: Sequence[Gpu]) -> list[tuple[int, ...]]:
    devices: dict[int, Device] = {}
    for position, gpu in enumerate(gpus):
        if gpu.capacity:
            with log.on_failure(f"cannot read the topology of GPU {gpu.index}", nvml.Error):
                devices[position] = nvml.device(gpu.index)
    table = [[FARTHEST] * len(gpus) for _ in gpus]
    for column, row in combinations(devices, 2):
        table[row][column] = table[column][row] = _read_distance(devices[row], devices[column])
    return [tuple(row) for row in table]


def _read_distance(device: Device, peer: Device) -> int:
    if device.try_get("P2PStatus", peer, _P2P_CAPS_INDEX_NVLINK) == _P2P_STATUS_OK:
        return CLOSEST
    level = device.try_get("TopologyCommonAncestor", peer)
    return FARTHEST if level is None else int(level) + _TOPOLOGY_OFFSET
