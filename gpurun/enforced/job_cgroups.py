"""Where a job's cgroup goes, and moving processes into and out of it."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from gpurun.errors import GpurunError, LedgerError
from gpurun.host import cgroups, system
from gpurun.host.processes import ProcessHandle
from gpurun.model.ticket import Ticket
from gpurun.paths import JOB_CGROUP

KEEPERS = "gpurun-keepers"
_KEEPERS_EXIT_WITHIN = 2.0
_OUTSIDE = "gpurun-outside"  # For processes that leave a job and cannot return to the cgroup that they came from.


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError in the block into an error for the user."""
    try:
        yield
    except OSError as error:
        raise LedgerError(f"cannot {action}: {error.strerror}.\nTo find out why: sudo gpuctl doctor") from None


def path_for(job_id: int, origin: str, parent: Ticket | None) -> str:
    """A job's cgroup is beneath its caller's, `origin`, so that whatever limits or stops that applies to the job."""
    base = parent.job.cgroup if parent and parent.job.cgroup else _base_for_jobs(origin)
    return os.path.join(base, f"{JOB_CGROUP}{job_id}")


def origin_for_limits(origin: str) -> str:
    """Where the kernel has the dmem controller, a job with a memory limit needs it, and goes beside its login session.

    No cgroup with processes can hand a controller down. A service's job stays in that service, and gets no limit.
    """
    is_login = re.fullmatch(r"session-[^/]+\.scope", os.path.basename(origin))
    return os.path.dirname(origin) if is_login and cgroups.has_controller(cgroups.DEVICE_MEMORY) else origin


def _base_for_jobs(cgroup: str) -> str:
    """The deepest part of this path that no user can change, and that is not one of gpurun's own cgroups."""
    outside_jobs = cgroups.root_controlled(cgroup).partition(f"/{JOB_CGROUP}")[0]
    return outside_jobs.removesuffix(f"/{_OUTSIDE}") or "/"


def jobs_containing(cgroup: str | None, tickets: Iterable[Ticket]) -> list[Ticket]:
    """The jobs whose cgroups contain this one. With tickets in the order of their ids, the outermost is first."""
    return [ticket for ticket in tickets if cgroups.is_within(cgroup, ticket.job.cgroup)]


def count_jobs_containing(cgroup: str) -> int:
    """Count them by the names in the path, which needs no tickets. Cgroups that a user could have named are skipped."""
    return cgroups.root_controlled(cgroup).count(f"/{JOB_CGROUP}")


def move_in(process: ProcessHandle, cgroup: str) -> None:
    cgroups.move(process.pid, cgroup)
    if not process.alive:  # Its pid may then have been another process's when we wrote it.
        move_out(process.pid, _base_for_jobs(cgroup), cgroup)
        raise GpurunError(f"process {process.pid} has ended.")


def move_out(pid: int, origin: str, cgroup: str) -> None:
    """Move a process from a job's cgroup back to `origin`."""
    if not cgroups.is_within(cgroups.of(pid), cgroup):
        return
    with suppress(ProcessLookupError):
        try:
            cgroups.move(pid, origin)
        except OSError:  # It may be gone, or may be a slice, which takes no processes.
            outside = os.path.join(_base_for_jobs(cgroup), _OUTSIDE)
            cgroups.make(outside)
            cgroups.move(pid, outside)


def job_folders(scope: str) -> list[str]:
    """The paths in the file system of the jobs' cgroups beneath `scope`. A nested job comes before its outer job."""
    return _folders_named(scope, JOB_CGROUP)


def _folders_named(scope: str, *prefixes: str) -> list[str]:
    paths = (path for path, _, _ in os.walk(cgroups.folder(scope), topdown=False))
    return [path for path in paths if os.path.basename(path).startswith(prefixes)]


def remove_all(scope: str) -> None:
    """Remove gpurun's cgroups beneath `scope`, except those that have processes.

    An idle keeper exits within a second of the launcher's removal, and is given that time.
    """
    deadline = system.now() + _KEEPERS_EXIT_WITHIN
    while cgroups.is_populated(os.path.join(scope, KEEPERS)) and system.now() < deadline:
        time.sleep(0.05)
    for path in _folders_named(scope, KEEPERS, JOB_CGROUP, _OUTSIDE):
        cgroups.remove_if_empty(path)
