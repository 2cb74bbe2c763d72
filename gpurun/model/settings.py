"""The machine's policy, and whom it is applied to."""

from typing import NamedTuple

from gpurun.units import GIB


class User(NamedTuple):
    uid: int
    name: str
    groups: frozenset[str] = frozenset()

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Whether a list of user names, uids and @groups includes this user."""
        return any(name[1:] in self.groups if name[:1] == "@" else name in (self.name, str(self.uid)) for name in names)


class Pool(NamedTuple):
    name: str
    gpus: tuple[str, ...] = ()
    mode: str | None = None
    max_time: float | None = None
    allow: tuple[str, ...] | None = None
    default: bool = False


class Guard(NamedTuple):
    action: str = "lease"
    mode: str | None = None


class Enforce(NamedTuple):
    """Cgroups are paths from the root of the v2 tree."""

    scope: str = "/"
    exempt: tuple[str, ...] = (  # Where container engines and Slurm put work whose devices they decide on themselves.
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
    idle_memory: int = GIB
    min_free_memory: int = GIB
    ignore_processes: tuple[str, ...] = ("nvidia-cuda-mps-server", "gnome-remote-desktop-daemon")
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
    high_priority: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    shares: tuple[tuple[str, float], ...] = ()
    pools: tuple[Pool, ...] = ()

    @property
    def names_users(self) -> bool:
        """Whether admission needs a user's name and groups, which can be slow to look up."""
        return bool(self.high_priority or self.shares or any(pool.allow for pool in self.pools))
