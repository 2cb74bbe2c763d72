"""Noticing that a pool's worker waits for GPUs which the other workers will never release."""

import subprocess
import sys
from collections.abc import Callable, Collection

from gpurun import log
from gpurun.client import pool_workers
from gpurun.errors import UsageError
from gpurun.host import interpreter, system
from gpurun.text import counted

CHECK_INTERVAL = 1.0
_MIN_IDLE_TIME = 3.0  # A worker is also idle for a moment between two tasks, and just before its pool is closed.
_PLAN_TIMEOUT = 60.0
_FIX = (
    "Use gpurun.Executor, which gives each task a fresh process and its own lease. "
    "Or start no more workers than you can have GPUs."
)


class DeadlockCheck:
    """Watches one wait of a pool's worker. It explains the wait once, and ends it if it would never end."""

    def __init__(self, say: Callable[[str], None], *, has_timeout: bool) -> None:
        self._say = say
        self._has_timeout = has_timeout
        self._due = system.now() + CHECK_INTERVAL
        self._has_explained = False
        self._stuck_since: dict[int, float] = {}  # By job id.
        self._blocks: dict[frozenset[int], bool] = {}

    def check(self, job_id: int) -> None:
        """Raise UsageError if the waiting job can start only when idle workers of the same pool have ended."""
        now = system.now()
        if now < self._due:
            return
        self._due = now + CHECK_INTERVAL
        kept = pool_workers.kept_by_siblings()
        self._stuck_since = {each.job_id: self._stuck_since.get(each.job_id, now) for each in kept if each.stuck}
        stuck = [other for other, since in self._stuck_since.items() if now - since >= _MIN_IDLE_TIME]
        if not self._has_timeout and self._is_blocked(job_id, stuck):
            raise UsageError(f"job {job_id} would wait for ever, because {_cause(stuck)}\n{_FIX}")
        holders = [each.job_id for each in kept]
        if not self._has_explained and self._is_blocked(job_id, holders):
            self._has_explained = True
            self._say(f"job {job_id} cannot start while {_cause(holders)}\n{_FIX}")

    def _is_blocked(self, job_id: int, holders: Collection[int]) -> bool:
        """The scheduler is asked in a fresh Python, because reading the driver needs a fork."""
        key = frozenset(holders)
        if key and key not in self._blocks:
            words = [*interpreter.calling(__name__, "print_whether_blocked"), *map(str, (job_id, *key))]
            self._blocks[key] = False
            with log.on_failure("cannot check a pool for a deadlock", OSError, subprocess.SubprocessError):
                done = subprocess.run(
                    words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PLAN_TIMEOUT, check=True
                )
                self._blocks[key] = done.stdout == b"True\n"
        return self._blocks.get(key, False)


def _cause(holders: Collection[int]) -> str:
    jobs = ", ".join(map(str, sorted(holders)))
    return (
        f"the GPUs that it could have are kept by {counted(len(holders), 'other worker')} of this pool (job {jobs}).\n"
        "A process that has used CUDA keeps its GPU until it ends, and a pool's workers outlive their tasks."
    )


def print_whether_blocked() -> None:
    """Print whether a waiter would start on an empty machine, but not beside some jobs. The arguments are their ids."""
    from gpurun.client.mode import open_machine
    from gpurun.model.plan import EVICTING
    from gpurun.report.observer import observe
    from gpurun.scheduler.plan import plan

    job_id, *holder_ids = map(int, sys.argv[1:])
    reading, snapshot = observe(open_machine())
    tickets = snapshot.tickets
    if job_id not in tickets or tickets[job_id].gpus:
        print(False)
        return
    gpus = [gpu._replace(processes=(), memory_used=0, utilization=0) for gpu in reading.gpus]
    family = [tickets[job_id]._replace(claim=None)]
    while (parent := family[-1].parent) is not None and parent in tickets:
        family.append(tickets[parent])
    holders = [tickets[other] for other in holder_ids if other in tickets]
    alone = plan(gpus, family, {}, snapshot.policy, snapshot.now)
    wait = plan(gpus, family + holders, {}, snapshot.policy, snapshot.now).waits.get(job_id)
    print(job_id in alone.grants and wait is not None and wait.cause != EVICTING)
