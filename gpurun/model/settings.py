"""The machine's policy, and whom it is applied to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpurun.units import GIB


class User(NamedTuple):
    """A user, with the names of their groups."""

    uid: int
    name: str
    groups: frozenset[str] = frozenset()

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Whether a list of user names, uids and @groups includes this user."""
        return any(self._matches(name) for name in names)

    def _matches(self, name: str) -> bool:
        if name.startswith("@"):
            return name.removeprefix("@") in self.groups
        return name in (self.name, str(self.uid))


class Pool(NamedTuple):
    """A [pools.NAME] table: a set of GPUs with rules of its own."""

    name: str
    gpus: tuple[str, ...] = ()
    mode: str | None = None
    max_time: float | None = None
    allow: tuple[str, ...] | None = None
    default: bool = False


class LimitsTable(NamedTuple):
    """A [limits.NAME] table, with only the keys that it sets. A key that is set to "off" has the value None."""

    name: str  # A user, a uid or a @group.
    values: Mapping[str, Any]


class Limits(NamedTuple):
    """What one user may have, by all the tables that apply to them. None is no limit."""

    max_gpus: int | None = None
    max_jobs: int | None = None
    max_time: float | None = None
    gpu_hours_per_week: float | None = None
    group_max_gpus: int | None = None
    group: str | None = None  # The @group whose members share `group_max_gpus`.


JOB_START, JOB_END, GPU_FAULT = "job_start", "job_end", "gpu_fault"


class MachineHooks(NamedTuple):
    """The [hooks] table: the administrator's commands, each as a list of words."""

    job_start: tuple[str, ...] = ()
    job_end: tuple[str, ...] = ()
    gpu_fault: tuple[str, ...] = ()
    timeout: float = 60.0

    @property
    def commands(self) -> list[tuple[str, ...]]:
        return [command for command in (self.job_start, self.job_end, self.gpu_fault) if command]


class Guard(NamedTuple):
    """The [guard] table: what happens to a program that starts CUDA without gpurun."""

    action: str = "lease"
    mode: str | None = None


class Enforce(NamedTuple):
    """The [enforce] table. Cgroups are paths from the root of the v2 tree."""

    scope: str = "/"
    # Container engines and Slurm run their work in these cgroups, and control its devices themselves.
    exempt: tuple[str, ...] = (
        "/docker",
        "/docker.slice",
        "/machine.slice",
        "/kubepods",
        "/kubepods.slice",
        "/system.slice/slurmd.service",
        "/system.slice/*slurmstepd.scope",
    )
    max_requests: int = 256


# How a booking is kept to. The first two are the values of `over_booking`.
WARN, END, HARD_LIMIT = "warn", "end", "hard"


class Policy(NamedTuple):
    """The [policy] table, the pools and the limits. Durations are seconds, and sizes are bytes."""

    idle_memory: int = GIB
    min_free_memory: int = GIB
    ignore_processes: tuple[str, ...] = ()  # The real default is in `config.files.DEFAULT_POLICY`.
    ignore_health: tuple[str, ...] = ()
    max_shared: int = 8
    half_life: float = 24 * 3600.0
    max_wait: float = 12 * 3600.0
    backfill_window: float = 15 * 60.0
    drain_patience: float = 3600.0
    max_reservation: float = 12 * 3600.0
    grace: float = 30.0
    max_grace: float = 5 * 60.0
    linger: float = 10 * 60.0
    idle_warn: float = 30 * 60.0
    driver_timeout: float = 20.0
    idle_reclaim: float | None = None
    over_booking: str = WARN
    time_slice: float | None = None
    max_gpus_per_user: int | None = None
    max_jobs_per_user: int | None = None
    max_time: float | None = None
    high_priority: tuple[str, ...] = ()
    deadlines: tuple[str, ...] | None = None  # None is everyone.
    operators: tuple[str, ...] = ()
    shares: tuple[tuple[str, float], ...] = ()
    pools: tuple[Pool, ...] = ()
    limits: tuple[LimitsTable, ...] = ()

    @property
    def has_budgets(self) -> bool:
        return any(table.values.get("gpu_hours_per_week") is not None for table in self.limits)

    @property
    def names(self) -> list[str]:
        """All the users and @groups that the policy names."""
        names = [*self.high_priority, *self.operators, *(self.deadlines or ()), *dict(self.shares)]
        names += [name for pool in self.pools for name in pool.allow or ()]
        return names + [table.name for table in self.limits]

    @property
    def names_users(self) -> bool:
        """Whether admission needs a user's name and groups, which can be slow to look up."""
        by_name = (self.high_priority, self.deadlines, self.shares, self.limits)
        return any(by_name) or any(pool.allow for pool in self.pools)
