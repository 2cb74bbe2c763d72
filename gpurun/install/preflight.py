"""What `gpuctl install` and `uninstall` check, and warn about, before they change anything."""

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress

from gpurun import paths
from gpurun.config import files
from gpurun.config.manifest import Manifest
from gpurun.driver import admin_advice, devices, recording
from gpurun.errors import GpurunError, UsageError
from gpurun.host import cgroups
from gpurun.host.ownership import files_named_by
from gpurun.install import root_copy, system_files, trust
from gpurun.install.transaction import missing_folders
from gpurun.native import compiler
from gpurun.state.machine import Machine
from gpurun.text import counted, printable

_MAX_JOBS_LISTED = 20


def require_root() -> None:
    if os.geteuid() != 0:
        raise UsageError(f"only root can do that.\nTry: {with_sudo(*sys.argv[1:])}")


def with_sudo(*arguments: str) -> str:
    """The command that runs this gpuctl as root. It has the whole path, because sudo has a PATH of its own."""
    return f"sudo {printable(shlex.join([os.path.abspath(sys.argv[0]), *arguments]))}"


def require_no_jobs(machine: Machine) -> None:
    if live := machine.scan().live:
        job_ids = " ".join(map(str, list(live)[:_MAX_JOBS_LISTED]))
        raise UsageError(
            f"the queue has {counted(len(live), 'job')}, which gpurun would lose track of.\n"
            f"Wait until the queue is empty, or empty it: gpuctl cancel {job_ids}"
        )


def require_installable(wanted: Manifest, boot_files: Iterable[str], config: files.Config) -> None:
    """Raise an error if this installation would be unsafe, or could not work on this machine."""
    trust.require_safe([root_copy.RELEASES, system_files.COMMANDS, *map(os.path.dirname, boot_files)])
    if wanted.fence or wanted.guard:
        compiler.find("gpuctl install")
    if wanted.fence:
        trust.require_safe([paths.ENFORCED_LEDGER, files.MACHINE_FILE, *files.drop_ins(files.MACHINE_FILE)])
        with suppress(PermissionError):  # A --dry-run without root may not see into the hooks' folder.
            trust.require_safe(path for command in config.hooks.commands for path in files_named_by(command))
        _require_setuid_mount()
        _require_usable_scope(wanted.enforce.scope)


def _require_setuid_mount() -> None:
    missing = missing_folders(paths.HOME)
    existing_folder = os.path.dirname(missing[0]) if missing else paths.HOME
    if os.statvfs(existing_folder).f_flag & os.ST_NOSUID:
        raise GpurunError(
            f"{existing_folder} is mounted nosuid, so the launcher could not become root.\n"
            "Take nosuid off that mount, in /etc/fstab."
        )


def _require_usable_scope(scope: str) -> None:
    if not os.path.isdir(cgroups.folder(scope)):
        raise UsageError(
            f"[enforce] scope is {scope}, but there is no {cgroups.folder(scope)}.\nCorrect it in {files.MACHINE_FILE}."
        )
    if cgroups.root_controlled(scope) != scope:
        raise UsageError(f"[enforce] scope is {scope}, which is delegated to a user.\nChoose a cgroup above it.")


def fence_warnings(config: files.Config, *, starts_at_boot: bool) -> list[str]:
    """What an administrator should know before the fence is installed."""
    warnings = [admin_advice.FENCE_HIDES_GPUS]
    if not starts_at_boot:
        warnings.append(
            "This machine has neither systemd nor /etc/cron.d. Make your init system run `gpuctl fence` at boot."
        )
    reading = recording.record(config.policy.driver_timeout).reading
    if reading is None:  # The driver need not be loaded yet.
        return warnings
    if displays := [gpu for gpu in reading.gpus if gpu.display]:
        warnings.append(
            f"WARNING: GPU {devices.labels(displays)} drives a display. A desktop session opens the GPU as the user "
            "who logs in, so the fence will break graphical logins, and new windows in sessions that are already open. "
            "Move the display to another adapter first, or use --no-fence."
        )
    return warnings
