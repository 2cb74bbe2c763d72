"""Where the ledger and the configuration are, and reading them."""

import os
import stat
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpurun import paths
from gpurun.driver.numbering import MPS_SERVER
from gpurun.errors import ConfigError
from gpurun.host import users
from gpurun.model.settings import Enforce, Guard, MachineHooks, Policy
from gpurun.text import decoded

DEFAULT_LEDGER = "/var/tmp/gpurun"
MACHINE_FILE = "/etc/gpurun/config.toml"
SIZE_LIMIT = 256 << 10
_MAX_FILES = 100

DEFAULT_POLICY = Policy(ignore_processes=(MPS_SERVER, "gnome-remote-desktop-daemon"))


class Config(NamedTuple):
    """The settings of a config.toml and its drop-in files together."""

    paths: tuple[str, ...] = ()
    policy: Policy = DEFAULT_POLICY
    sources: Mapping[str, str] = {}  # The last file that sets each key, such as "policy.grace".
    defaults: Mapping[str, Mapping[str, Any]] = {}  # Each file's [defaults], by its path.
    guard: Guard = Guard()
    slurm_arguments: tuple[str, ...] = ()
    cpu_slots: bool = False
    enforce: Enforce = Enforce()
    hooks: MachineHooks = MachineHooks()
    ignored_hooks: tuple[str, ...] = ()  # The files whose [hooks] this user does not run, since others can change them.


def ledger_path() -> str:
    """The ledger that this process uses. In enforced mode the environment cannot move it."""
    if paths.is_enforced():
        return paths.ENFORCED_LEDGER
    return os.path.abspath(os.environ.get("GPURUN_STATE_DIR") or DEFAULT_LEDGER)


def other_ledger_path(ledger: str) -> str | None:
    """The other mode's ledger, whose history is shown together with this one's. None for a ledger that was moved."""
    return {DEFAULT_LEDGER: paths.ENFORCED_LEDGER, paths.ENFORCED_LEDGER: DEFAULT_LEDGER}.get(ledger)


def chosen_path() -> str | None:
    """The policy file that GPURUN_CONFIG names, or None. Enforced mode ignores that variable."""
    chosen = os.environ.get("GPURUN_CONFIG")
    return os.path.abspath(chosen) if chosen and not paths.is_enforced() else None


def policy_files(ledger: str, chosen: str | None) -> tuple[str, ...]:
    """The files that hold the machine's settings. Later ones override earlier ones."""
    if chosen:
        return (chosen, *drop_ins(chosen))
    if os.path.lexists(MACHINE_FILE):
        return files_of(MACHINE_FILE)
    path = os.path.join(ledger, "config.toml")
    main = [path] if _is_trusted(path, stat.S_IFREG) else []
    return (*main, *drop_ins(path), *drop_ins(MACHINE_FILE))


def files_of(main: str) -> tuple[str, ...]:
    """`main`, if it exists, and its drop-in files."""
    return (main, *drop_ins(main)) if os.path.lexists(main) else drop_ins(main)


def drop_in_folder(main: str) -> str:
    return os.path.join(os.path.dirname(main), "config.d")


def drop_ins(main: str) -> tuple[str, ...]:
    """The files config.d/*.toml beside `main`, sorted by name."""
    folder = drop_in_folder(main)
    if not os.path.isdir(folder):
        return ()
    anyone_could_create_it = os.stat(os.path.dirname(folder)).st_mode & stat.S_IWOTH
    if anyone_could_create_it and not _is_trusted(folder, stat.S_IFDIR):
        return ()
    try:
        names = os.listdir(folder)
    except OSError:
        return (folder,)  # Loading it reports the error.
    toml_names = [name for name in names if name.endswith(".toml") and not name.startswith(".")]
    return tuple(os.path.join(folder, name) for name in sorted(toml_names))


def _is_trusted(path: str, file_type: int) -> bool:
    """Whether `path` has this type and belongs to root or to its folder's owner.

    Anyone can create a file in the ledger or in /tmp, so other users' files there must not count.
    """
    try:
        status = os.lstat(path)
        folder_owner = os.stat(os.path.dirname(path)).st_uid
    except OSError:  # Usually there is no such file. One that we cannot examine is not trusted either.
        return False
    return stat.S_IFMT(status.st_mode) == file_type and status.st_uid in (0, folder_owner)


