"""The files by which the system starts the fence at boot, and turns the guard on at login."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpurun import paths
from gpurun.config.manifest import Manifest
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.install.root_copy import GUARD

COMMANDS = "/usr/local/bin"
ENVIRONMENT = "/etc/environment"
_UNITS = "/etc/systemd/system"
_NOTE = "# Written by gpuctl install, and removed by gpuctl uninstall.\n"
_FENCE = f"{COMMANDS}/gpuctl fence"


class File(NamedTuple):
    data: bytes = b""
    mode: int = 0o644
    link: str | None = None


def at_boot(installed: Manifest) -> dict[str, File]:
    """The units are for the next boot. Asking systemd to reload could take the GPUs from running containers."""
    if not os.path.isdir("/run/systemd/system"):
        return {"/etc/cron.d/gpurun": _text(f"@reboot root {_FENCE}\n")} if os.path.isdir("/etc/cron.d") else {}
    early = (
        f"DefaultDependencies=no\nRequiresMountsFor={paths.HOME} {paths.ENFORCED_LEDGER} {installed.python}\n"
        "After=local-fs.target\nBefore=sysinit.target"
    )
    found = _unit("gpurun-fence", "Fence around the GPUs", early, ["sysinit.target"])
    names = map(os.path.basename, installed.enforce.exempt)
    if units := [name for name in names if name.endswith((".slice", ".service")) and not set(name) & set("*?[ ")]:
        # The filter knows a cgroup by its id, which it has only once it exists.
        found |= _unit("gpurun-exempt", "Exemptions from the fence around the GPUs", f"After={' '.join(units)}", units)
    return found


def _unit(name: str, description: str, order: str, wanted_by: list[str]) -> dict[str, File]:
    path = f"{_UNITS}/{name}.service"
    text = f"[Unit]\nDescription={description}\n{order}\n\n[Service]\nType=oneshot\nExecStart={_FENCE}\n"
    return {path: _text(text)} | {f"{_UNITS}/{unit}.wants/{name}.service": File(link=path) for unit in wanted_by}


def at_login() -> dict[str, File]:
    return {"/etc/profile.d/gpurun.sh": _text(f'[ -n "${{{GUARD_VARIABLE}-}}" ] || export {GUARD_VARIABLE}={GUARD}\n')}


def environment(guard: bool) -> bytes | None:
    """/etc/environment with or without our line, or None if it needs no change. Through PAM it reaches every shell."""
    ours = f"{GUARD_VARIABLE}={GUARD}".encode()
    with suppress(FileNotFoundError):
        before = Path(ENVIRONMENT).read_bytes()
        after = b"".join(line for line in before.splitlines(keepends=True) if line.strip() != ours)
        if guard and f"{GUARD_VARIABLE}=".encode() not in after:
            after = ours + b"\n" + after  # First, so that it goes as it came whether or not the last line is ended.
        return None if after == before else after
    return None


def _text(text: str) -> File:
    return File(os.fsencode(_NOTE + text))
