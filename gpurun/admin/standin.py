"""The stand-in driver's hardware. Change a field and `save`, and every process in the sandbox sees it at once."""

import os
import uuid
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gpurun.admin.compiler import build_libraries
from gpurun.units import GIB, MIB

COMPUTE, GRAPHICS, MPS = 1, 2, 4


@dataclass
class Process:
    """One that NVML lists without its having called the stand-in CUDA."""

    pid: int  # 0 for one in another PID namespace: only its memory shows.
    memory: int = 0  # -1 for unknown.
    kinds: int = COMPUTE


@dataclass
class Device:
    uuid: str
    name: str = "Stand-in GPU"
    memory: int = 24 * GIB
    reserved: int = 400 * MIB
    used: int = 2 * MIB
    utilization: int = 0
    compute_mode: int = 0
    minor: int = 0
    unsupported: str = ""  # Any of: name memory utilization processes compute_mode temperature power fan topology.
    lost: bool = False
    hang: bool = False
    nvlink: int = 0  # Devices with the same positive number are joined.
    pcie_switch: int = 0
    numa: int = 0
    numa_memory: int = 0  # Positive where the GPU's memory is itself a NUMA node.
    near_cpus: int = 0  # A bit mask. 0 is the first 64.
    mig: bool = False
    instance: int = -1
    processes: list[Process] = field(default_factory=list)
    instances: list["Device"] = field(default_factory=list)

    def partition(self, profiles: dict[int, str]) -> None:
        """Enter MIG mode, with an instance such as `1g.10gb` in each of these slots."""
        self.mig = True
        for slot, profile in profiles.items():
            memory = int(profile.partition(".")[2].removesuffix("gb")) * GIB
            name = f"{self.name} MIG {profile}"
            self.instances.append(Device(_uuid("MIG", f"{self.uuid}/{slot}"), name, memory, 0, instance=slot))


@dataclass
class Hardware:
    folder: Path
    gpus: list[Device]
    init_error: int = 0
    init_delay_ms: int = 0
    hang: bool = False
    crash: bool = False
    cuda_reversed: bool = False  # CUDA counts the GPUs from the other end, as no real driver should.
    nodes: bool = False  # A process sees only the GPUs whose /dev/nvidiaN it may open, and counts them from 0.
    old_driver: bool = False  # Before 510: no version 2 memory call, and no version 3 process lists.

    @classmethod
    def create(cls, folder: Path, count: int) -> "Hardware":
        (folder / "contexts").mkdir()
        (folder / "contexts").chmod(0o777)
        hardware = cls(folder, [Device(_uuid("GPU", str(index)), minor=index) for index in range(count)])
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
    values = {each.name: getattr(source, each.name) for each in fields(source)}
    plain = {key: int(value) if isinstance(value, bool) else value for key, value in values.items()}
    return "\t".join([kind, *(f"{key}={value}" for key, value in plain.items() if isinstance(value, int | str))]) + "\n"
