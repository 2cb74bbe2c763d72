"""The machine's policy, and whom it is applied to."""

from typing import NamedTuple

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


class Policy(NamedTuple):
    """The [policy] table and the pools. Durations are seconds, and sizes are bytes."""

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
    linger: float = 10 * 60.0
    idle_warn: float = 30 * 60.0
    driver_timeout: float = 20.0
    idle_reclaim: float | None = None
    max_gpus_per_user: int | None = None
    max_jobs_per_user: int | None = None
    max_time: float | None = None
    high_priority: tuple[str, ...] = ()
    deadlines: tuple[str, ...] | None = None  # None is everyone.
    operators: tuple[str, ...] = ()
    shares: tuple[tuple[str, float], ...] = ()
    pools: tuple[Pool, ...] = ()

    @property
    def names_users(self) -> bool:
        """Whether admission needs a user's name and groups, which can be slow to look up."""
        return bool(self.high_priority or self.deadlines or self.shares or any(pool.allow for pool in self.pools))
