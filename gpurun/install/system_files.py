"""The files that make the system find the commands, attach the fence at boot, and turn the guard on at login."""

import os
from pathlib import Path
from typing import NamedTuple

from gpurun import paths
from gpurun.config.manifest import Manifest
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.install import root_copy

COMMANDS = "/usr/local/bin"
ENVIRONMENT = "/etc/environment"
_UNITS = "/etc/systemd/system"
_NOTE = "# Written by gpuctl install, and removed by gpuctl uninstall.\n"
_FENCE_COMMAND = f"{COMMANDS}/gpuctl fence"
_GUARD_SETTING = f"{GUARD_VARIABLE}={root_copy.GUARD}"


class File(NamedTuple):
    """A file to install, or a symbolic link if `link` is set."""

    data: bytes = b""
    mode: int = 0o644
    link: str | None = None


def commands(installed: Manifest) -> dict[str, File]:
    """The `gpurun` and `gpuctl` commands, which run root's copy."""
    return {
        f"{COMMANDS}/{name}": File(root_copy.script(installed, "gpurun.cli.entry", name), 0o755)
        for name in ("gpurun", "gpuctl")
    }


def at_boot(installed: Manifest) -> dict[str, File]:
    """The systemd units, or else the cron job, that attach the fence at boot. Empty if the machine has neither."""
    if os.path.isdir("/run/systemd/system"):
        return _systemd_units(installed)
    if os.path.isdir("/etc/cron.d"):
        return {"/etc/cron.d/gpurun": _text_file(f"@reboot root {_FENCE_COMMAND}\n")}
    return {}


def _systemd_units(installed: Manifest) -> dict[str, File]:
    """The units for the next boot. systemd is not reloaded, because that can take the GPUs from running containers."""
    early_in_boot = (
        f"DefaultDependencies=no\nRequiresMountsFor={paths.HOME} {paths.ENFORCED_LEDGER} {installed.python}\n"
        "After=local-fs.target\nBefore=sysinit.target"
    )
    units = _service("gpurun-fence", "Fence around the GPUs", early_in_boot, ["sysinit.target"])
    exempt = [name for name in map(os.path.basename, installed.enforce.exempt) if _is_unit_name(name)]
    if exempt:
        # The filter knows a cgroup by its id, and a cgroup has an id only after its unit has started.
        after_exempt = f"After={' '.join(exempt)}"
        units |= _service("gpurun-exempt", "Exemptions from the fence around the GPUs", after_exempt, exempt)
    return units


def _is_unit_name(name: str) -> bool:
    """Whether a cgroup's name is that of one slice or service, and not a pattern."""
    return name.endswith((".slice", ".service")) and set(name).isdisjoint("*?[ ")


def _service(name: str, description: str, ordering: str, wanted_by: list[str]) -> dict[str, File]:
    """A service that runs `gpuctl fence`, and the links that enable it."""
    path = f"{_UNITS}/{name}.service"
    text = f"[Unit]\nDescription={description}\n{ordering}\n\n[Service]\nType=oneshot\nExecStart={_FENCE_COMMAND}\n"
    links = {f"{_UNITS}/{unit}.wants/{name}.service": File(link=path) for unit in wanted_by}
    return {path: _text_file(text)} | links


def at_login() -> dict[str, File]:
    """The profile script that turns the guard on in login shells."""
    return {"/etc/profile.d/gpurun.sh": _text_file(f'[ -n "${{{GUARD_VARIABLE}-}}" ] || export {_GUARD_SETTING}\n')}


def edited_environment(guard: bool) -> bytes | None:
    """/etc/environment with or without the guard's line, or None if it needs no change.

    PAM reads this file, so the setting reaches every kind of shell.
    """
    try:
        original = Path(ENVIRONMENT).read_bytes()
    except FileNotFoundError:
        return None
    guard_line = _GUARD_SETTING.encode()
    edited = b"".join(line for line in original.splitlines(keepends=True) if line.strip() != guard_line)
    if guard and f"{GUARD_VARIABLE}=".encode() not in edited:
        # The line goes first, so that removing it restores the file exactly, even one with no final newline.
        edited = guard_line + b"\n" + edited
    return None if edited == original else edited


def _text_file(text: str) -> File:
    return File(os.fsencode(_NOTE + text))
