"""Named tuples to JSON and back, checked against their annotations.

Fields at their default are left out, and unknown fields are ignored, so a format can gain fields without a new version.
"""

import json
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
_LARGEST = 2**63


def dumps(value: Any, **extra: Any) -> bytes:
    return json.dumps(extra | plain(value), separators=(",", ":")).encode() + b"\n"


def stored(value: Any, version: int, *, with_uid: bool = False) -> bytes:
    """For a file of the ledger, where the owner is the file's and no field, unless every file is root's."""
    fields = plain(value)
    if not with_uid:
        fields.pop("uid", None)
    return dumps(fields, version=version)


def plain(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    defaults = getattr(value, "_field_defaults", None)
    if defaults is None:
        return [plain(item) for item in value] if value and isinstance(value[0], tuple) else value
    fields = zip(value._fields, value, strict=True)  # type: ignore[attr-defined]
    return {name: plain(item) for name, item in fields if name not in defaults or defaults[name] != item}


def parse(data: bytes) -> dict[str, Any]:
    """A JSON object, or ValueError."""
    try:
        found = json.loads(data.decode())
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(found, dict):
        raise ValueError("not an object")
    return found


def build(kind: type[T], fields: dict[str, Any]) -> T:
    """`kind` made from what `parse` returned, or ValueError."""
    try:
        built: T = _builder(cast(Any, kind))(fields)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return built


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # Only `X | None` occurs.
        inner = _builder(parts[0])
        return lambda value: None if value is None else inner(value)
    if origin is tuple and parts[-1] is Ellipsis:
        each = _builder(parts[0])
        return lambda value: tuple(map(each, _expect(value, list)))
    if origin is tuple:
        items = [_builder(part) for part in parts]
        return lambda value: tuple(item(found) for item, found in zip(items, _expect(value, list), strict=True))
    if issubclass(kind, tuple):
        fields = {name: _builder(annotation) for name, annotation in kind.__annotations__.items()}
        return lambda value: kind(
            **{name: fields[name](found) for name, found in _expect(value, dict).items() if name in fields}
        )
    if kind in (int, float):
        return lambda value: _number(value, kind)
    return lambda value: _expect(value, kind)


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}")
    return value


def _number(value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not -_LARGEST < value < _LARGEST:  # NaN fails the comparison too.
        raise ValueError("expected a number")
    return value
