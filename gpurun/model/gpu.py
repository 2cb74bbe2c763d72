"""What the driver reports. None always means unknown: 0 would read as free."""

from typing import NamedTuple

# The range of `Gpu.distances`.
CLOSEST = 0
FARTHEST = 55

PLACEHOLDER_PREFIX = "unknown-"  # A GPU whose UUID cannot be read gets this and its index instead.


class GpuProcess(NamedTuple):
    """A process that the driver lists on a GPU, with what /proc and the ledger say about it."""

    pid: int
    memory: int | None = None
    compute: bool = True  # False for a process that only draws.
    name: str = ""
    uid: int | None = None  # None where /proc does not show the process.
    mark: int | None = None
    group: int | None = None
    job: int | None = None  # The ticket that it belongs to.
    cgroup: str | None = None
    graphics: bool = False  # It draws, whether or not it computes too.
    utilization: int | None = None  # Percent. It is read only where several processes are on a busy GPU.


class Gpu(NamedTuple):
    """A whole GPU, or an instance of a partitioned one, which has its parent's index and an `instance` number."""

    index: int  # type: ignore[assignment]  # It hides the method tuple.index, which is not needed.
    uuid: str
    name: str = ""
    instance: int | None = None
    partitioned: bool = False  # It is split into instances, and only those can be leased.
    fault: str | None = None  # Why it cannot be granted now.
    drained: bool = False
    testable: bool = False  # It is drained, and works well enough for a job with --drained.
    health: tuple[str, ...] = ()  # All that is wrong with it, each worded to follow "GPU 0".
    unfit: str | None = None  # The entry of `health` that stops grants, unless the policy ignores this GPU's health.
    ecc_errors: int = 0  # Uncorrected, since the driver was loaded.

    capacity: int = 0  # Bytes that can be booked: the host's memory, where the GPU has none of its own.
    memory_total: int | None = None
    memory_used: int | None = None
    memory_tells: bool = True  # False where the kernel manages the memory, so that its use says nothing about work.
    counts_reserve: bool = False  # Before driver 510, `memory_used` includes what the driver keeps for itself.
    utilization: int | None = None
    processes: tuple[GpuProcess, ...] = ()
    lists_processes: bool = True  # False where the driver has no call for that.
    display: bool = False  # It drives a display. This is read only where it can matter.
    can_limit: bool = False  # The driver can put a hard limit on a cgroup's use of its memory.
    one_context: bool = False  # It is in a compute mode that admits one process at a time.

    distances: tuple[int, ...] = ()  # To each GPU, by index: CLOSEST, or 5 more than the driver's topology level.
    near_cpus: str | None = None  # A bit mask, in hexadecimal.
    minor: int | None = None
    temperature: int | None = None
    power: int | None = None  # Watts.
    persistent: bool | None = None

    @property
    def label(self) -> str:
        """The name that users type: `2`, or `2:0` for an instance."""
        return str(self.index) if self.instance is None else f"{self.index}:{self.instance}"

    @property
    def is_lost(self) -> bool:
        """Whether it could not be read."""
        return not self.capacity and not self.partitioned

    @property
    def identified(self) -> bool:
        """Whether the UUID is real. A lost GPU may not even report its UUID, and then has a placeholder."""
        return bool(self.uuid) and not self.uuid.startswith(PLACEHOLDER_PREFIX)


class Reading(NamedTuple):
    """The driver's answer at one time, to processes with one `view` of devices and pids."""

    view: str
    begun: float
    finished: float
    gpus: tuple[Gpu, ...]
    driver: str | None = None
    cuda: str | None = None
    detailed: bool = False  # It has temperature, power and persistence mode, and every health warning.
    has_health: bool = False  # False in the readings of version 0.1.0.

    @property
    def has_lost_gpu(self) -> bool:
        """Whether some GPU could not be read."""
        return any(gpu.is_lost for gpu in self.gpus)
