"""Checks of the policy files, and of the policy in them."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from gpurun.config import files, schema
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding
from gpurun.driver import devices
from gpurun.host import users
from gpurun.host.ownership import files_named_by, weakness_of
from gpurun.model.gpu import Gpu
from gpurun.model.settings import Policy
from gpurun.state.machine import Machine
from gpurun.text import printable

_ROOTS_FOLDER = files.drop_in_folder(files.MACHINE_FILE)


def examine(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """The findings about the configuration. `gpus` is empty if the driver could not be read."""
    yield from _policy_files(machine)
    policy = machine.policy
    if gpus:
        yield from _missing_gpus("ignore_health", policy.ignore_health, gpus)
        for pool in policy.pools:
            yield from _missing_gpus(f"pool {pool.name}", pool.gpus, gpus)
    yield from _overlapping_pools(policy, gpus)
    yield from examine_settings(machine.config, for_root=machine.folder.root_only)


def examine_settings(config: files.Config, *, for_root: bool) -> Iterator[Finding]:
    """The findings that need neither the ledger nor the driver. With `for_root`, root is to run the hooks."""
    yield from _competing_default_pools(config.policy)
    yield from _unknown_users(config.policy)
    yield from _hooks(config, for_root)


def _hooks(config: files.Config, for_root: bool) -> Iterator[Finding]:
    for path in config.ignored_hooks:
        message = f"[hooks] in {path} is ignored for your jobs, because another user can change that file"
        yield Finding("hooks", WARNING, message, f"Move it to a file that only root can change, in {_ROOTS_FOLDER}.")
    for command in config.hooks.commands:
        try:
            yield from _hook(command, for_root)
        except (FileNotFoundError, NotADirectoryError):
            yield _not_a_program(command[0])
        except OSError as error:
            if not for_root:  # Otherwise root runs it, and may well keep it in a folder that is closed to us.
                message = f"you cannot run the hook {printable(command[0])}: {error.strerror}"
                yield Finding("hooks", PROBLEM, message, "In cooperative mode, every user must be able to run it.")


def _hook(command: Sequence[str], for_root: bool) -> Iterator[Finding]:
    mode = os.stat(command[0]).st_mode
    if not stat.S_ISREG(mode) or not mode & 0o111:
        yield _not_a_program(command[0])
    if for_root:
        for weakness in filter(None, map(weakness_of, files_named_by(command))):
            message = f"root does not run the hook {printable(command[0])}, because {weakness}"
            yield Finding("hooks", PROBLEM, message, "Let only root change it (chown root, chmod go-w).")


def _not_a_program(path: str) -> Finding:
    return Finding("hooks", PROBLEM, f"{printable(path)} is not a program", "Create it, and make it executable.")


def _policy_files(machine: Machine) -> Iterator[Finding]:
    used = files.policy_files(machine.folder.path, files.chosen_path())
    loaded = machine.config.paths == used  # Otherwise a file is invalid, which has been reported already.
    if loaded and used:
        yield Finding("config", OK, f"the policy is in {', '.join(used)}")
    elif loaded:
        yield Finding("config", OK, "there is no policy file, so the defaults apply")
    if loaded and not files.chosen_path():
        yield from _private_files(used)
    yield from _ignored_files(machine.folder.path, used)
    if loaded and used and os.path.basename(os.path.dirname(used[0])) != "config.d":
        yield from keys_unknown_to_first_release(used[0])


def _private_files(used: Sequence[str]) -> Iterator[Finding]:
    """Root can read a file that keeps every other user from running a job."""
    for path in sorted({*used, *map(os.path.dirname, used)}):
        if not os.stat(path).st_mode & stat.S_IROTH:
            message = f"not every user can read {path}, and those who cannot are refused"
            yield Finding("config", WARNING, message, f"chmod a+rX {path}")


def _ignored_files(ledger: str, used: Sequence[str]) -> Iterator[Finding]:
    """Warnings about policy files in the ledger's folder that gpurun does not read."""
    if chosen := files.chosen_path():
        fix = f"Move its settings to {chosen}."
    elif os.path.lexists(files.MACHINE_FILE):
        fix = f"Move its settings to {files.MACHINE_FILE}."
    else:
        fix = "It must belong to root or to the ledger's owner, and not be a link."
    main_file = os.path.join(ledger, "config.toml")
    drop_ins = sorted(glob.glob(f"{glob.escape(files.drop_in_folder(main_file))}/*.toml"))
    for path in (main_file, *drop_ins):
        if os.path.lexists(path) and path not in used:
            yield Finding("config", WARNING, f"{path} is ignored", fix)


def keys_unknown_to_first_release(main_file: str) -> Iterator[Finding]:
    config = files.load(main_file, partial=True)
    keys = set(config.sources)
    keys.update(f"defaults.{key.replace('-', '_')}" for key in config.defaults.get(main_file, ()))
    newer = [key for key in schema.NEWER_KEYS if key in keys]
    newer += [f"[{table}]" for table in schema.NEWER_TABLES if any(key.partition(".")[0] == table for key in keys)]
    if newer:
        message = f"{main_file} sets {', '.join(newer)}, so users who still have gpurun 0.1.0 cannot run jobs"
        fix = f"Move that to a file such as {files.drop_in_folder(main_file)}/site.toml, which 0.1.0 does not read."
        yield Finding("config", WARNING, message, fix)


def _missing_gpus(setting: str, names: Iterable[str], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    missing = [name for name in names if not devices.named([name], gpus, strict=False)]
    if missing:
        message = f"{setting} names GPU {','.join(missing)}, which this machine does not have"
        yield Finding("config", WARNING, message, "Use the indices or UUIDs that gpuctl status --json shows.")


def _overlapping_pools(policy: Policy, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for first, second in combinations(policy.pools, 2):
        in_second = devices.named(second.gpus, gpus, strict=False)
        in_both = [gpu for gpu in devices.named(first.gpus, gpus, strict=False) if gpu in in_second]
        if in_both:
            labels = devices.labels(in_both)
            message = f"GPU {labels} is in pools {first.name} and {second.name}, so either pool gives access to it"
            yield Finding("config", WARNING, message, "Unless you intend that, list each GPU in only one pool.")


def _competing_default_pools(policy: Policy) -> Iterator[Finding]:
    open_defaults = [pool for pool in policy.pools if pool.default and pool.allow is None]
    for first, second in combinations(open_defaults, 2):
        message = f"pools {first.name} and {second.name} are both the default for everyone"
        yield Finding("config", WARNING, message, "Set default = true in only one of them.")


def _unknown_users(policy: Policy) -> Iterator[Finding]:
    unknown = sorted({printable(name) for name in policy.names if not users.exists(name)})
    if unknown:
        message = f"the policy names users or groups that this machine does not have: {', '.join(unknown)}"
        yield Finding("config", WARNING, message, "Check the spelling. A group is written @name.")
