"""Named tuples to JSON and back, checked against their annotations.

Fields at their default are left out, and unknown fields are ignored, so a format can gain fields without a new version.
"""

import json
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
_MAX_MAGNITUDE = 2**63


def dumps(value: Any, **extra: Any) -> bytes:
    """A named tuple as one line of JSON, with the `extra` fields first."""
    return json.dumps(extra | plain(value), separators=(",", ":")).encode() + b"\n"


def stored(value: Any, version: int, *, with_uid: bool = False) -> bytes:
    """A named tuple as it is stored in the ledger.

    The uid is left out, because the file's owner gives it. `with_uid` keeps it, for a ledger that only root writes.
    """
    fields = plain(value)
    if not with_uid:
        fields.pop("uid", None)
    return dumps(fields, version=version)


def plain(value: Any) -> Any:
    """`value` with every named tuple in it turned into a dict of the fields that are not at their default."""
    if not isinstance(value, tuple):
        return value
    defaults = getattr(value, "_field_defaults", None)
    if defaults is None:  # An ordinary tuple. JSON takes it as it is, unless it holds further tuples.
        if value and isinstance(value[0], tuple):
            return [plain(item) for item in value]
        return value
    fields = zip(value._fields, value, strict=True)  # type: ignore[attr-defined]
    return {name: plain(item) for name, item in fields if name not in defaults or defaults[name] != item}


def parse(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`. Raises ValueError for anything else."""
    try:
        parsed = json.loads(data.decode())
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("not an object")
    return parsed


def build(kind: type[T], fields: dict[str, Any]) -> T:
    """A `kind` made from the fields that `parse` returned. Raises ValueError if they do not fit its annotations."""
    try:
        built: T = _builder(cast(Any, kind))(fields)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return built


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    """A function that checks a JSON value against the annotation `kind`, and converts it."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # Only `X | None` occurs.
        build_value = _builder(parts[0])
        return lambda value: None if value is None else build_value(value)
    if origin is tuple and parts[-1] is Ellipsis:
        build_item = _builder(parts[0])
        return lambda value: tuple(map(build_item, _expect(value, list)))
    if origin is tuple:
        return _fixed_tuple_builder(parts)
    if issubclass(kind, tuple):
        return _named_tuple_builder(kind)
    if kind in (int, float):
        return lambda value: _number(value, kind)
    return lambda value: _expect(value, kind)


def _fixed_tuple_builder(kinds: tuple[Any, ...]) -> Callable[[Any], Any]:
    builders = [_builder(kind) for kind in kinds]

    def build_tuple(value: Any) -> Any:
        items = _expect(value, list)
        return tuple(build_item(item) for build_item, item in zip(builders, items, strict=True))

    return build_tuple


def _named_tuple_builder(kind: Any) -> Callable[[Any], Any]:
    builders = {name: _builder(annotation) for name, annotation in kind.__annotations__.items()}

    def build_named_tuple(value: Any) -> Any:
        fields = _expect(value, dict)
        return kind(**{name: builders[name](field) for name, field in fields.items() if name in builders})

    return build_named_tuple


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}")
    return value


def _number(value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE:  # NaN fails the comparison too.
        raise ValueError("expected a number")
    return value
