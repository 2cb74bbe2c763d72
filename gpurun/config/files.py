"""Where the ledger and the configuration are, and reading them."""

import os
import stat
import sys
from typing import Any, NamedTuple

from gpurun import places
from gpurun.errors import ConfigError
from gpurun.model.settings import Enforce, Guard, Policy
from gpurun.text import decoded

DEFAULT_LEDGER = "/var/tmp/gpurun"
MACHINE_FILE = "/etc/gpurun/config.toml"
SIZE_LIMIT = 256 << 10


class Config(NamedTuple):
    """One file's settings."""

    path: str | None = None
    policy: Policy = Policy()
    given: frozenset[str] = frozenset()  # The [policy] keys that the file sets.
    defaults: tuple[tuple[str, Any], ...] = ()
    guard: Guard = Guard()
    slurm_arguments: tuple[str, ...] = ()
    cpu_slots: bool = False
    enforce: Enforce = Enforce()


def ledger_path() -> str:
    return (
        places.ENFORCED_LEDGER
        if places.is_enforced()
        else os.path.abspath(os.environ.get("GPURUN_STATE_DIR") or DEFAULT_LEDGER)
    )


def chosen_path() -> str | None:
    chosen = os.environ.get("GPURUN_CONFIG")
    return os.path.abspath(chosen) if chosen and not places.is_enforced() else None


def policy_path(ledger: str, chosen: str | None) -> str | None:
    if chosen:
        return chosen
    if os.path.lexists(MACHINE_FILE):
        return MACHINE_FILE
    path = os.path.join(ledger, "config.toml")
    try:
        found = os.lstat(path)
        trusted = stat.S_ISREG(found.st_mode) and found.st_uid in (0, os.stat(ledger).st_uid)
    except OSError:
        return None
    return path if trusted else None


def user_path() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "gpurun", "config.toml")


def machine() -> Config:
    return load(policy_path(ledger_path(), chosen_path()))


def personal() -> Config:
    path = user_path()
    return load(path if os.path.exists(path) else None, personal=True)


def load(path: str | None, *, personal: bool = False) -> Config:
    data = _read(path) if path else b""
    if not (path and data):  # Most machines have no settings, and need not pay for a TOML parser.
        return Config(path)
    from gpurun.config import schema

    tables = _parse(path, data)
    policy = schema.policy(path, tables, personal=personal)
    return Config(
        path,
        policy,
        frozenset(tables.get("policy", ())),
        tuple(tables.get("defaults", {}).items()),
        Guard(**schema.table(path, tables, "guard")),
        schema.table(path, tables, "slurm").get("args", ()),
        schema.table(path, tables, "batch").get("cpu_slots", False),
        Enforce(**schema.table(path, tables, "enforce")),
    )


def _read(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if path == MACHINE_FILE and (status.st_uid != 0 or status.st_mode & 0o022) and places.is_enforced():
                raise ConfigError(
                    f"{path} can be changed by others than root, so it cannot be enforced.\n"
                    f"Read it, and then: sudo chown root {path} && sudo chmod 644 {path}"
                )
            if stat.S_ISFIFO(status.st_mode):
                raise ConfigError(f"{path} is a pipe, and every keeper must be able to read the policy. Use a file.")
            data = file.read(SIZE_LIMIT + 1) or b""
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.\nIt must be a file that everyone can read.") from None
    if len(data) > SIZE_LIMIT:
        raise ConfigError(f"{path} is larger than the limit of {SIZE_LIMIT >> 10} KiB. Is it the right file?")
    return data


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
        raise ConfigError(f"{path} is not valid TOML: {error}.\n{hint}") from None
