"""The keys of a configuration file, and what each may hold."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from gpurun import units
from gpurun.errors import BadValue, ConfigError
from gpurun.model.request import EXCLUSIVE, SHARED
from gpurun.model.settings import Pool
from gpurun.text import did_you_mean, printable


def size(value: Any) -> int:
    return units.parse_size(str(value))


def duration(value: Any) -> float:
    return units.parse_duration(str(value))


def period(value: Any) -> float:
    return units.parse_period(str(value))


def _count(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= 1_000_000:
        raise BadValue("is not a whole number from 1 up", "4")
    return value


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise BadValue("is neither true nor false", "true")
    return value


def _names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(type(name) in (str, int) and name != "" for name in value):
        raise BadValue("is not a list of names", '["name", "@group"]')
    return tuple(str(name).strip() for name in value)


def _arguments(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(word, str) and "\0" not in word for word in value):
        raise BadValue("is not a list of arguments", '["--partition=gpu"]')
    return tuple(value)


def _gpus(value: Any) -> tuple[str, ...]:
    word = r"[0-9]{1,3}([-:][0-9]{1,3})?|(GPU|MIG)-[0-9a-fA-F-]+"
    if not isinstance(value, list) or not value or not all(re.fullmatch(word, str(gpu)) for gpu in value):
        raise BadValue("is not a list of GPU indices or UUIDs", "[0, 1]")
    return tuple(map(str, value))


def _gpus_or_none(value: Any) -> tuple[str, ...]:
    return () if value == [] else _gpus(value)


def _mode(value: Any) -> str:
    if value not in (EXCLUSIVE, SHARED):
        raise BadValue(f"is neither {EXCLUSIVE} nor {SHARED}", SHARED)
    return str(value)


def _action(value: Any) -> str:
    if value not in ("lease", "refuse", "warn"):
        raise BadValue("is not one of lease, refuse, warn", "lease")
    return str(value)


def _cgroup(value: Any) -> str:
    names = [name for name in value.split("/") if name] if isinstance(value, str) else [".."]
    if not all(name.isprintable() and name not in (".", "..") for name in names) or names[:3] == [
        "sys",
        "fs",
        "cgroup",
    ]:
        raise BadValue("is not a path from the root of the cgroup tree", "/user.slice")
    return "/" + "/".join(names)


def _cgroups(value: Any) -> tuple[str, ...]:
    with suppress(BadValue):
        if isinstance(value, list) and "/" not in (found := tuple(map(_cgroup, value))):
            return found
    raise BadValue("is not a list of paths beneath the root of the cgroup tree", '["/machine.slice"]')


def _shares(value: Any) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, dict) or not all(type(n) in (int, float) and 1e-6 <= n <= 1e6 for n in value.values()):
        raise BadValue("does not give each name a number above 0", '{ "@vision" = 2, "@nlp" = 1 }')
    return tuple((name, float(share)) for name, share in value.items())


POLICY_KEYS: dict[str, Callable[[Any], Any]] = {
    "idle_memory": size,
    "min_free_memory": size,
    "ignore_processes": _names,
    "ignore_health": _gpus_or_none,
    "max_shared": _count,
    "half_life": period,
    "max_wait": duration,
    "backfill_window": duration,
    "drain_patience": period,
    "max_reservation": duration,
    "grace": duration,
    "linger": duration,
    "idle_warn": period,
    "driver_timeout": period,
    "idle_reclaim": period,
    "max_gpus_per_user": _count,
    "max_jobs_per_user": _count,
    "high_priority": _names,
    "operators": _names,
    "shares": _shares,
}
POOL_KEYS: dict[str, Callable[[Any], Any]] = {
    "gpus": _gpus,
    "mode": _mode,
    "max_time": period,
    "allow": _names,
    "default": _switch,
}
GUARD_KEYS: dict[str, Callable[[Any], Any]] = {"action": _action, "mode": _mode}
ENFORCE_KEYS: dict[str, Callable[[Any], Any]] = {"scope": _cgroup, "exempt": _cgroups, "max_requests": _count}
_KEYS: dict[str, Mapping[str, Callable[[Any], Any]]] = {
    "policy": POLICY_KEYS,
    "guard": GUARD_KEYS,
    "enforce": ENFORCE_KEYS,
    "slurm": {"args": _arguments},
    "batch": {"cpu_slots": _switch},
}
_OPTIONAL = ("idle_reclaim", "max_gpus_per_user", "max_jobs_per_user", "max_time")
_TABLES = ("defaults", "pools", *_KEYS)
# Version 0.1.0 refuses to run if config.toml has one of these. It does not read config.d.
NEWER_KEYS = ("policy.ignore_health", "defaults.prefer", "defaults.no_port")


def checked(path: str, tables: Mapping[str, Any], *, personal: bool) -> dict[str, dict[str, Any]]:
    """One file's values, by heading. [defaults] is left to the command line, whose options its keys are."""
    for name, table in tables.items():
        if name in POLICY_KEYS:
            raise ConfigError(f"{path}: {name} belongs under the heading [policy].")
        if not isinstance(table, dict) and name not in _TABLES:
            raise ConfigError(f"{path}: {printable(name)} has no heading. Put [defaults] or [policy] above it.")
        check_key(path, "", name, _TABLES)
        _check_table(path, name, table)
        if personal and name != "defaults":
            raise ConfigError(f"{path} may set only [defaults], so that everyone plans alike. Remove [{name}].")
    found = {name: _values(path, name, tables[name], keys) for name, keys in _KEYS.items() if name in tables}
    for name, table in tables.get("pools", {}).items():
        heading = f"pools.{printable(name)}"
        _check_table(path, heading, table)
        found[f"pools.{name}"] = _values(path, heading, table, POOL_KEYS)
    return found


