"""The machine's current settings, and where each one comes from, for `gpuctl config`."""

import os
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpurun import paths
from gpurun.config import files, manifest, schema
from gpurun.config.files import Config
from gpurun.model.settings import Pool
from gpurun.units import format_duration, format_size

DEFAULT = "default"


class SettingRow(NamedTuple):
    """One setting, as `gpuctl config` lists it."""

    key: str
    value: Any  # Sizes are in bytes, and durations in seconds.
    text: str  # The value as people write it.
    source: str  # A file's path, a variable's name, or DEFAULT.


def current(config: Config) -> Iterator[SettingRow]:
    """Every setting outside [defaults]. Of the pools and the limits, only those that are set."""
    yield _ledger_row()
    for key, parse in schema.POLICY_KEYS.items():
        yield _row(config, f"policy.{key}", getattr(config.policy, key), parse)
    for key, parse in schema.GUARD_KEYS.items():
        yield _row(config, f"guard.{key}", getattr(config.guard, key) or "exclusive", parse)
    for key, parse in schema.HOOKS_KEYS.items():
        yield _row(config, f"hooks.{key}", getattr(config.hooks, key), parse)
    yield from _enforce_rows(config)
    arguments = config.slurm_arguments
    yield SettingRow("slurm.args", arguments, " ".join(arguments) or "none", _source(config, "slurm.args"))
    cpu_slots = config.cpu_slots
    yield SettingRow("batch.cpu_slots", cpu_slots, str(cpu_slots).lower(), _source(config, "batch.cpu_slots"))
    for pool in config.policy.pools:
        for key, parse in schema.POOL_KEYS.items():
            if getattr(pool, key) != Pool._field_defaults[key]:
                yield _row(config, f"pools.{pool.name}.{key}", getattr(pool, key), parse)
    for table in config.policy.limits:
        for key, value in table.values.items():
            yield _row(config, f"limits.{table.name}.{key}", value, schema.LIMITS_KEYS[key])


def _ledger_row() -> SettingRow:
    if paths.is_enforced():
        source = "enforced mode"
    elif os.environ.get("GPURUN_STATE_DIR"):
        source = "GPURUN_STATE_DIR"
    else:
        source = DEFAULT
    ledger = files.ledger_path()
    return SettingRow("ledger", ledger, ledger, source)


def _enforce_rows(config: Config) -> Iterator[SettingRow]:
    """The [enforce] settings. In enforced mode the installed ones apply, even if the configuration has changed."""
    enforce = manifest.required().enforce if paths.is_enforced() else config.enforce
    for key, parse in schema.ENFORCE_KEYS.items():
        row = _row(config, f"enforce.{key}", getattr(enforce, key), parse)
        if row.value != getattr(config.enforce, key):
            row = row._replace(source=paths.MANIFEST)
        yield row


def _row(config: Config, key: str, value: Any, parse: Callable[[Any], Any]) -> SettingRow:
    if key == "policy.shares":
        shares = ", ".join(f"{name} = {share:g}" for name, share in value)
        return SettingRow(key, dict(value), shares or "equal", _source(config, key))
    if key.startswith("hooks.") and isinstance(value, tuple):
        return SettingRow(key, value, shlex.join(value) or "none", _source(config, key))
    if key == "policy.deadlines" and value is None:
        return SettingRow(key, value, "everyone", _source(config, key))
    return SettingRow(key, value, _format_value(value, parse), _source(config, key))


def _source(config: Config, key: str) -> str:
    return config.sources.get(key, DEFAULT)


def _format_value(value: Any, parse: Callable[[Any], Any]) -> str:
    """A value as people write it. The key's parser tells whether a number is a size or a duration."""
    if value is None:
        return "off"
    if parse is schema.size:
        return format_size(value)
    if parse in (schema.duration, schema.period):
        return format_duration(value)
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
