"""What `gpuctl install` and `uninstall` do: checked first, then shown, then carried out as one."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpurun import codec, paths
from gpurun.client.mode import open_ledger
from gpurun.config import files, manifest
from gpurun.config.manifest import Manifest
from gpurun.driver import devices, recording
from gpurun.enforced import fence, fence_rules, job_cgroups
from gpurun.enforced.fence import Fence
from gpurun.errors import GpurunError, UsageError
from gpurun.host import cgroups
from gpurun.install import migration, root_copy, system_files, trust
from gpurun.install.system_files import File
from gpurun.install.transaction import Transaction, missing_folders, transaction
from gpurun.ledger import history, locks
from gpurun.native import compiler
from gpurun.state.machine import Machine
from gpurun.text import counted, printable

_REPLACED = f"{paths.HOME}/replaced"  # What was at our paths before, by its full path.


class Step(NamedTuple):
    text: str
    do: Callable[[Transaction], object]


class Plan(NamedTuple):
    steps: list[Step]
    warnings: list[str]
    afterwards: Callable[[], None]  # Clearing up, which cannot be undone, and whose failure harms nothing.

    def carry_out(self) -> None:
        with transaction() as changes:
            for step in self.steps:
                step.do(changes)
        with suppress(OSError, GpurunError):
            self.afterwards()


def install(documents: Mapping[str, str], python: str | None, with_fence: bool | None, guard: bool | None) -> Plan:
    """`documents` are the manual pages and completions, by path. Choices that are None stay as they were."""
    before = _installed()
    with_fence = (before is None or before.fence) if with_fence is None else with_fence
    guard = bool(before and before.guard) if guard is None else guard
    config = files.load(*files.files_of(files.MACHINE_FILE))
    enforce = config.enforce
    python = trust.choose_python(python, before.python if before else None)
    wanted = Manifest(root_copy.new_folder(), python, with_fence, guard, enforce, _first_user())
    outside = {path: File(text.encode()) for path, text in documents.items()}
    for name in ("gpurun", "gpuctl"):
        outside[f"{system_files.COMMANDS}/{name}"] = File(root_copy.script(wanted, "gpurun.cli.entry", name), 0o755)
    boot = system_files.at_boot(wanted) if with_fence else {}
    outside |= boot | (system_files.at_login() if guard else {})
    _check(wanted, boot)
    made = {folder for path in (*outside, paths.HOME) for folder in missing_folders(os.path.dirname(path))}
    wanted = wanted._replace(files=tuple(outside), folders=tuple(sorted(made.union(before.folders if before else ()))))

    steps = [Step(f"copy gpurun to {wanted.release}, to be run by {python}", partial(root_copy.copy, installed=wanted))]
    if before and before.fence and not with_fence:
        steps += _unfencing(before)
    steps += _restoring(path for path in (before.files if before else ()) if path not in outside)
    # Early, so that an install that is killed can be undone. The fence's own settings change when the fence does.
    for_now = wanted._replace(enforce=before.enforce) if before and before.fence and with_fence else wanted
    steps.append(Step(f"write {paths.MANIFEST}", lambda changes: _record(changes, for_now)))
    if guard:
        steps.append(Step(f"build the guard, {root_copy.GUARD}", partial(root_copy.put_guard, installed=wanted)))
    for path, file in outside.items():
        foreign = os.path.lexists(path) and not (before and path in before.files)
        text = f"replace {path}, which uninstall will put back" if foreign else f"write {path}"
        steps.append(Step(text, partial(_put, path, file, foreign)))
    steps += _environment(guard)
    warnings = []
    if with_fence:
        if not os.path.exists(paths.LAUNCHER):
            carried = migration.Handover()
            steps.append(Step(carried.description(), carried.carry_out))
            warnings = carried.warnings()
        steps += [
            Step(f"build {paths.LAUNCHER}, setuid root", partial(root_copy.put_launcher, installed=wanted)),
            Step(
                f"fence the GPUs for uids from {wanted.first_user} up, in cgroup {enforce.scope}",
                partial(_fence, wanted, before),
            ),
        ]
        warnings += _warnings(bool(boot)) + _display_warnings(config)
    return Plan(steps, warnings, lambda: _drop_old_releases(wanted, before))


def uninstall() -> Plan:
    if (before := _installed()) is None:
        raise UsageError("gpuctl install has not been run here, so there is nothing to undo.")
    steps = [*(_unfencing(before) if before.fence else ()), *_restoring(before.files), *_environment(False)]
    steps.append(Step(f"remove {paths.HOME}", lambda changes: changes.remove(paths.MANIFEST)))
    if not before.fence and os.path.isdir(files.DEFAULT_LEDGER):
        _require_no_jobs(open_ledger(files.ledger_path(), lenient=True))  # They may be running the copy that goes.
    keep = os.path.isdir(paths.ENFORCED_LEDGER) and bool(
        history.files(open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder)
    )

    def clear_away() -> None:
        shutil.rmtree(paths.HOME)
        if not keep:
            shutil.rmtree(paths.ENFORCED_LEDGER, ignore_errors=True)
        for folder in reversed(before.folders):
            with suppress(OSError):
                os.rmdir(folder)

    kept = f"{paths.ENFORCED_LEDGER} stays, so that gpuctl history and report still show its jobs. You may delete it."
    return Plan(steps, [kept] * keep, clear_away)


def raise_fence() -> None:
    require_root()
    if not (installed := manifest.required()).fence or not paths.is_enforced():
        raise UsageError("gpurun was installed without the fence.\nTo add it: sudo gpuctl install --fence")
    with job_cgroups.explained("put up the fence"):
        _erect(installed, Fence.find(installed.enforce.scope))


def require_root() -> None:
    if os.geteuid() != 0:
        again = shlex.join([os.path.abspath(sys.argv[0]), *sys.argv[1:]])  # sudo has a PATH of its own.
        raise UsageError(f"only root can do that.\nTry: sudo {printable(again)}")


def _installed() -> Manifest | None:
    if "GPURUN_SANDBOX" in os.environ:
        raise UsageError(
            "this would change the real machine, and not the sandbox.\nLeave the sandbox first, with exit."
        )
    for name in ("GPURUN_STATE_DIR", "GPURUN_CONFIG"):
        os.environ.pop(name, None)
    return manifest.load()


def _first_user() -> int:
    for path in ("/etc/login.defs", "/usr/etc/login.defs"):
        with suppress(OSError):
            if found := re.search(rb"^[ \t]*UID_MIN[ \t]+([1-9][0-9]{0,8})\b", Path(path).read_bytes(), re.MULTILINE):
                return int(found[1])
    return 1000


def _check(wanted: Manifest, boot: Mapping[str, File]) -> None:
    trust.require_safe([root_copy.RELEASES, system_files.COMMANDS, *map(os.path.dirname, boot)])
    if wanted.fence or wanted.guard:
        compiler.find("gpuctl install")
    if not wanted.fence:
        return
    trust.require_safe([paths.ENFORCED_LEDGER, files.MACHINE_FILE, *files.drop_ins(files.MACHINE_FILE)])
    there = os.path.dirname(next(iter(missing_folders(paths.HOME)), paths.LAUNCHER))
    if os.statvfs(there).f_flag & os.ST_NOSUID:
        raise GpurunError(
            f"{there} is mounted nosuid, so the launcher could not become root.\n"
            "Take nosuid off that mount, in /etc/fstab."
        )
    scope = wanted.enforce.scope
    if not os.path.isdir(cgroups.folder(scope)):
        raise UsageError(
            f"[enforce] scope is {scope}, but there is no {cgroups.folder(scope)}.\nCorrect it in {files.MACHINE_FILE}."
        )
    if cgroups.sealed(scope) != scope:
        raise UsageError(f"[enforce] scope is {scope}, which is delegated to a user.\nChoose a cgroup above it.")


def _warnings(returns_at_boot: bool) -> list[str]:
    blind = (
        "Without a lease, nvidia-smi and nvcc -arch=native will see no GPU. Users can look with gpuctl status or "
        "gpuctl top, and compile with gpurun -s nvcc -arch=native, or name the architecture, as in -arch=sm_90."
    )
    unhooked = "There is neither systemd nor /etc/cron.d here. Have your init system run `gpuctl fence` at boot."
    return [blind] + [unhooked] * (not returns_at_boot)


def _display_warnings(config: files.Config) -> list[str]:
    reading = recording.record(config.policy.driver_timeout).reading  # The driver need not be loaded yet.
    displays = [gpu for gpu in reading.gpus if gpu.display] if reading else []
    if not displays:
        return []
    return [
        f"WARNING: GPU {devices.labels(displays)} drives a display. A desktop session opens the GPU as its user, so "
        "the fence will break graphical logins, and new windows in a session that is open. Move the display to "
        "another adapter first, or use --no-fence."
    ]


def _record(changes: Transaction, installed: Manifest) -> None:
    changes.write(paths.MANIFEST, codec.stored(installed, manifest.VERSION))


def _put(path: str, file: File, foreign: bool, changes: Transaction) -> None:
    if foreign:
        changes.copy(_REPLACED + path, path)
    if file.link:
        changes.link(path, file.link)
    else:
        changes.write(path, file.data, file.mode)


def _restoring(paths: Iterable[str]) -> Iterator[Step]:
    def put_back(path: str, changes: Transaction) -> None:
        changes.copy(path, _REPLACED + path)
        changes.remove(_REPLACED + path)

    for path in paths:
        if os.path.lexists(_REPLACED + path):
            yield Step(f"put back the {path} that was there before", partial(put_back, path))
        else:
            yield Step(f"remove {path}", partial(Transaction.remove, path=path))


def _environment(guard: bool) -> Iterator[Step]:
    if (text := system_files.environment(guard)) is not None:
        path = os.path.realpath(system_files.ENVIRONMENT)
        write = partial(Transaction.write, path=path, data=text, mode=os.stat(path).st_mode & 0o777)
        yield Step(f"{'add the guard to' if guard else 'take the guard out of'} {system_files.ENVIRONMENT}", write)


def _erect(installed: Manifest, old: Fence | None) -> None:
    machine = open_ledger(paths.ENFORCED_LEDGER, lenient=True)
    with locks.mutex(machine.folder) as mutex:
        fence_rules.attach(mutex, machine, installed, old)


def _fence(wanted: Manifest, before: Manifest | None, changes: Transaction) -> None:
    """The new filter shares the old one's rules, and stands before keepers are told of it, so jobs notice nothing."""
    scope = wanted.enforce.scope
    old = Fence.find(before.enforce.scope) if before and before.fence else None
    moved_from = before.enforce.scope if before and before.enforce.scope != scope else None
    if moved_from or not old:
        changes.on_failure(lambda: fence.take_down(scope))
    if before and old:
        changes.on_failure(lambda: _erect(before, old))
    try:
        _erect(wanted, old or Fence.find(scope))
    except OSError as error:
        raise GpurunError(
            f"the kernel refuses the device filter: {error.strerror}.\n"
            "It takes Linux 5.3 or later with CONFIG_CGROUP_BPF, and a root outside any container. Or use --no-fence."
        ) from None
    _record(changes, wanted)
    if moved_from:
        fence.take_down(moved_from)


