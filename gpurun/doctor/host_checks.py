"""Checks of the caller's environment and limits, and of the system's settings."""

import configparser
import glob
import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpurun.config import files
from gpurun.doctor.findings import OK, WARNING, Finding
from gpurun.driver import devices, masks
from gpurun.driver.variables import MASK
from gpurun.host import processes, system
from gpurun.model.gpu import Gpu
from gpurun.text import printable

_CONTAINER_MARKERS = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
_LOGIND_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")


def examine(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """The findings about this process and this system."""
    if MASK in os.environ and "GPURUN_JOB" not in os.environ:
        yield _inherited_mask(os.environ[MASK], gpus)
    if system.hides_other_users():
        message = (
            "/proc hides other users' processes, so gpurun cannot name their unmanaged processes, and follows their "
            "jobs only by file locks"
        )
        fix = "This is safe. To see the names, add the users to the group in the gid= mount option of /proc."
        yield Finding("hidepid", WARNING, message, fix)
    _, hard_limit = resource.getrlimit(processes.RLIMIT_LOCKS)
    if hard_limit != resource.RLIM_INFINITY:
        message = "a hard limit on file locks stops gpurun from marking jobs, so it may miss their background processes"
        yield Finding("limits", WARNING, message, "Linux ignores that limit: remove `locks` from limits.conf.")
    if "container" in os.environ or any(os.path.exists(path) for path in _CONTAINER_MARKERS):
        yield _container_ledger()
    if os.geteuid() != 0 and kills_user_processes(_LOGIND_FOLDERS):
        message = "logind has KillUserProcesses=yes, so detached jobs die when you log out"
        fix = "Run loginctl enable-linger, and then start them as: systemd-run --user --scope gpurun -d ..."
        yield Finding("logout", WARNING, message, fix)


def _inherited_mask(mask: str, gpus: Sequence[Gpu]) -> Finding:
    visible = devices.labels(masks.masked(mask, gpus))
    effect = f"limits you to GPU {visible}" if visible else "hides every GPU"
    fix = f"Unless you intend that, run unset {MASK}, and remove it from your shell's profile."
    return Finding("mask", WARNING, f"{MASK}={printable(mask)} {effect}", fix)


def _container_ledger() -> Finding:
    mount = system.mount_of(os.path.realpath(files.ledger_path()))
    if mount is not None and mount.point != "/":
        return Finding("container", OK, "this is a container, and the ledger is mounted from outside")
    message = "this container has a ledger of its own, so it does not share the host's queue"
    fix = f"Start the container with: -v {files.DEFAULT_LEDGER}:{files.DEFAULT_LEDGER}"
    return Finding("container", WARNING, message, fix)


def kills_user_processes(folders: Sequence[str]) -> bool:
    """Whether logind kills a user's processes at logout. Later `folders` override earlier ones."""
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    for path in _logind_files(folders):
        with suppress(configparser.Error, UnicodeDecodeError):  # systemd accepts some files that configparser does not.
            settings.read(path)
    return settings.get("Login", "KillUserProcesses", fallback="no").lower() in ("yes", "true", "on", "1")


def _logind_files(folders: Sequence[str]) -> list[str]:
    """The files that logind reads, in order: the last main file, and then the drop-in files by name."""
    main_file = []
    drop_ins = {}
    for folder in folders:
        if os.path.exists(f"{folder}/logind.conf"):
            main_file = [f"{folder}/logind.conf"]
        for path in glob.glob(f"{folder}/logind.conf.d/*.conf"):
            drop_ins[os.path.basename(path)] = path
    return main_file + [drop_ins[name] for name in sorted(drop_ins)]
