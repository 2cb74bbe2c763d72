"""Checks of what `gpuctl install` has installed: root's copy, the launcher and the fence."""

import os
import shutil
import stat
from collections.abc import Iterator

from gpurun import paths
from gpurun.config import files, manifest
from gpurun.config.manifest import Manifest
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.errors import GpurunError
from gpurun.host import cgroups, system
from gpurun.host.ownership import weakness_of
from gpurun.install import fence_steps, root_copy, trust
from gpurun.model.settings import Enforce

_INSTALL = "sudo gpuctl install"


def examine(configured: Enforce | None) -> Iterator[Finding]:
    """The findings about the installation. `configured` is the [enforce] table, or None if a policy file is broken."""
    try:
        installed = manifest.required() if paths.is_enforced() else manifest.load()
        if "GPURUN_SANDBOX" in os.environ:
            return
        if installed:
            yield from _files(installed)
        if installed and installed.fence:
            yield _launcher()
            yield from _fence(installed, configured)
        elif configured not in (None, Enforce()):
            yield Finding("fence", WARNING, "[enforce] is set, but the fence is not installed", f"{_INSTALL} --fence")
    except GpurunError as error:
        yield failure("fence", error)


def _files(installed: Manifest) -> Iterator[Finding]:
    expected = [installed.release, *installed.files]
    if installed.guard:
        expected.append(root_copy.GUARD)
    problems = [f"{path} is missing" for path in expected if not os.path.exists(path)]
    if weakness := weakness_of(paths.HOME, recursive=True):
        problems.append(weakness)
    if flaw := trust.python_flaw(installed.python):
        problems.append(f"root's Python, {installed.python}, is not suitable: {flaw}")
    for problem in problems:
        yield Finding("install", PROBLEM, problem, f"Find out what changed it, undo that, and then run: {_INSTALL}")
    if not problems:
        message = f"only root can change {installed.release} and {installed.python}"
        if installed.guard:
            message += ", and the guard is on for every login"
        yield Finding("install", OK, message)


def _launcher() -> Finding:
    try:
        status = os.stat(paths.LAUNCHER)
    except OSError:
        return Finding("launcher", PROBLEM, f"{paths.LAUNCHER} is missing, so users cannot get a lease", _INSTALL)
    if os.statvfs(paths.LAUNCHER).f_flag & os.ST_NOSUID:
        message = "its file system is mounted nosuid, so it cannot become root"
        return Finding("launcher", PROBLEM, message, f"Take nosuid off the mount of {paths.HOME}, in /etc/fstab.")
    if status.st_uid != 0 or stat.S_IMODE(status.st_mode) != 0o4755:
        fix = f"If you are in a user namespace, start gpurun outside it. Otherwise: {_INSTALL}"
        return Finding("launcher", PROBLEM, f"{paths.LAUNCHER} is not setuid root with mode 4755", fix)
    if os.geteuid() != 0 and b"\nNoNewPrivs:\t1" in system.read_small_file("/proc/self/status"):
        fix = (
            "Start gpurun outside the sandbox or container that set it. In a systemd unit, remove NoNewPrivileges=, "
            "and the settings that imply it, such as DynamicUser= or SystemCallFilter=."
        )
        return Finding("launcher", PROBLEM, "this process has no_new_privs, so setuid programs do not work for it", fix)
    return Finding("launcher", OK, f"{paths.LAUNCHER} is setuid root")


def _fence(installed: Manifest, configured: Enforce | None) -> Iterator[Finding]:
    cgroups.root()  # This raises an error, with advice, if the machine has no cgroup v2.
    scope = installed.enforce.scope
    fence = fence_steps.inspect()
    if not fence.standing:
        message = "it is not attached, so anyone can open any GPU until the next job starts"
        yield Finding("fence", PROBLEM, message, "Run sudo gpuctl fence. Then find out why it did not run at boot.")
        return
    effect = "you can open only the GPUs that you lease" if fence.fenced else "it does not restrict you"
    yield Finding("fence", OK, f"it is attached to cgroup {scope}, for uids from {installed.first_user} up; {effect}")
    if configured not in (None, installed.enforce):
        yield Finding("fence", WARNING, f"[enforce] in {files.MACHINE_FILE} has changed since the install", _INSTALL)
    if not fence.can_exempt:
        message = "before Linux 6.1 no cgroup can be exempt, so Slurm jobs and non-root containers get no GPU"
        fix = 'If you use those, keep them outside the fence: set scope = "/user.slice" under [enforce].'
        yield Finding("fence", WARNING, message, fix)
    elif scope == "/" and _docker_uses_system_slice():
        message = "Docker puts containers in system.slice, where those that do not run as root get no GPU"
        yield Finding("fence", WARNING, message, 'Set "cgroup-parent": "docker.slice" in /etc/docker/daemon.json.')


def _docker_uses_system_slice() -> bool:
    if not shutil.which("dockerd") or not os.path.isdir("/run/systemd/system"):
        return False
    try:
        return b"cgroup-parent" not in system.read_small_file("/etc/docker/daemon.json")
    except OSError:  # The file is optional, and may be private. Assume Docker's default.
        return True
