"""Keeping the fence attached, with device rules for exactly the live jobs and the exempt cgroups."""

import glob
from collections.abc import Iterable

from gpurun import paths
from gpurun.config import manifest
from gpurun.config.manifest import Manifest
from gpurun.enforced import fence, job_cgroups
from gpurun.enforced.fence import DeviceRule, Fence
from gpurun.enforced.fence_program import EVERY_GPU
from gpurun.enforced.job_cgroups import explained
from gpurun.errors import LedgerError
from gpurun.host import cgroups
from gpurun.ledger import locks
from gpurun.ledger.locks import HeldMutex
from gpurun.model.ticket import Ticket
from gpurun.protocol.root_calls import Inspected
from gpurun.state.machine import Machine


def require_enforced() -> None:
    if not paths.is_enforced():
        raise LedgerError("enforced mode has just been turned off.\nTry again.")


def attached_fence(machine: Machine) -> Fence:
    """The fence. It is attached now if nothing has done that since the boot."""
    require_enforced()
    installed = manifest.required()
    with explained("reach the fence"):
        attached = Fence.find(installed.enforce.scope)
        if attached is None:
            with locks.mutex(machine.folder) as mutex:
                return Fence.find(installed.enforce.scope) or attach(mutex, machine, installed)
        attached.allow(_exemptions(installed))
    return attached


def attach(mutex: HeldMutex, machine: Machine, installed: Manifest, old: Fence | None = None) -> Fence:
    """Attach a fence that lets running jobs through. It shares its rules with an `old` fence, which it replaces."""
    new = old or Fence.new()
    cgroups.make_with_parents(installed.enforce.scope)  # At boot, systemd may not have made it yet.
    ready = [ticket for ticket in machine.scan().live.values() if not ticket.limits_pending]
    new.allow(_exemptions(installed) | _rules_of(ready))
    new.attach(installed.enforce.scope, installed.first_user)
    prune(new, machine, installed)
    return new


def prune(attached: Fence, machine: Machine, installed: Manifest) -> None:
    """Remove the rules and cgroups of jobs that have ended.

    This does nothing while a running job's ticket is deleted, because that job would look as if it had ended.
    """
    # These are read first, so that a job that starts meanwhile is not taken for one that has ended.
    present, job_folders = attached.rules(), job_cgroups.job_folders(installed.enforce.scope)
    live = machine.scan().live
    if all(job_id in live and not live[job_id].opaque for job_id in machine.scanner.backup.held()):
        in_use = {cgroups.folder(ticket.job.cgroup) for ticket in live.values() if ticket.job.cgroup}
        for path in job_folders:
            if path not in in_use:
                cgroups.remove_if_empty(path)
        attached.revoke(stale(present, live.values(), installed))


def stale(rules: set[DeviceRule], live: Iterable[Ticket], installed: Manifest) -> set[DeviceRule]:
    """Those of the rules that belong to no live job and no exempt cgroup."""
    return rules - _rules_of(live) - _exemptions(installed)


def rules_of(ticket: Ticket) -> set[DeviceRule]:
    cgroup_id = fence.identity(ticket.job.cgroup) if ticket.job.cgroup else 0
    return {(cgroup_id, minor) for minor in ticket.minors} if cgroup_id else set()


def _rules_of(tickets: Iterable[Ticket]) -> set[DeviceRule]:
    return {rule for ticket in tickets for rule in rules_of(ticket)}


def _exemptions(installed: Manifest) -> set[DeviceRule]:
    rules = set()
    for pattern in installed.enforce.exempt:
        for path in glob.glob(cgroups.folder(pattern)):
            if cgroup_id := fence.identity(path.removeprefix(cgroups.root())):
                rules.add((cgroup_id, EVERY_GPU))
    return rules


def applies(attached: Fence, uid: int, pid: int) -> bool:
    """Whether the fence applies to this user's process, which then sees only its own GPUs, numbered from 0."""
    installed, cgroup = manifest.required(), cgroups.of(pid) or "/"
    if uid < installed.first_user or not cgroups.is_within(cgroup, installed.enforce.scope):
        return False
    with explained("reach the fence"):
        return not attached.exempts(cgroup)


def inspect(uid: int, pid: int) -> Inspected:
    with explained("reach the fence"):
        attached = Fence.find(manifest.required().enforce.scope)
        if attached is None:
            return Inspected(standing=False)
        return Inspected(standing=True, can_exempt=attached.can_exempt(), fenced=applies(attached, uid, pid))
