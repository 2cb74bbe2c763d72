"""How a message is written: one JSON object with a `type`, a `version` and the message's fields.

A field that has its default value is left out, so a field that is present is one that the sender depends on. Unknown
fields in an answer are ignored. A request with an unknown type or field is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gpurun import __version__, codec
from gpurun.errors import UsageError
from gpurun.text import printable, shorten

T = TypeVar("T")

VERSION = 7
AUDIT_VERSION = 6  # From this version on, keepers know reasons, and reservations that repeat or end jobs.
SPOOL_VERSION = 5  # From this version on, root knows all that dispatchers and supervisors send.
AGENT_VERSION = 3  # From this version on, keepers take over each other's tickets, and clients take a Notice.
FIRST_VERSION = 1  # That of gpurun 0.1.0, which sends no version and ignores what it does not know.
TAGS: dict[type, str] = {}


class Unsupported(ValueError):
    """A message has a type, field or verb that this version does not know."""

    def __init__(self, kind: str, name: object) -> None:
        super().__init__(f"the {kind} {shorten(printable(str(name)), 60)}")

    def refusal(self) -> UsageError:
        return UsageError(
            f"the keeper runs gpurun {__version__}, which does not know {self} of this request.\n"
            "Leave out the newer option, or upgrade the keeper's copy. In enforced mode: sudo gpuctl install"
        )


def message(tag: str) -> Callable[[type[T]], type[T]]:
    """Declare a named tuple to be a message. Other versions read its tag and field names, so never change those."""

    def register(kind: type[T]) -> type[T]:
        TAGS[kind] = tag
        return kind

    return register


def encode(value: Any, call: int | None = None) -> bytes:
    """`call` says which request the message is about, on a connection that carries many."""
    extra = {} if call is None else {"call": call}
    return codec.dumps(value, type=TAGS[type(value)], version=VERSION, **extra)


def decode(fields: dict[str, Any], kinds: Sequence[type], *, strict: bool = False) -> Any:
    """The message, which must be of one of `kinds`. Raises Unsupported, or else ValueError.

    With `strict`, an unknown field is an error.
    """
    tag = fields.get("type")
    kind = next((kind for kind in kinds if TAGS[kind] == tag), None)
    if kind is None:
        if isinstance(tag, str) and tag not in TAGS.values():
            raise Unsupported("type", tag)
        raise ValueError(f"unexpected message {tag!r}")
    body = {name: value for name, value in fields.items() if name not in ("type", "version", "call")}
    decoded: Any = codec.build(kind, body)
    if strict and (unknown := next(_unknown_fields(decoded, body), None)) is not None:
        raise Unsupported("field", unknown)
    return decoded


def version_of(fields: dict[str, Any]) -> int:
    version = fields.get("version")
    return version if isinstance(version, int) else FIRST_VERSION


def _unknown_fields(decoded: Any, sent: Any) -> Iterator[str]:
    """The keys of `sent`, at any depth, that decoding has dropped."""
    if isinstance(sent, dict):
        for name, value in sent.items():
            if name in decoded._fields:
                yield from _unknown_fields(getattr(decoded, name), value)
            else:
                yield name
    elif isinstance(sent, list):
        for item, value in zip(decoded, sent, strict=True):
            yield from _unknown_fields(item, value)
