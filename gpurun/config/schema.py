"""The keys of a configuration file, and what each may hold."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpurun import units
from gpurun.driver import devices
from gpurun.errors import BadValue, ConfigError
from gpurun.model.request import EXCLUSIVE, SHARED
from gpurun.model.settings import END, GPU_FAULT, JOB_END, JOB_START, WARN, LimitsTable, Pool
from gpurun.text import did_you_mean, printable

# A parser takes a value as TOML gave it. It returns the value as gpurun uses it, or raises BadValue.
_Parser = Callable[[Any], Any]

_MAX_COUNT = 1_000_000
_MIN_SHARE, _MAX_SHARE = 1e-6, 1e6
_MAX_SHOWN = 60  # How many characters of a wrong value an error repeats.


def size(value: Any) -> int:
    return units.parse_size(str(value))


def duration(value: Any) -> float:
    return units.parse_duration(str(value))


def period(value: Any) -> float:
    return units.parse_period(str(value))


def _count(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_COUNT:
        raise BadValue("is not a whole number from 1 up", "4")
    return value


def _boolean(value: Any) -> bool:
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
    if not isinstance(value, list) or not value or not all(devices.is_gpu_name(str(gpu)) for gpu in value):
        raise BadValue("is not a list of GPU indices or UUIDs", "[0, 1]")
    return tuple(map(str, value))


def _gpus_or_empty(value: Any) -> tuple[str, ...]:
    return () if value == [] else _gpus(value)


def _mode(value: Any) -> str:
    if value not in (EXCLUSIVE, SHARED):
        raise BadValue(f"is neither {EXCLUSIVE} nor {SHARED}", SHARED)
    return str(value)


def _action(value: Any) -> str:
    if value not in ("lease", "refuse", "warn"):
        raise BadValue("is not one of lease, refuse, warn", "lease")
    return str(value)


def _over_booking(value: Any) -> str:
    if value not in (WARN, END):
        raise BadValue(f"is neither {WARN} nor {END}", END)
    return str(value)


def _cgroup(value: Any) -> str:
    path = _normalized_cgroup(value)
    if path is None:
        raise BadValue("is not a path from the root of the cgroup tree", "/user.slice")
    return path


def _cgroups(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or any(_normalized_cgroup(path) in (None, "/") for path in value):
        raise BadValue("is not a list of paths beneath the root of the cgroup tree", '["/machine.slice"]')
    return tuple(map(_cgroup, value))


def _normalized_cgroup(value: Any) -> str | None:
    """`value` as `/a/b`, or None if it is not a path from the root of the cgroup tree."""
    if not isinstance(value, str):
        return None
    names = [name for name in value.split("/") if name]
    if names[:3] == ["sys", "fs", "cgroup"]:  # The path must not include the tree's mount point.
        return None
    if any(name in (".", "..") or not name.isprintable() for name in names):
        return None
    return "/" + "/".join(names)


def _hours(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_COUNT:
        raise BadValue("is not a number of hours from 0 up", "20")
    return float(value)


def _command(value: Any) -> tuple[str, ...]:
    """An empty list turns off the hook of an earlier file."""
    example = '["/etc/gpurun/prolog"]'
    if not isinstance(value, list) or not all(isinstance(word, str) and "\0" not in word for word in value):
        raise BadValue("is not a list of words", example)
    if value and not value[0].startswith("/"):
        raise BadValue("does not begin with the whole path of a program", example)
    return tuple(value)


def _shares(value: Any) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, dict) or not all(map(_is_share, value.values())):
        raise BadValue("does not give each name a number above 0", '{ "@vision" = 2, "@nlp" = 1 }')
    return tuple((name, float(share)) for name, share in value.items())


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and _MIN_SHARE <= value <= _MAX_SHARE


POLICY_KEYS: dict[str, _Parser] = {
    "idle_memory": size,
    "min_free_memory": size,
    "ignore_processes": _names,
    "ignore_health": _gpus_or_empty,
    "max_shared": _count,
    "half_life": period,
    "max_wait": duration,
    "backfill_window": duration,
    "drain_patience": period,
    "max_reservation": duration,
    "grace": duration,
    "max_grace": duration,
    "linger": duration,
    "idle_warn": period,
    "driver_timeout": period,
    "idle_reclaim": period,
    "over_booking": _over_booking,
    "time_slice": period,
    "max_gpus_per_user": _count,
    "max_jobs_per_user": _count,
    "max_time": period,
    "high_priority": _names,
    "deadlines": _names,
    "operators": _names,
    "shares": _shares,
}
POOL_KEYS: dict[str, _Parser] = {
    "gpus": _gpus,
    "mode": _mode,
    "max_time": period,
    "allow": _names,
    "default": _boolean,
}
LIMITS_KEYS: dict[str, _Parser] = {
    "max_gpus": _count,
    "max_jobs": _count,
    "max_time": period,
    "gpu_hours_per_week": _hours,
    "group_max_gpus": _count,
}
HOOKS_KEYS: dict[str, _Parser] = {JOB_START: _command, JOB_END: _command, GPU_FAULT: _command, "timeout": period}
GUARD_KEYS: dict[str, _Parser] = {"action": _action, "mode": _mode}
ENFORCE_KEYS: dict[str, _Parser] = {"scope": _cgroup, "exempt": _cgroups, "max_requests": _count}
_KEYS_BY_TABLE: dict[str, Mapping[str, _Parser]] = {
    "policy": POLICY_KEYS,
    "guard": GUARD_KEYS,
    "hooks": HOOKS_KEYS,
    "enforce": ENFORCE_KEYS,
    "slurm": {"args": _arguments},
    "batch": {"cpu_slots": _boolean},
}
_KEYS_BY_NAMED_TABLE = {"pools": POOL_KEYS, "limits": LIMITS_KEYS}
_CAN_BE_OFF = ("idle_reclaim", "time_slice", "max_gpus_per_user", "max_jobs_per_user", *LIMITS_KEYS)
_TABLES = ("defaults", *_KEYS_BY_NAMED_TABLE, *_KEYS_BY_TABLE)
# Version 0.1.0 refuses to run if config.toml has one of these. It does not read config.d.
NEWER_KEYS = (
    *(f"policy.{key}" for key in ("ignore_health", "max_time", "deadlines", "max_grace", "over_booking", "time_slice")),
    *(f"defaults.{key}" for key in ("prefer", "no_port", "signal", "requeue", "suspendable")),
)
NEWER_TABLES = ("limits", "hooks")


def checked(path: str, tables: Mapping[str, Any], *, personal: bool) -> dict[str, dict[str, Any]]:
    """One file's parsed values, by heading. Raises ConfigError for the first mistake.

    The keys of [defaults] are command-line options, so the command line's parser checks them, and they are left out.
    """
    for name, table in tables.items():
        _check_heading(path, name, table, personal=personal)
    parsed = {}
    for name, parsers in _KEYS_BY_TABLE.items():
        if name in tables:
            parsed[name] = _parse_table(path, name, tables[name], parsers)
    for name, table in tables.get("limits", {}).items():
        _check_limits_heading(path, name, table)
    for kind, parsers in _KEYS_BY_NAMED_TABLE.items():
        for name, table in tables.get(kind, {}).items():
            heading = f"{kind}.{printable(name)}"
            _check_table(path, heading, table)
            parsed[f"{kind}.{name}"] = _parse_table(path, heading, table, parsers)
    return parsed


def _check_limits_heading(path: str, name: str, table: Any) -> None:
    if not isinstance(table, dict) or not name.removeprefix("@").strip() or not name.isprintable():
        raise ConfigError(f'{path}: [limits] needs a user or a group in its heading, as in [limits."@students"].')
    if inner := next((key for key, value in table.items() if isinstance(value, dict)), None):
        raise ConfigError(f'{path}: a name with a dot needs quotes, as in [limits."{name}.{printable(inner)}"].')
    if not name.startswith("@") and table.get("group_max_gpus", "off") != "off":
        raise ConfigError(f'{path}: group_max_gpus is for a group, and {name} is a user. Write [limits."@{name}"].')


def limits(tables: Mapping[str, Mapping[str, Any]]) -> tuple[LimitsTable, ...]:
    """The [limits.NAME] tables among the merged tables of all files."""
    headings = (heading for heading in tables if heading.startswith("limits."))
    return tuple(LimitsTable(heading.removeprefix("limits."), tables[heading]) for heading in headings)


def pools(tables: Mapping[str, Mapping[str, Any]], sources: Mapping[str, str], *, partial: bool) -> tuple[Pool, ...]:
    """The pools in the merged tables of all files. `sources` says which file each heading came from.

    A pool is checked only after merging, because one file may change a single key of a pool in another file.
    """
    configured = []
    for heading, values in tables.items():
        if heading.startswith("pools."):
            pool = Pool(heading.removeprefix("pools."), **values)
            if not pool.name or not pool.name.isprintable() or not (pool.gpus or partial):
                raise ConfigError(
                    f"{sources[heading]}: [{printable(heading)}] needs a plain name and a list of GPUs, "
                    "such as gpus = [0, 1]."
                )
            configured.append(pool)
    return tuple(configured)


def wrong_value(path: str, heading: str, key: str, value: Any, bad: BadValue) -> ConfigError:
    """The error for a value that cannot be parsed, with an example of a good one in TOML's syntax."""
    is_string = not (bad.example.startswith(("[", "{")) or bad.example.isdigit() or bad.example == "true")
    example = f'"{bad.example}"' if is_string else bad.example
    if bad.other:
        example += f' or {key} = "{bad.other}"'
    shown = printable(str(value))[:_MAX_SHOWN]
    return ConfigError(f"{path}: [{heading}] {key} = {shown} {bad.problem}.\nWrite it like {key} = {example}")


