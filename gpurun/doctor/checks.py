"""What is wrong here, and how to mend it."""

import glob
import os
import resource
import stat
from collections.abc import Iterator, Sequence
from configparser import ConfigParser
from configparser import Error as BadIni
from contextlib import suppress
from itertools import combinations

from gpurun.client.mode import open_machine
from gpurun.config import files, schema
from gpurun.doctor import gpu_checks, guard_checks, install_checks
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.driver import devices, masks
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.errors import GpurunError
from gpurun.host import processes, system, users
from gpurun.install import guard_files
from gpurun.ledger import locks
from gpurun.model.gpu import Gpu
from gpurun.model.settings import Policy
from gpurun.model.ticket import ORPHANED
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.text import counted, printable
from gpurun.units import MIB, format_size

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse")
_LOGIND = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")


def examine() -> Iterator[Finding]:
    config = files.Config()
    try:
        config = files.machine()
    except GpurunError as error:
        yield failure("config", error)
    installation = list(install_checks.examine(config.enforce))
    yield from installation
    if any(each.level == PROBLEM and each.check in ("launcher", "fence") for each in installation):
        return  # All the rest goes through those.
    gpus: Sequence[Gpu] = ()
    try:
        machine = open_machine(lenient=True)
        yield from _ledger(machine)
    except GpurunError as error:
        yield failure("ledger", error)
    else:
        try:
            reading = read_once(machine)
        except GpurunError as error:
            yield failure("driver", error)
        else:
            snapshot = machine.snapshot(reading)
            gpus = snapshot.gpus
            yield Finding(
                "driver", OK, f"version {reading.driver}, CUDA {reading.cuda}, {counted(len(gpus), 'device')}"
            )
            if not reading.has_health:
                message = "root runs gpurun 0.1.0, which ignores the GPUs' health, config.d and --prefer"
                yield Finding("install", WARNING, message, 'To upgrade it: sudo "$(command -v gpuctl)" install')
            yield from gpu_checks.examine(snapshot)
            if (guard := os.environ.get(GUARD_VARIABLE, "")).endswith(guard_files.LIBRARY):
                yield guard_checks.examine(guard)
            for ticket in snapshot.tickets.values():
                if ticket.state == ORPHANED:
                    message = f"job {ticket.id} has lost its keeper, so it has no time limit"
                    yield Finding(
                        "jobs", WARNING, message, f"It ends with its processes, or by: gpuctl cancel {ticket.id}"
                    )
        yield from _config_files(machine)
        yield from _policy(machine.policy, gpus)
    yield from _surroundings(gpus)


def _ledger(machine: Machine) -> Iterator[Finding]:
    folder = machine.folder
    status, space = os.fstat(folder.fd), os.fstatvfs(folder.fd)
    if folder.writes_for(os.geteuid()):
        with locks.mutex(folder), folder.explained("write to"):
            name = folder.own_name("probe")
            folder.write(name, b"\n")
            folder.remove(name)
    yield Finding("ledger", OK, f"{folder.path} is usable, and belongs to {users.name_of(status.st_uid)}")
    if stat.S_IMODE(status.st_mode) & 0o1777 != 0o1777 and not folder.root_only:
        effect = "anyone can delete anyone's ticket" if status.st_mode & 0o2 else "not every user can join the queue"
        message = f"its mode is {stat.S_IMODE(status.st_mode):04o}, so {effect}"
        yield Finding("ledger", WARNING, message, f"chmod 1777 {folder.path}")
    if (free := space.f_bavail * space.f_frsize) < 50 * MIB:
        yield Finding(
            "ledger",
            WARNING,
            f"only {format_size(free)} is free there",
            "Free some space: jobs cannot start on a full disk.",
        )
    mount = system.mount_of(os.path.realpath(folder.path))
    if mount and mount.kind.startswith(_NETWORK_FILE_SYSTEMS):
        message = f"it is on a network file system ({mount.kind})"
        yield Finding("ledger", WARNING, message, "Each machine needs a ledger of its own: use a local folder.")
    if folder.root_only and (ignored := [name for name in ("GPURUN_STATE_DIR", "GPURUN_CONFIG") if name in os.environ]):
        yield Finding("ledger", WARNING, f"enforced mode ignores {' and '.join(ignored)}", f"unset {' '.join(ignored)}")
    if not folder.root_only and folder.path != files.DEFAULT_LEDGER and "GPURUN_SANDBOX" not in os.environ:
        fix = "Set it to the same folder for every user, or unset it."
        yield Finding("ledger", WARNING, "GPURUN_STATE_DIR moves it, so users without that have another queue", fix)


