"""What a user asks for."""

from typing import NamedTuple

EXCLUSIVE = "exclusive"
SHARED = "shared"
PRIORITIES = {"low": -1, "normal": 0, "high": 1}


class Allocation(NamedTuple):
    """What a batch system has given the caller on this host."""

    system: str
    gpus: tuple[str, ...]  # UUIDs, or the host's indices.


class ReservationOptions(NamedTuple):
    """What a reservation asks for beyond its GPUs and its length. Times are seconds since the epoch."""

    at: float | None = None
    holder: str | None = None
    every: float | None = None
    until: float | None = None  # No occurrence begins at this time or later.
    ends_jobs: bool = False
    reason: str = ""

    @property
    def needs_administrator(self) -> bool:
        return self._replace(reason="") != ReservationOptions()


class Request(NamedTuple):
    """What a job asks for. Durations are seconds, sizes are bytes, and times are on the boot clock."""

    gpus: int | None = 1  # None is "all". 0 is for --no-gpu, and for a detached sweep of 0.1.0.
    mode: str = EXCLUSIVE
    mode_chosen: bool = False  # False for a mere default, which gives way to a pool's mode.
    fraction: tuple[int, int] | None = None
    memory: int | None = None

    devices: tuple[str, ...] = ()
    among: tuple[str, ...] = ()
    prefer: tuple[str, ...] = ()  # Once admitted, these are UUIDs.
    pool: str | None = None
    model: str | None = None
    min_memory: int | None = None
    avoid: tuple[str, ...] = ()  # GPUs that a sweep has dropped.
    drained: bool = False  # It is an administrator's test of GPUs that are out of service.
    allocation: Allocation | None = None
    mask: str | None = None  # The mask of visible GPUs in the caller's own environment.

    wait: bool = False
    wait_timeout: float | None = None
    time: float | None = None
    time_is_default: bool = False  # From [defaults]. The machine's or user's max_time and --end-jobs may cut it.
    deadline: float | None = None
    priority: int = 0
    preemptible: bool = False
    signal: int | None = None  # What it gets in place of TERM, unless it is cancelled.
    signal_lead: float = 0.0  # How long before its time limit or its eviction it wants that.
    requeue: bool = False
    suspendable: bool = False
    saved_memory: int | None = None  # Set by its keeper while it is suspended: the most that it needs back on a GPU.
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    begin: float | None = None

    name: str = ""
    command: str = ""  # For showing only: shortened, and with secrets taken out.
    ids: str | None = None
    no_gpu: bool = False
    no_port: bool = False
    kill_leftovers: bool = False
    bind_cpus: bool = False
    container: bool = False  # Its work descends from a container engine, and not from the command.
    log: str | None = None
    sweep: int | None = None  # The sweep that this job is a line of.
    line: int | None = None  # The number of that line.

    spooled: bool = False  # Its owner's spool has it, so it does not end by leaving the queue.
    job_id: int | None = None  # The id that it has in the backlog. Without one, it gets the next.
    submitted: float | None = None  # When it got that id. A user's own jobs are served in this order.
    promoted: int = 0  # It goes before those of its owner's jobs that have a lower number.
    will_retry: bool = False  # It runs again if it is lost.

    @property
    def is_old_sweep(self) -> bool:
        """Whether this is a detached sweep of 0.1.0, which has no time limit, and ends its own jobs."""
        return self.gpus == 0 and not self.no_gpu

    @property
    def is_exempt(self) -> bool:
        """Whether pools, quotas and limits do not apply. In an allocation, the batch system has applied its own."""
        return self.allocation is not None or self.drained

    @property
    def exclusive(self) -> bool:
        return self.mode != SHARED

    @property
    def booked(self) -> bool:
        """Whether the request books a part of a GPU's memory."""
        return self.fraction is not None or self.memory is not None

    def requeued(self) -> "Request":
        """The request as it is queued again after a preemption. It has started once, so its dependencies are met."""
        return self._replace(wait=True, wait_timeout=None, after=(), after_any=(), begin=None)

    def booking(self, capacity: int) -> int | None:
        """Bytes booked on a GPU of this size. Rounding down lets any fractions that sum to 1 fit together."""
        if self.fraction is not None:
            return capacity * self.fraction[0] // self.fraction[1]
        return self.memory
