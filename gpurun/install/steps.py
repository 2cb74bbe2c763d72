"""Planning the steps of `gpuctl install` and `uninstall`."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpurun import __version__, log, paths
from gpurun.client.mode import open_ledger
from gpurun.config import files, manifest
from gpurun.config.manifest import Manifest
from gpurun.control import auditing
from gpurun.errors import UsageError
from gpurun.install import (
    fence_steps,
    file_steps,
    history_import,
    migration,
    preflight,
    root_copy,
    system_files,
    trust,
    up_to_date,
)
from gpurun.install.plan import Plan, Step
from gpurun.install.system_files import File
from gpurun.install.transaction import missing_folders
from gpurun.ledger import audit, backup

_UID_MIN = re.compile(rb"^[ \t]*UID_MIN[ \t]+([1-9][0-9]{0,8})\b", re.MULTILINE)
_DEFAULT_UID_MIN = 1000


class Choices(NamedTuple):
    """The options of an install. One that is None stays as it was."""

    python: str | None
    fence: bool | None
    guard: bool | None
    force: bool


def plan_install(documents: Mapping[str, str], choices: Choices) -> tuple[Plan, Manifest]:
    """The plan for an install or an upgrade, and its result. It has no steps if all is installed already.

    `documents` are the manual pages and completion scripts, by path.
    """
    _target_real_machine()
    previous = manifest.load()
    fence, guard = choices.fence, choices.guard
    if fence is None:
        fence = previous.fence if previous else True
    if guard is None:
        guard = previous.guard if previous else False
    config = files.load(*files.files_of(files.MACHINE_FILE))
    python = trust.choose_python(choices.python, previous.python if previous else None)
    wanted = Manifest(root_copy.new_folder(), python, fence, guard, config.enforce, _first_user())

    boot_files = system_files.at_boot(wanted) if fence else {}
    preflight.require_installable(wanted, boot_files, config)
    new_files = _files_of(wanted, documents)
    wanted = wanted._replace(files=tuple(new_files), folders=_created_folders(new_files, previous))
    is_same = previous is not None and wanted._replace(release=previous.release) == previous
    if previous and is_same and not choices.force and up_to_date.is_installed(previous, _files_of(previous, documents)):
        return Plan([], [], _described(previous), lambda: None), previous

    steps = _steps_before_fence(wanted, previous, new_files)
    warnings = []
    if fence:
        if not os.path.exists(paths.LAUNCHER):
            ledger_migration = migration.ToEnforced()
            steps.append(Step(ledger_migration.description(), ledger_migration.apply))
            warnings += ledger_migration.warnings()
        steps += history_import.steps() + fence_steps.add(wanted, previous)
        warnings += preflight.fence_warnings(config, starts_at_boot=bool(boot_files))
    return Plan(steps, warnings, _described(wanted), partial(_delete_old_releases, wanted, previous)), wanted


def _files_of(installed: Manifest, documents: Mapping[str, str]) -> dict[str, File]:
    """The files of an installation that are outside gpurun's own folder."""
    found = {path: File(text.encode()) for path, text in documents.items()} | system_files.commands(installed)
    if installed.fence:
        found |= system_files.at_boot(installed)
    if installed.guard:
        found |= system_files.at_login()
    return found


def _described(installed: Manifest) -> str:
    mode = "enforced" if installed.fence else "cooperative"
    return f"gpurun {__version__} in {mode} mode, {'with' if installed.guard else 'without'} the guard"


def record(action: str, plan: Plan, reason: str) -> None:
    """Add an install or an uninstall to the audit trail in root's ledger, which gpuctl audit reads in both modes."""
    auditing.record(open_ledger(paths.ENFORCED_LEDGER, lenient=True), action, plan.subject, reason)


def plan_uninstall() -> Plan:
    """The plan that undoes the install."""
    _target_real_machine()
    installed = manifest.load()
    if installed is None:
        raise UsageError("gpuctl install has not been run here, so there is nothing to undo.")
    steps = []
    if installed.fence:
        steps += fence_steps.remove(installed)
    steps += file_steps.remove(installed.files)
    steps += file_steps.edit_environment(guard=False)
    # The rest of the folder is deleted in the clean-up, because that cannot be undone.
    steps.append(Step(f"remove {paths.HOME}", lambda changes: changes.remove(paths.MANIFEST)))
    if not installed.fence and os.path.isdir(files.DEFAULT_LEDGER):
        # Cooperative jobs may be running from root's copy too.
        preflight.require_no_jobs(open_ledger(files.ledger_path(), lenient=True))

    keep_ledger = history_import.has_own_history() or _has_audit_of_queue()
    if keep_ledger:
        fate = "is kept, so that gpuctl history, report and audit still show what is in it. You may delete it."
    else:
        fate = "is deleted, because no job has ended in it. Its audit trail of the installs remains in syslog."
    return Plan(
        steps,
        [f"{paths.ENFORCED_LEDGER} {fate}"],
        "gpurun for all users",
        partial(_delete_installation, installed, keep_ledger),
    )


