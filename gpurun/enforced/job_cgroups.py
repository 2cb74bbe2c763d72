"""Enforced mode: a job's cgroup, and its rules in the fence."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from gpurun import paths
from gpurun.config import manifest
from gpurun.config.manifest import Manifest
from gpurun.enforced import fence
from gpurun.enforced.fence import DeviceRule, Fence
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import cgroups, processes, system, users
from gpurun.host.processes import ProcessHandle
from gpurun.ledger import locks
from gpurun.model.ticket import Ticket
from gpurun.paths import JOB_CGROUP
from gpurun.protocol.root_calls import Inspected
from gpurun.state.machine import Machine

KEEPERS = "gpurun-keepers"
_OUTSIDE = "gpurun-outside"  # For those who leave a job, where the cgroup that they came from cannot take them.


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(f"cannot {action}: {error.strerror}.\nTo find out why: sudo gpuctl doctor") from None


def standing_fence(machine: Machine) -> Fence:
    """Erected now if nothing has done that since the boot."""
    if not paths.is_enforced():
        raise LedgerError("enforced mode has just been turned off.\nTry again.")
    installed = manifest.required()
    with explained("reach the fence"):
        found = Fence.find(installed.enforce.scope)
        if found is None:
            with locks.mutex(machine.folder):
                return Fence.find(installed.enforce.scope) or erect(machine, installed)
        found.allow(_exemptions(installed))
    return found


def erect(machine: Machine, installed: Manifest, old: Fence | None = None) -> Fence:
    """With the rules of the jobs that run. It shares them with an `old` fence. Hold the mutex."""
    standing = old or Fence.new()
    for cgroup in cgroups.lineage(installed.enforce.scope):  # At boot, systemd may not have made it yet.
        cgroups.make(cgroup)
    standing.allow(_exemptions(installed) | _gates_of_live_jobs(machine))
    standing.attach(installed.enforce.scope, installed.first_user)
    _prune(standing, machine, installed)
    return standing


def bury(machine: Machine, dead: Iterable[Ticket]) -> None:
    """Clear away what dead keepers left. Their cgroups are empty, and only root can enter them, so this can wait."""
    for ticket in dead:
        if ticket.job.cgroup and ticket.job.boot == system.boot_id():
            cgroups.remove(ticket.job.cgroup)
    installed = manifest.required()
    with suppress(OSError):
        if standing := Fence.find(installed.enforce.scope):
            _prune(standing, machine, installed)


def _prune(standing: Fence, machine: Machine, installed: Manifest) -> None:
    listed = standing.rules()  # First, so that a rule that opens meanwhile is not taken for a stale one.
    standing.revoke(listed - _gates_of_live_jobs(machine) - _exemptions(installed))


def _gates_of_live_jobs(machine: Machine) -> set[DeviceRule]:
    return {rule for ticket in machine.scan(machine.folder.names()).live.values() for rule in _rules(ticket)}


def _rules(ticket: Ticket) -> set[DeviceRule]:
    cgroup = fence.identity(ticket.job.cgroup) if ticket.job.cgroup else 0
    return {(cgroup, minor) for minor in ticket.minors if cgroup}


def _exemptions(installed: Manifest) -> set[DeviceRule]:
    found = (path for pattern in installed.enforce.exempt for path in glob.glob(cgroups.folder(pattern)))
    ids = {fence.identity(path.removeprefix(cgroups.root())) for path in found}
    return {(cgroup, fence.EVERY_GPU) for cgroup in ids if cgroup}


def applies(standing: Fence, pid: int) -> bool:
    """To a process of the caller's, which then sees its own GPUs alone, numbered from 0."""
    installed, cgroup = manifest.required(), cgroups.of(pid) or "/"
    with explained("reach the fence"):
        covered = users.caller() >= installed.first_user and cgroups.is_within(cgroup, installed.enforce.scope)
        return covered and not standing.exempts(cgroup)


