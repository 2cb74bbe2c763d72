"""The stand-in driver's hardware. Change a field and `save`, and every process in the sandbox sees it at once."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.native.compiler import build_libraries
from gpurun.text import printable
from gpurun.units import GIB, MIB

COMPUTE, GRAPHICS, MPS = 1, 2, 4
MAX_GPUS = 64


@dataclass
class Process:
    """One that NVML lists without its having called the stand-in CUDA."""

    pid: int  # 0 for one in another PID namespace: only its memory shows.
    memory: int = 0  # -1 for unknown.
    kinds: int = COMPUTE


@dataclass
class Device:
    """A GPU, or a MIG instance."""

    uuid: str
    name: str = "Stand-in GPU"
    memory: int = 24 * GIB
    reserved: int = 400 * MIB
    used: int = 2 * MIB
    utilization: int = 0
    compute_mode: int = 0
    minor: int = 0
    unsupported: str = ""  # Any of: name memory utilization processes compute_mode temperature power fan topology.
    errors: dict[str, int] = field(default_factory=dict)  # NVML's error code for a call, such as {"GetName": 3}.
    lost: bool = False
    hang: bool = False
    nvlink: int = 0  # Devices with the same positive number are joined.
    pcie_switch: int = 0
    numa: int = 0
    levels: dict[str, int] = field(default_factory=dict)  # Recorded topology levels and NVLink statuses, by the peer's
    links: dict[str, int] = field(default_factory=dict)  # index. They override those three. Error codes are negative.
    numa_memory: int = -1  # The NUMA node that NVML names for the GPU's memory, if any.
    near_cpus: int = 2**64 - 1  # A bit mask.
    display: bool = False
    temperature: int = -1  # With -1, these two follow the utilization.
    power: int = -1  # Milliwatts.
    persistence: int = -1  # With -1, it is on unless the driver is slow to start.

    recovery_action: int = 0  # -1 where the driver has no such field.
    rows_corrected: int = 0
    rows_uncorrected: int = 0
    remap_pending: bool = False
    remap_failed: bool = False
    ecc_errors: int = 0
    retirement_pending: bool = False
    clock_events: int = 0
    fabric_state: int = 0
    fabric_status: int = 0

    mig_slots: int = 0  # 0 for a card that has no MIG mode.
    mig: bool = False
    instance: int = -1
    processes: list[Process] = field(default_factory=list)
    instances: list["Device"] = field(default_factory=list)

    def partition(self, profiles: dict[int, str]) -> None:
        """Enter MIG mode, with an instance such as `1g.10gb` in each of these slots."""
        self.mig, self.mig_slots = True, 7
        for slot, profile in profiles.items():
            memory = int(profile.partition(".")[2].removesuffix("gb")) * GIB
            name = f"{self.name} MIG {profile}"
            self.instances.append(Device(_uuid("MIG", f"{self.uuid}/{slot}"), name, memory, 0, instance=slot))


@dataclass
class Hardware:
    """The driver and its GPUs."""

    folder: Path
    gpus: list[Device]
    version: str = "580.00"
    cuda_version: int = 13000
    init_error: int = 0
    count_error: int = 0
    init_delay_ms: int = 0
    hang: bool = False
    crash: bool = False
    cuda_reversed: bool = False  # CUDA counts the GPUs from the other end, as no real driver should.
    nvml_starts_cuda: bool = False  # nvmlInit calls cuInit, and so the guard.
    nodes: bool = False  # A process sees only the GPUs whose /dev/nvidiaN it may open, and counts them from 0.
    old_driver: bool = False  # Before 510: no version 2 memory call, and no version 3 process lists.

    @classmethod
    def create(cls, folder: Path, count: int) -> "Hardware":
        (folder / "contexts").mkdir()
        (folder / "contexts").chmod(0o777)
        hardware = cls(folder, ordinary_gpus(count))
        hardware.save()
        return hardware

    def save(self) -> None:
        lines = [_line("driver", self)]
        for device in (device for gpu in self.gpus for device in (gpu, *gpu.instances)):
            lines += [_line("device", device), *(_line("process", process) for process in device.processes)]
        draft = self.folder / "machine.new"
        draft.write_text("".join(lines))
        draft.chmod(0o644)
        draft.replace(self.folder / "machine")

    def environment(self, libraries: Path) -> dict[str, str]:
        """What puts a process on this hardware."""
        path = ":".join(filter(None, (str(libraries), os.environ.get("LD_LIBRARY_PATH"))))
        return {"GPURUN_SANDBOX": str(self.folder), "LD_LIBRARY_PATH": path}


def ordinary_gpus(count: int) -> list[Device]:
    return [Device(_uuid("GPU", str(index)), minor=index) for index in range(count)]


def build(folder: Path) -> None:
    libraries = {
        folder / "libnvidia-ml.so.1": ["standin/nvml.c", "standin/machine.c"],
        folder / "libcuda.so.1": ["standin/cuda.c", "standin/machine.c"],
    }
    build_libraries(libraries, "the stand-in driver")
    for path in libraries:
        path.with_suffix("").symlink_to(path.name)


def _uuid(kind: str, seed: str) -> str:
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpurun stand-in {seed}')}"


def _line(kind: str, source: Any) -> str:
    """Tab-separated key=value pairs, as machine.c reads them."""
    pairs = [kind]
    for name, value in vars(source).items():
        if name == "near_cpus":
            pairs.append(f"{name}={value:x}")
        elif isinstance(value, int):
            pairs.append(f"{name}={value:d}")
        elif isinstance(value, str):
            pairs.append(f"{name}={printable(value)}")
        elif isinstance(value, dict):
            pairs.append(f"{name}=" + printable(" ".join(f"{key}={number}" for key, number in value.items())))
    return "\t".join(pairs) + "\n"