def _config_files(machine: Machine) -> Iterator[Finding]:
    config, used = machine.config, files.policy_files(machine.folder.path, files.chosen_path())
    if config.paths == used:
        where = f"the policy is in {', '.join(used)}" if used else "there is no policy file, so the defaults hold"
        yield Finding("config", OK, where)
    in_ledger = os.path.join(machine.folder.path, "config.toml")
    elsewhere = files.chosen_path() or (files.MACHINE_FILE if os.path.lexists(files.MACHINE_FILE) else None)
    for path in (in_ledger, *sorted(glob.glob(f"{glob.escape(files.drop_in_folder(in_ledger))}/*.toml"))):
        if os.path.lexists(path) and path not in used:
            fix = "It must belong to root or to the ledger's owner, and not be a link."
            if elsewhere:
                fix = f"Move its settings to {elsewhere}."
            yield Finding("config", WARNING, f"{path} is ignored", fix)
    if used and os.path.basename(os.path.dirname(used[0])) != "config.d" and config.paths == used:
        main = files.load(used[0])
        keys = {*main.sources, *(f"defaults.{key.replace('-', '_')}" for key in main.defaults.get(used[0], ()))}
        if newer := [key for key in schema.NEWER_KEYS if key in keys]:
            message = f"{used[0]} sets {', '.join(newer)}, so users who still have gpurun 0.1.0 cannot run jobs"
            fix = f"Move that to a file such as {files.drop_in_folder(used[0])}/site.toml, which 0.1.0 does not read."
            yield Finding("config", WARNING, message, fix)


def _policy(policy: Policy, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if gpus and (absent := [word for word in policy.ignore_health if not devices.named([word], gpus, strict=False)]):
        message = f"ignore_health names GPU {','.join(absent)}, which is not here"
        yield Finding("config", WARNING, message, "Use the indices or UUIDs of gpuctl status --json.")
    for pool in policy.pools if gpus else ():
        if absent := [word for word in pool.gpus if not devices.named([word], gpus, strict=False)]:
            message = f"pool {pool.name} names GPU {','.join(absent)}, which is not here"
            yield Finding("config", WARNING, message, "Use the indices or UUIDs of gpuctl status --json.")
    for one, other in combinations(policy.pools, 2):
        inside = devices.named(other.gpus, gpus, strict=False)
        if both := [gpu for gpu in devices.named(one.gpus, gpus, strict=False) if gpu in inside]:
            message = f"GPU {devices.labels(both)} is in pools {one.name} and {other.name}, so either gives access"
            yield Finding("config", WARNING, message, "Unless you mean that, list each GPU in one pool.")
    for one, other in combinations([pool for pool in policy.pools if pool.default and pool.allow is None], 2):
        yield Finding(
            "config", WARNING, f"pools {one.name} and {other.name} are both everyone's default", "Keep one default."
        )
    named = (
        *policy.high_priority,
        *policy.operators,
        *dict(policy.shares),
        *(n for p in policy.pools for n in p.allow or ()),
    )
    if unknown := sorted({printable(name) for name in named if not users.exists(name)}):
        message = f"the policy names {', '.join(unknown)}, unknown on this machine"
        yield Finding("config", WARNING, message, "Check the spelling. A group is written @name.")


def _surroundings(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None and "GPURUN_JOB" not in os.environ:
        shown = devices.labels(masks.masked(mask, gpus))
        message = f"CUDA_VISIBLE_DEVICES={printable(mask)} " + (
            f"confines you to GPU {shown}" if shown else "hides every GPU"
        )
        yield Finding(
            "mask", WARNING, message, "Unless you mean that: unset CUDA_VISIBLE_DEVICES, in your profile too."
        )
    if system.hides_other_users():
        message = "/proc hides other users, so their unmanaged work has no name and their jobs are known by locks alone"
        yield Finding(
            "hidepid",
            WARNING,
            message,
            "It is safe as it is. For names, add the users to the group in /proc's gid= option.",
        )
    if resource.getrlimit(processes.RLIMIT_LOCKS)[1] != resource.RLIM_INFINITY:
        message = (
            "a hard limit on file locks keeps jobs from being marked, so a worker that leaves its job may be missed"
        )
        yield Finding("limits", WARNING, message, "Linux ignores that limit: remove `locks` from limits.conf.")
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))) or "container" in os.environ:
        mount = system.mount_of(os.path.realpath(files.ledger_path()))
        if mount is None or mount.point == "/":
            message = "this is a container with a ledger of its own, so it and the host do not see each other's queues"
            yield Finding(
                "container", WARNING, message, f"Start it with: -v {files.DEFAULT_LEDGER}:{files.DEFAULT_LEDGER}"
            )
        else:
            yield Finding("container", OK, "this is a container, and the ledger is mounted from outside")
    if os.geteuid() != 0 and kills_user_processes(_LOGIND):
        message = "logind has KillUserProcesses=yes, so detached jobs die when you log out"
        fix = "loginctl enable-linger, then start them as: systemd-run --user --scope gpurun -d ..."
        yield Finding("logout", WARNING, message, fix)


def kills_user_processes(folders: Sequence[str]) -> bool:
    """`folders` go from the weakest to the strongest, as systemd reads them."""
    main = [path for folder in folders if os.path.exists(path := f"{folder}/logind.conf")][-1:]
    extra = {os.path.basename(path): path for folder in folders for path in glob.glob(f"{folder}/logind.conf.d/*.conf")}
    settings = ConfigParser(strict=False, interpolation=None)
    for path in (*main, *(extra[name] for name in sorted(extra))):
        with suppress(BadIni, UnicodeDecodeError):
            settings.read(path)
    return settings.get("Login", "KillUserProcesses", fallback="no").lower() in ("yes", "true", "on", "1")
