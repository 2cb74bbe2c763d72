"""The policy in force, value by value, with where each comes from."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpurun import places
from gpurun.config import files, manifest, schema
from gpurun.config.files import Config
from gpurun.model.settings import Enforce, Guard, Pool
from gpurun.units import format_duration, format_size

DEFAULT = "default"


class Shown(NamedTuple):
    key: str
    value: Any  # In bytes and seconds.
    text: str
    source: str


def in_force(config: Config) -> Iterator[Shown]:
    ledger, path = files.ledger_path(), config.path or DEFAULT
    moved = "GPURUN_STATE_DIR" if os.environ.get("GPURUN_STATE_DIR") else DEFAULT
    yield Shown("ledger", ledger, ledger, "enforced mode" if places.is_enforced() else moved)
    for key, parse in schema.POLICY_KEYS.items():
        yield _shown(f"policy.{key}", getattr(config.policy, key), parse, path if key in config.given else DEFAULT)
    for key, parse in schema.GUARD_KEYS.items():
        value = getattr(config.guard, key)
        yield _shown(
            f"guard.{key}", value or "exclusive", parse, DEFAULT if value == Guard._field_defaults[key] else path
        )
    enforce = manifest.required().enforce if places.is_enforced() else config.enforce
    for key, parse in schema.ENFORCE_KEYS.items():
        value = getattr(enforce, key)
        source = places.MANIFEST if value != getattr(config.enforce, key) else path
        yield _shown(f"enforce.{key}", value, parse, DEFAULT if value == Enforce._field_defaults[key] else source)
    arguments = config.slurm_arguments
    yield Shown("slurm.args", arguments, " ".join(arguments) or "none", path if arguments else DEFAULT)
    yield Shown(
        "batch.cpu_slots", config.cpu_slots, str(config.cpu_slots).lower(), path if config.cpu_slots else DEFAULT
    )
    for pool in config.policy.pools:
        for key, parse in schema.POOL_KEYS.items():
            if getattr(pool, key) != Pool._field_defaults[key]:
                yield _shown(f"pools.{pool.name}.{key}", getattr(pool, key), parse, path)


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
