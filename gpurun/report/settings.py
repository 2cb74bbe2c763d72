"""The policy in force, value by value, with where each comes from."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpurun import paths
from gpurun.config import files, manifest, schema
from gpurun.config.files import Config
from gpurun.model.settings import Pool
from gpurun.units import format_duration, format_size

DEFAULT = "default"


class Shown(NamedTuple):
    key: str
    value: Any  # In bytes and seconds.
    text: str
    source: str


def in_force(config: Config) -> Iterator[Shown]:
    def source(key: str) -> str:
        return config.sources.get(key, DEFAULT)

    def shown(key: str, value: Any, parse: Callable[[Any], Any]) -> Shown:
        return _shown(key, value, parse, source(key))

    ledger = files.ledger_path()
    moved = "GPURUN_STATE_DIR" if os.environ.get("GPURUN_STATE_DIR") else DEFAULT
    yield Shown("ledger", ledger, ledger, "enforced mode" if paths.is_enforced() else moved)
    for key, parse in schema.POLICY_KEYS.items():
        yield shown(f"policy.{key}", getattr(config.policy, key), parse)
    for key, parse in schema.GUARD_KEYS.items():
        yield shown(f"guard.{key}", getattr(config.guard, key) or "exclusive", parse)
    enforce = manifest.required().enforce if paths.is_enforced() else config.enforce
    for key, parse in schema.ENFORCE_KEYS.items():
        setting = shown(f"enforce.{key}", getattr(enforce, key), parse)
        yield setting if setting.value == getattr(config.enforce, key) else setting._replace(source=paths.MANIFEST)
    arguments = config.slurm_arguments
    yield Shown("slurm.args", arguments, " ".join(arguments) or "none", source("slurm.args"))
    yield Shown("batch.cpu_slots", config.cpu_slots, str(config.cpu_slots).lower(), source("batch.cpu_slots"))
    for pool in config.policy.pools:
        for key, parse in schema.POOL_KEYS.items():
            if getattr(pool, key) != Pool._field_defaults[key]:
                yield shown(f"pools.{pool.name}.{key}", getattr(pool, key), parse)


def _shown(key: str, value: Any, parse: Callable[[Any], Any], source: str) -> Shown:
    if key == "policy.shares":
        return Shown(key, dict(value), ", ".join(f"{name} = {share:g}" for name, share in value) or "equal", source)
    if value is None:
        text = "off"
    elif parse is schema.size:
        text = format_size(value)
    elif parse in (schema.duration, schema.period):
        text = format_duration(value)
    else:
        text = (
            (", ".join(value) or "none")
            if isinstance(value, tuple)
            else str(value).lower()
            if isinstance(value, bool)
            else str(value)
        )
    return Shown(key, value, text, source)