def user_path(environment: Mapping[str, str] = os.environ) -> str:
    """The path of this user's own config.toml."""
    return os.path.join(environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "gpurun", "config.toml")


def machine() -> Config:
    """The machine's settings."""
    return load(*policy_files(ledger_path(), chosen_path()))


def personal(environment: Mapping[str, str] = os.environ, directory: str = "") -> Config:
    """This user's own settings. A relative path in the environment starts from `directory`."""
    path = os.path.join(directory, user_path(environment))
    main = [path] if os.path.exists(path) else []
    return load(*main, *drop_ins(path), personal=True)


def load(*file_paths: str, personal: bool = False, partial: bool = False) -> Config:
    """The settings in these files, of which later ones override earlier ones.

    A `personal` file has only defaults. `partial` files are only being checked, and may not be all of a machine's. So
    their pools may lack GPUs, and their owner does not matter.
    """
    if len(file_paths) > _MAX_FILES:
        folder = os.path.dirname(file_paths[-1])
        raise ConfigError(f"{folder} has more than the limit of {_MAX_FILES} files. Merge some.")
    contents = {path: _read(path) for path in file_paths}
    parsed = {path: _parse(path, data) for path, (data, _) in contents.items() if data}
    if not parsed:  # Most machines have no settings, and need not pay for a TOML parser.
        return Config(file_paths)
    from gpurun.config import schema

    tables: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    sources = {}
    with_hooks = [path for path, file in parsed.items() if "hooks" in file]
    ignored_hooks = [path for path in with_hooks if not partial and _is_foreign(path, contents[path][1])]
    for path, file in parsed.items():
        for heading, values in schema.checked(path, file, personal=personal).items():
            if heading == "hooks" and path in ignored_hooks:
                continue
            tables[heading] |= values
            sources[heading] = path
            sources |= {f"{heading}.{key}": path for key in values}
    pools, limits = schema.pools(tables, sources, partial=partial), schema.limits(tables)
    return Config(
        paths=file_paths,
        policy=DEFAULT_POLICY._replace(**tables["policy"], pools=pools, limits=limits),
        sources=sources,
        defaults={path: file["defaults"] for path, file in parsed.items() if "defaults" in file},
        guard=Guard(**tables["guard"]),
        slurm_arguments=tables["slurm"].get("args", ()),
        cpu_slots=tables["batch"].get("cpu_slots", False),
        enforce=Enforce(**tables["enforce"]),
        hooks=MachineHooks(**tables["hooks"]),
        ignored_hooks=tuple(ignored_hooks),
    )


def _is_foreign(path: str, owner: int) -> bool:
    """Whether somebody other than root and this user could have written the file, and so must not choose commands."""
    try:
        return owner not in (0, os.geteuid()) or users.others_can_change(path)
    except OSError:  # It has been removed since it was read.
        return True


def _read(path: str) -> tuple[bytes, int]:
    """A file's contents and owner. Checks are made on the open file, so that it cannot be replaced after them."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if path.startswith(f"{os.path.dirname(MACHINE_FILE)}/") and paths.is_enforced():
                _require_only_root_can_change(path, status)
                _require_only_root_can_change(os.path.dirname(path), os.stat(os.path.dirname(path)))
            if stat.S_ISFIFO(status.st_mode):
                raise ConfigError(f"{path} is a pipe, and every keeper must be able to read the policy. Use a file.")
            data = file.read(SIZE_LIMIT + 1) or b""
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.\nEveryone must be able to read it.") from None
    if len(data) > SIZE_LIMIT:
        raise ConfigError(f"{path} is larger than the limit of {SIZE_LIMIT >> 10} KiB. Is it the right file?")
    return data, status.st_uid


def _require_only_root_can_change(path: str, status: os.stat_result) -> None:
    if status.st_uid != 0 or status.st_mode & 0o022:
        mode = "755" if stat.S_ISDIR(status.st_mode) else "644"
        raise ConfigError(
            f"{path} can be changed by others than root, so it cannot be enforced.\n"
            f"Read it, and then: sudo chown root {path} && sudo chmod {mode} {path}"
        )


def _parse(path: str, data: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(decoded(data, errors="strict"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        hint = 'Sizes, durations and names go in straight quotes, as in grace = "30s".'
        if b"[limits.@" in data:
            hint = 'A group goes in quotes, as in [limits."@students"].'
        raise ConfigError(f"{path} is not valid TOML: {error}.\n{hint}") from None