def _target_real_machine() -> None:
    """Refuse to run in a sandbox, and unset the variables that would move the ledger or the policy."""
    if "GPURUN_SANDBOX" in os.environ:
        raise UsageError(
            "this would change the real machine, and not the sandbox.\nLeave the sandbox first, with exit."
        )
    for name in ("GPURUN_STATE_DIR", "GPURUN_CONFIG"):
        os.environ.pop(name, None)


def _first_user() -> int:
    """The lowest uid of an ordinary user. Lower ones belong to system accounts."""
    for path in ("/etc/login.defs", "/usr/etc/login.defs"):
        with log.on_failure(f"cannot read {path}", OSError), suppress(FileNotFoundError):
            if match := _UID_MIN.search(Path(path).read_bytes()):
                return int(match[1])
    return _DEFAULT_UID_MIN


def _created_folders(new_files: Iterable[str], previous: Manifest | None) -> tuple[str, ...]:
    """The folders that this install will create, and those that earlier ones created. Parents come first."""
    folders = set(previous.folders if previous else ())
    for path in (*new_files, paths.HOME):
        folders.update(missing_folders(os.path.dirname(path)))
    return tuple(sorted(folders))


def _steps_before_fence(wanted: Manifest, previous: Manifest | None, new_files: Mapping[str, File]) -> list[Step]:
    """The steps that copy gpurun, remove what is no longer wanted, and write the manifest and the other files."""
    description = f"copy gpurun to {wanted.release}, to be run by {wanted.python}"
    steps = [Step(description, partial(root_copy.copy, installed=wanted))]
    interim = wanted
    if previous and previous.fence:
        if wanted.fence:  # The fence's settings in the manifest must not change until the fence does.
            interim = wanted._replace(enforce=previous.enforce)
        else:
            steps += fence_steps.remove(previous)
    old_files = previous.files if previous else ()
    steps += file_steps.remove(path for path in old_files if path not in new_files)
    # The manifest is written early, so that an install that is killed can still be uninstalled.
    steps.append(Step(f"write {paths.MANIFEST}", partial(root_copy.write_manifest, installed=interim)))
    if wanted.guard:
        steps.append(Step(f"build the guard, {root_copy.GUARD}", partial(root_copy.build_guard, installed=wanted)))
    steps += file_steps.write(new_files, old_files)
    steps += file_steps.edit_environment(guard=wanted.guard)
    return steps


def _has_audit_of_queue() -> bool:
    """Whether root's audit trail has more than installs."""
    if not os.path.isdir(paths.ENFORCED_LEDGER):
        return False
    entries = audit.read([open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder], since=0)
    return any(entry.action != "install" for entry in entries)


def _delete_old_releases(wanted: Manifest, previous: Manifest | None) -> None:
    """Delete root's older copies, unless there are jobs, which may still import from any of them.

    The previous copy is always kept, because a `gpuctl top` may be running from it.
    """
    keep = [wanted.release]
    if previous:
        keep.append(previous.release)
        has_ledger = wanted.fence or os.path.isdir(files.DEFAULT_LEDGER)
        if has_ledger and open_ledger(files.ledger_path(), lenient=True).scan().live:
            return
    for path in Path(root_copy.RELEASES).iterdir():
        if str(path) not in keep:
            shutil.rmtree(path)


def _delete_installation(installed: Manifest, keep_ledger: bool) -> None:
    shutil.rmtree(paths.HOME)
    if not keep_ledger:
        shutil.rmtree(paths.ENFORCED_LEDGER, ignore_errors=True)
    # No GPU is held now, and a ledger that is kept has the last job id too.
    Path(backup.path_beside(paths.ENFORCED_LEDGER)).unlink(missing_ok=True)
    for folder in reversed(installed.folders):
        with suppress(OSError):  # Other software may have put its files there since.
            os.rmdir(folder)
