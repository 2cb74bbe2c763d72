"""Attaching the fence, at install and at boot, and removing it."""

import os
from contextlib import closing
from functools import partial

from gpurun import paths
from gpurun.agent.root_connection import RootConnection
from gpurun.client.mode import open_ledger
from gpurun.config import manifest
from gpurun.config.manifest import Manifest
from gpurun.enforced import fence, fence_rules, job_cgroups
from gpurun.enforced.fence import Fence
from gpurun.errors import GpurunError, UsageError
from gpurun.install import migration, preflight, root_copy
from gpurun.install.plan import Step
from gpurun.install.transaction import Transaction
from gpurun.ledger import locks
from gpurun.protocol import root_calls


def attach_installed() -> None:
    """Attach the fence as it was installed. The kernel forgets it at each reboot."""
    preflight.require_root()
    installed = manifest.required()
    if not installed.fence or not paths.is_enforced():
        raise UsageError("gpurun was installed without the fence.\nTo add it: sudo gpuctl install --fence")
    with job_cgroups.explained("attach the fence"):
        _attach(installed, Fence.find(installed.enforce.scope))


def inspect() -> root_calls.Inspected:
    """The state of the fence, as it applies to this process. Only root can ask the kernel directly."""
    if os.geteuid() == 0:
        return fence_rules.inspect(0, os.getpid())
    with closing(RootConnection()) as root:
        return root.call(root_calls.Inspect(os.getpid()), root_calls.Inspected)


def add(wanted: Manifest, previous: Manifest | None) -> list[Step]:
    """The steps that install or upgrade the launcher and the fence."""
    return [
        Step(f"build {paths.LAUNCHER}, setuid root", partial(root_copy.build_launcher, installed=wanted)),
        Step(
            f"attach the fence in cgroup {wanted.enforce.scope}, for uids from {wanted.first_user} up",
            partial(_attach_or_replace, wanted, previous),
        ),
    ]


def remove(installed: Manifest) -> list[Step]:
    """The steps that return the machine to cooperative mode. Raises UsageError if there are jobs."""
    machine = open_ledger(paths.ENFORCED_LEDGER, lenient=True)
    scope = installed.enforce.scope
    preflight.require_no_jobs(machine)

    def close_queue(changes: Transaction) -> None:
        changes.remove(paths.LAUNCHER)
        preflight.require_no_jobs(machine)  # A job may have arrived since the plan was made.

    def detach(changes: Transaction) -> None:
        if old_fence := Fence.find(scope):
            changes.on_failure(lambda: _attach(installed, old_fence))
        fence.detach(scope)
        job_cgroups.remove_all(scope)

    return [
        Step(f"remove {paths.LAUNCHER}", close_queue),
        Step(f"remove the fence from cgroup {scope}", detach),
        Step("drop all reservations, and return drained GPUs to service", partial(migration.to_cooperative, machine)),
    ]


def _attach(installed: Manifest, old_fence: Fence | None) -> None:
    machine = open_ledger(paths.ENFORCED_LEDGER, lenient=True)
    with locks.mutex(machine.folder) as mutex:
        fence_rules.attach(mutex, machine, installed, old_fence)


def _attach_or_replace(wanted: Manifest, previous: Manifest | None, changes: Transaction) -> None:
    """Attach the fence, in place of any earlier one.

    Running jobs notice nothing, because the new filter shares the old one's device rules, and is attached before the
    manifest tells the keepers about it.
    """
    scope = wanted.enforce.scope
    old_scope = previous.enforce.scope if previous else scope
    old_fence = Fence.find(old_scope) if previous and previous.fence else None
    if old_scope != scope or not old_fence:
        changes.on_failure(lambda: fence.detach(scope))
    if previous and old_fence:
        changes.on_failure(lambda: _attach(previous, old_fence))
    try:
        _attach(wanted, old_fence or Fence.find(scope))
    except OSError as error:
        raise GpurunError(
            f"the kernel refuses the device filter: {error.strerror}.\n"
            "The fence needs Linux 5.3 or later with CONFIG_CGROUP_BPF, and cannot be installed from inside a "
            "container. To install without it, use --no-fence."
        ) from None
    root_copy.write_manifest(changes, wanted)
    if old_scope != scope:
        fence.detach(old_scope)