def _parse_table(path: str, heading: str, table: Mapping[str, Any], parsers: Mapping[str, _Parser]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        if heading == "policy" and key in ("gpu_hours_per_week", "group_max_gpus"):
            raise ConfigError(f'{path}: {key} belongs under a heading such as [limits."@students"], and not [policy].')
        check_key(path, heading, key, parsers)
        if (value == "off" and key in _CAN_BE_OFF) or (key, value) == ("deadlines", "everyone"):
            values[key] = None
            continue
        try:
            values[key] = parsers[key](value)
        except BadValue as bad:
            if key == "grace" and type(value) is int:  # Unlike the other durations, grace is usually meant in seconds.
                bad.example = f"{value}s"
            raise wrong_value(path, heading, key, value, bad) from None
    return values


def _check_heading(path: str, name: str, table: Any, *, personal: bool) -> None:
    """Check that a top-level name is a known table, and one that this kind of file may have."""
    if name in POLICY_KEYS:
        raise ConfigError(f"{path}: {name} belongs under the heading [policy].")
    if not isinstance(table, dict) and name not in _TABLES:
        raise ConfigError(f"{path}: {printable(name)} has no heading. Put [defaults] or [policy] above it.")
    check_key(path, "", name, _TABLES)
    _check_table(path, name, table)
    if personal and name != "defaults":
        raise ConfigError(
            f"{path} may set only [defaults], because the other settings must be the same for every user. "
            f"Remove [{name}]."
        )


def _check_table(path: str, heading: str, table: Any) -> None:
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: {heading} must be a table. Write it as the heading [{heading}].")


def check_key(path: str, heading: str, key: str, known: Collection[str]) -> None:
    """Raise ConfigError if `key` is not one of `known`. With an empty `heading`, the key is the name of a table."""
    if key not in known:
        what = f"[{heading}] has no key {printable(key)}" if heading else f"there is no table [{printable(key)}]"
        raise ConfigError(f"{path}: {what}. {did_you_mean(key, known)}")
