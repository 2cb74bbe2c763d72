"""The stand-in driver's hardware. Change a field and `save`, and every process in the sandbox sees it at once."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpurun.native.compiler import build_libraries
from gpurun.text import printable
from gpurun.units import GIB, MIB

COMPUTE, GRAPHICS, MPS = 1, 2, 4  # Bits for the process lists that a process is in.
MAX_GPUS = 64
MIG_SLOTS = 7


@dataclass
class Process:
    """A made-up process that NVML lists, besides the real ones that have called the stand-in CUDA."""

    pid: int  # 0 for a process in another PID namespace, of which only the memory shows.
    memory: int = 0  # -1 for unknown.
    kinds: int = COMPUTE
    utilization: int = 0  # It is not added to the GPU's.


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
    memory_limits: bool = False  # It can limit a cgroup's memory, as from driver 615 on.
    lost: bool = False
    hang: bool = False
    nvlink: int = 0  # Devices with the same positive number are joined.
    pcie_switch: int = 0
    numa: int = 0
    # Recorded topology levels and NVLink statuses, by the peer's index. They override `nvlink`, `pcie_switch` and
    # `numa`. A negative value is an error code.
    levels: dict[str, int] = field(default_factory=dict)
    links: dict[str, int] = field(default_factory=dict)
    numa_memory: int = -1  # The NUMA node that NVML names for the GPU's memory, if any.
    near_cpus: int = 2**64 - 1  # A bit mask.
    display: bool = False
    temperature: int = -1  # With -1, it follows the utilization.
    power: int = -1  # Milliwatts. With -1, it follows the utilization.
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
    instance: int = -1  # A MIG instance's slot. -1 for a whole GPU.
    processes: list[Process] = field(default_factory=list)
    instances: list["Device"] = field(default_factory=list)

    def partition(self, profiles: dict[int, str]) -> None:
        """Enter MIG mode, with an instance such as `1g.10gb` in each of these slots."""
        self.mig = True
        self.mig_slots = MIG_SLOTS
        for slot, profile in profiles.items():
            memory = int(profile.partition(".")[2].removesuffix("gb")) * GIB
            name = f"{self.name} MIG {profile}"
            instance_uuid = _uuid("MIG", f"{self.uuid}/{slot}")
            self.instances.append(Device(instance_uuid, name, memory, reserved=0, instance=slot))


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
    cuda_reversed: bool = False  # CUDA numbers the GPUs in reverse order, as no real driver should.
    nvml_starts_cuda: bool = False  # nvmlInit calls cuInit, which calls the guard.
    nodes: bool = False  # A process sees only the GPUs whose /dev/nvidiaN it may open, and counts them from 0.
    # CUDA's error code for a cuCheckpointProcess call, such as {"Lock": 600}. With -1, the call hangs.
    checkpoint_errors: dict[str, int] = field(default_factory=dict)
    copy_delay_ms: int = 0  # For each Checkpoint and Restore.
    saved_memory_stays: int = 0  # A checkpointed process keeps its memory on the GPU: 1 as its own, 2 as unlisted.
    old_driver: bool = False  # Before 510: no version 2 memory call, and no version 3 process lists.

    @classmethod
    def create(cls, folder: Path, count: int) -> "Hardware":
        """Set up `count` ordinary GPUs in `folder`."""
        (folder / "contexts").mkdir()
        (folder / "contexts").chmod(0o777)
        hardware = cls(folder, ordinary_gpus(count))
        hardware.save()
        return hardware

    def save(self) -> None:
        """Replace, in one step, the file that the stand-in libraries read."""
        lines = [_line("driver", self)]
        for gpu in self.gpus:
            for device in (gpu, *gpu.instances):
                lines.append(_line("device", device))
                lines += [_line("process", process) for process in device.processes]
        draft = self.folder / "machine.new"
        draft.write_text("".join(lines))
        draft.chmod(0o644)
        draft.replace(self.folder / "machine")

    def environment(self, libraries: Path) -> dict[str, str]:
        """The variables that make a process use this hardware, through the stand-in libraries in `libraries`."""
        path = str(libraries)
        if inherited := os.environ.get("LD_LIBRARY_PATH"):
            path += f":{inherited}"
        return {"GPURUN_SANDBOX": str(self.folder), "LD_LIBRARY_PATH": path}


def ordinary_gpus(count: int) -> list[Device]:
    """Idle, healthy GPUs, whose UUIDs are the same every time."""
    return [Device(_uuid("GPU", str(index)), minor=index) for index in range(count)]


def build(folder: Path) -> None:
    """Compile the stand-in NVML and CUDA libraries into `folder`."""
    common = ["standin/machine.c", "standin/limits.c"]
    libraries = {
        folder / "libnvidia-ml.so.1": ["standin/nvml.c", *common],
        folder / "libcuda.so.1": ["standin/cuda.c", "standin/checkpoint.c", *common],
    }
    build_libraries(libraries, "the stand-in driver")
    for path in libraries:
        path.with_suffix("").symlink_to(path.name)


def _uuid(kind: str, seed: str) -> str:
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpurun stand-in {seed}')}"


def _line(kind: str, source: Any) -> str:
    """A line for machine.c: `kind`, then the fields of `source` as key=value pairs, all separated by tabs."""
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