def pools(tables: Mapping[str, Mapping[str, Any]], sources: Mapping[str, str]) -> tuple[Pool, ...]:
    """The pools of all files together, since one file may change a single key of another's pool."""
    found = []
    for heading, values in tables.items():
        if heading.startswith("pools."):
            pool = Pool(heading.removeprefix("pools."), **values)
            if not pool.name or not pool.name.isprintable() or not pool.gpus:
                raise ConfigError(
                    f"{sources[heading]}: [{printable(heading)}] needs a plain name and a list of GPUs, "
                    "such as gpus = [0, 1]."
                )
            found.append(pool)
    return tuple(found)


def _values(path: str, heading: str, table: Mapping[str, Any], keys: Mapping[str, Callable[[Any], Any]]) -> Any:
    values = {}
    for key, value in table.items():
        check_key(path, heading, key, keys)
        try:
            values[key] = None if value == "off" and key in _OPTIONAL else keys[key](value)
        except BadValue as bad:
            if key == "grace" and type(value) is int:  # Unlike the other durations, it is usually seconds.
                bad.example = f"{value}s"
            raise wrong_value(path, heading, key, value, bad) from None
    return values


def wrong_value(path: str, heading: str, key: str, value: Any, bad: BadValue) -> ConfigError:
    bare = bad.example[0] in "[{" or bad.example.isdigit() or bad.example == "true"
    example = bad.example if bare else f'"{bad.example}"'
    if bad.other:
        example += f' or {key} = "{bad.other}"'
    shown = printable(str(value))[:60]
    return ConfigError(f"{path}: [{heading}] {key} = {shown} {bad.problem}.\nWrite it like {key} = {example}")


def _check_table(path: str, heading: str, table: Any) -> None:
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: {heading} must be a table. Write it as the heading [{heading}].")


def check_key(path: str, heading: str, key: str, known: Collection[str]) -> None:
    if key not in known:
        what = f"[{heading}] has no key {printable(key)}" if heading else f"there is no table [{printable(key)}]"
        raise ConfigError(f"{path}: {what}. {did_you_mean(key, known)}")