def inspect(pid: int) -> Inspected:
    with explained("reach the fence"):
        standing = Fence.find(manifest.required().enforce.scope)
        return Inspected(True, standing.can_exempt(), applies(standing, pid)) if standing else Inspected(False)


def clear_cgroups(scope: str) -> None:
    """Ours, unless they have processes."""
    for path, _, _ in os.walk(cgroups.folder(scope), topdown=False):
        if os.path.basename(path).startswith((KEEPERS, JOB_CGROUP, _OUTSIDE)):
            with suppress(OSError):
                os.rmdir(path)


def placed(ticket: Ticket, parent: Ticket | None) -> Ticket:
    """Beneath the caller's own cgroup, so that whatever limits or stops that still does."""
    origin = cgroups.of(ticket.job.pid) or "/"
    base = parent.job.cgroup if parent and parent.job.cgroup else _above_jobs(origin)
    return ticket._replace(
        job=ticket.job._replace(cgroup=os.path.join(base, f"{JOB_CGROUP}{ticket.id}"), origin=origin)
    )


def _above_jobs(cgroup: str) -> str:
    return cgroups.sealed(cgroup).partition(f"/{JOB_CGROUP}")[0].removesuffix(f"/{_OUTSIDE}") or "/"


def has_open(pid: int, ticket: Ticket) -> bool:
    return any(major == fence.MAJOR and minor in ticket.minors for major, minor in processes.open_devices(pid))


def move_in(process: ProcessHandle, cgroup: str) -> None:
    cgroups.move(process.pid, cgroup)
    if not process.alive:  # So its pid may have been somebody else's when we wrote it.
        move_out(process.pid, _above_jobs(cgroup), cgroup)
        raise GpurunError(f"process {process.pid} has ended.")


def move_out(pid: int, home: str, cgroup: str) -> None:
    """`home` may be gone, or may be a slice, which takes no processes."""
    with suppress(ProcessLookupError):
        if cgroups.is_within(cgroups.of(pid), cgroup):
            try:
                cgroups.move(pid, home)
            except OSError:
                outside = os.path.join(_above_jobs(cgroup), _OUTSIDE)
                cgroups.make(outside)
                cgroups.move(pid, outside)


class Enclosure:
    def __init__(self, machine: Machine, ticket: Ticket, process: ProcessHandle) -> None:
        """The ticket names the cgroup before that exists, so a crash at any step leaves no rule without a lease."""
        self._machine = machine
        self._ticket = ticket
        self._cgroup = ticket.job.cgroup or ""
        self._rules: set[DeviceRule] = set()
        try:
            with explained("put the job in its cgroup"):
                cgroups.make(self._cgroup)
                move_in(process, self._cgroup)
                self._rules = _rules(ticket)
                standing_fence(machine).allow(self._rules)
        except GpurunError:
            self.close()
            raise

    @property
    def is_populated(self) -> bool:
        return cgroups.is_populated(self._cgroup)

    @property
    def is_in_use(self) -> bool:
        return any(has_open(pid, self._ticket) for pid in cgroups.pids(self._cgroup))

    def let_out(self, pid: int) -> None:
        """Back to where it came from, unless it would take an open GPU to where no lease covers that."""
        origin = self._ticket.job.origin
        if JOB_CGROUP in cgroups.sealed(origin) or not has_open(pid, self._ticket):
            with suppress(OSError):
                move_out(pid, origin, self._cgroup)

    def close(self) -> bool:
        """Shut the rules, and send home whoever is left. False, with nothing changed, if they have a GPU open."""
        standing = None
        with suppress(GpurunError, OSError):  # The rules of a cgroup that is gone let nobody through.
            standing = standing_fence(self._machine)
            standing.revoke(self._rules)
        if self.is_in_use:
            if standing:
                standing.allow(self._rules)
            return False
        for pid in cgroups.pids(self._cgroup, beneath=False):
            with suppress(OSError):
                move_out(pid, self._ticket.job.origin, self._cgroup)
        cgroups.remove(self._cgroup)
        return True
