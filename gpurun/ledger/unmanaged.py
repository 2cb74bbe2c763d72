"""When processes were seen on GPUs without a lease. Times are seconds since the epoch.

Each observer keeps the processes that it saw last in one small file, and moves those that have gone to a journal.
Several observers may have seen the same process, and no mutex is taken, so spans can overlap.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpurun import codec
from gpurun.ledger import journal
from gpurun.ledger.folder import Folder

VERSION = 1
_CURRENT = "unmanaged-now"
_PAST = "unmanaged"
_KEEP = 8
_MIN_INTERVAL, _MAX_INTERVAL = 1.0, 60.0  # Between two writes that only make the spans longer.


class Span(NamedTuple):
    """The first and the last time that one process was seen on one GPU."""

    process: str  # Its boot, pid and start time.
    uuid: str
    label: str
    user: int | None  # None if /proc does not show the process.
    first: float
    last: float

    @property
    def key(self) -> tuple[str, str]:
        return self.process, self.uuid


class _Spans(NamedTuple):
    """The contents of an observer's small file."""

    spans: tuple[Span, ...] = ()


def note(folder: Folder, seen: Sequence[Span]) -> None:
    """Store that these processes, and no others, are on GPUs now. Raises OSError."""
    name = folder.own_name(_CURRENT)
    loaded = folder.load(name, _Spans)
    known = {span.key: span for span in (loaded[0].spans if loaded else ())}
    current = {span.key: span._replace(first=known.get(span.key, span).first) for span in seen}
    if current.keys() == known.keys() and not any(_is_due(span, current[key].last) for key, span in known.items()):
        return
    for key, span in known.items():
        if key not in current and span.last > span.first:  # One that was seen once may be the end of a job.
            journal.append(folder, _PAST, 0, codec.stored(span, VERSION), keep=_KEEP)
    folder.write(name, codec.stored(_Spans(tuple(current.values())), VERSION))


def _is_due(stored: Span, now: float) -> bool:
    """A stored span may fall short by a tenth of its length, within those bounds."""
    return now - stored.last >= min(max((stored.last - stored.first) / 10, _MIN_INTERVAL), _MAX_INTERVAL)


def spans(folders: Sequence[Folder], since: float) -> list[Span]:
    """The spans that end at `since` or later."""
    return [span for folder in folders for span in _stored(folder, since) if span.last >= since]


def _stored(folder: Folder, since: float) -> Iterator[Span]:
    for file in journal.files(folder, _PAST):
        if file.written_since(since):
            yield from journal.read(file, Span)
    for name in folder.names():
        if name.startswith(f"{_CURRENT}.") and (loaded := folder.load(name, _Spans)):
            yield from loaded[0].spans