def _unfencing(before: Manifest) -> list[Step]:
    machine, scope = open_ledger(paths.ENFORCED_LEDGER, lenient=True), before.enforce.scope
    _require_no_jobs(machine)

    def close_queue(changes: Transaction) -> None:
        changes.remove(paths.LAUNCHER)
        _require_no_jobs(machine)  # One may have come since we looked.

    def take_down(changes: Transaction) -> None:
        if old := Fence.find(scope):
            changes.on_failure(lambda: _erect(before, old))
        fence.take_down(scope)
        job_cgroups.remove_all(scope)

    return [
        Step(f"remove {paths.LAUNCHER}", close_queue),
        Step(f"take down the fence in cgroup {scope}", take_down),
        Step("drop the drains and reservations of enforced mode", partial(migration.hand_back, machine)),
    ]


def _require_no_jobs(machine: Machine) -> None:
    if live := machine.scan().live:
        raise UsageError(
            f"the queue has {counted(len(live), 'job')}, which would lose track of their GPUs.\n"
            f"Let them end, or end them: gpuctl cancel {' '.join(map(str, list(live)[:20]))}"
        )


def _drop_old_releases(wanted: Manifest, before: Manifest | None) -> None:
    """Any job in the queue may still import from any of them, and `gpuctl top` from the last."""
    if before is not None and (wanted.fence or os.path.isdir(files.DEFAULT_LEDGER)):
        _require_no_jobs(open_ledger(files.ledger_path(), lenient=True))
    for path in Path(root_copy.RELEASES).iterdir():
        if str(path) not in (wanted.release, before and before.release):
            shutil.rmtree(path)
