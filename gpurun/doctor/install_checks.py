"""`gpuctl doctor`, for each piece that `gpuctl install` has put in place."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing

from gpurun import paths
from gpurun.client.root_connection import RootConnection
from gpurun.config import files, manifest
from gpurun.config.manifest import Manifest
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.enforced import fence_rules
from gpurun.errors import GpurunError
from gpurun.host import cgroups, system
from gpurun.install import root_copy, trust
from gpurun.model.settings import Enforce
from gpurun.protocol import root_calls

_AGAIN = "sudo gpuctl install"


def examine(configured: Enforce) -> Iterator[Finding]:
    try:
        installed = manifest.required() if paths.is_enforced() else manifest.load()
        if "GPURUN_SANDBOX" in os.environ:
            return
        if installed:
            yield from _files(installed)
        if installed and installed.fence:
            yield from _launcher()
            yield from _fence(installed, configured)
        elif configured != Enforce():
            yield Finding("fence", WARNING, "[enforce] is set, but the fence is not installed", f"{_AGAIN} --fence")
    except GpurunError as error:
        yield failure("fence", error)


def _files(installed: Manifest) -> Iterator[Finding]:
    expected = (installed.release, *installed.files, *[root_copy.GUARD] * installed.guard)
    problems = [f"{path} is missing" for path in expected if not os.path.exists(path)]
    problems += filter(None, [trust.weakness(paths.HOME, whole=True)])
    if flaw := trust.python_flaw(installed.python):
        problems.append(f"root's Python, {installed.python}, will not do: {flaw}")
    for problem in problems:
        yield Finding("install", PROBLEM, problem, f"Find out how that came about, undo it, and then: {_AGAIN}")
    if not problems:
        guard = ", and the guard is on for every login" * installed.guard
        yield Finding("install", OK, f"only root can change {installed.release} and {installed.python}{guard}")


def _launcher() -> Iterator[Finding]:
    try:
        status = os.stat(paths.LAUNCHER)
    except OSError:
        yield Finding("launcher", PROBLEM, f"{paths.LAUNCHER} is missing, so users can take no lease", _AGAIN)
        return
    if os.statvfs(paths.LAUNCHER).f_flag & os.ST_NOSUID:
        message = "its file system is mounted nosuid, so it cannot become root"
        yield Finding("launcher", PROBLEM, message, f"Take nosuid off the mount of {paths.HOME}, in /etc/fstab.")
    elif status.st_uid != 0 or stat.S_IMODE(status.st_mode) != 0o4755:
        fix = f"In a user namespace it never is: start gpurun outside that. Otherwise: {_AGAIN}"
        yield Finding("launcher", PROBLEM, f"{paths.LAUNCHER} is not setuid root with mode 4755", fix)
    elif os.geteuid() != 0 and b"\nNoNewPrivs:\t1" in system.read_small_file("/proc/self/status"):
        fix = (
            "Start gpurun outside the sandbox or container that set it. In a systemd unit, remove NoNewPrivileges=, "
            "and what implies it, such as DynamicUser= or SystemCallFilter=."
        )
        yield Finding("launcher", PROBLEM, "this process has no_new_privs, so no setuid program works for it", fix)
    else:
        yield Finding("launcher", OK, f"{paths.LAUNCHER} is setuid root")


def _fence(installed: Manifest, configured: Enforce) -> Iterator[Finding]:
    cgroups.root()
    scope = installed.enforce.scope
    if os.geteuid() == 0:
        found = fence_rules.inspect(0, os.getpid())
    else:
        with closing(RootConnection()) as root:
            found = root.call(root_calls.Inspect(os.getpid()), root_calls.Inspected)
    if not found.standing:
        fix = "sudo gpuctl fence. Then find out why that did not run at boot."
        yield Finding("fence", PROBLEM, "it is down until the next job starts, so anyone can open any GPU", fix)
        return
    you = "you can open only the GPUs that you lease" if found.fenced else "you are exempt, or outside it"
    yield Finding("fence", OK, f"it stands in cgroup {scope}, for uids from {installed.first_user} up; {you}")
    if configured != installed.enforce:
        yield Finding("fence", WARNING, f"[enforce] in {files.MACHINE_FILE} has changed since the install", _AGAIN)
    if not found.can_exempt:
        message = "before Linux 6.1 no cgroup is exempt, so Slurm jobs, and containers that are not root, get no GPU"
        yield Finding("fence", WARNING, message, 'If you use those, leave them outside: scope = "/user.slice"')
    elif scope == "/" and shutil.which("dockerd") and os.path.isdir("/run/systemd/system") and not _docker_has_parent():
        message = "Docker puts containers in system.slice, where those that run as a user get no GPU"
        yield Finding("fence", WARNING, message, 'Set "cgroup-parent": "docker.slice" in /etc/docker/daemon.json.')


def _docker_has_parent() -> bool:
    try:
        return b"cgroup-parent" in system.read_small_file("/etc/docker/daemon.json")
    except OSError:
        return False
