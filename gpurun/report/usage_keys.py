"""Which rows of `gpuctl report` a record counts in, and with which part of its GPU time."""

import time
from collections import Counter
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import NamedTuple

from gpurun.driver import devices
from gpurun.host import users
from gpurun.model.gpu import Gpu
from gpurun.model.settings import Policy
from gpurun.model.ticket import Record
from gpurun.report import records
from gpurun.units import whole

KINDS = ("user", "group", "pool", "gpu", "day")
UNKNOWN_USER = -1  # In place of the uid of an unmanaged process that /proc did not show.
_FIRST_USER_GID = 1000
_MAX_DAYS = 3660  # For one record, which any user may have written.

Key = int | str | None  # None is for no group, or no pool.


class Part(NamedTuple):
    """Some of a record's GPU time."""

    start: float
    end: float
    busy: float | None
    share: float = 1.0  # Of its GPUs.
    counts_job: bool = True


class Splitter:
    """Divides records among the rows of one kind."""

    def __init__(self, by: str, policy: Policy) -> None:
        self._by = by
        self._policy = policy
        self._groups: dict[int, list[str | None]] = {}
        self._pools: dict[tuple[str, str], str | None] = {}

    def split(self, record: Record, part: Part) -> Iterator[tuple[Key, Part]]:
        """A user who is in several groups counts in full in each."""
        if self._by == "user":
            yield record.uid, part
        elif self._by == "group":
            yield from ((group, part) for group in self._groups_of(record.uid))
        elif self._by == "day":
            yield from _by_day(part)
        elif self._by == "gpu":
            for label, busy in zip(record.labels, records.busy_by_gpu(record), strict=False):
                yield label, part._replace(share=1 / len(record.gpus), busy=busy)
        else:
            for pool, count in self._pools_of(record).items():
                yield pool, part._replace(share=count / len(record.gpus))

    def fields(self, key: Key) -> dict[str, Key]:
        """The first columns of the row."""
        if self._by != "user":
            return {self._by: key}
        if key == UNKNOWN_USER or not isinstance(key, int):
            return {"user": "unknown", "uid": None}
        return {"user": users.name_of(key), "uid": key}

    @staticmethod
    def order(key: Key) -> tuple[int, str]:
        """A sort key that puts GPU 2 before GPU 10."""
        if isinstance(key, int):
            return key, ""
        return whole((key or "").partition(":")[0]) or 0, key or ""

    def _groups_of(self, uid: int) -> list[str | None]:
        """The user's groups. A system group, or the user's private one, counts only if the policy names it."""
        if uid not in self._groups:
            listed = users.groups_of(uid) if uid != UNKNOWN_USER else {}
            named = {name.removeprefix("@") for name in self._policy.names if name.startswith("@")}
            self._groups[uid] = [
                name
                for gid, name in listed.items()
                if not named.isdisjoint((name, str(gid))) or (gid >= _FIRST_USER_GID and name != users.name_of(uid))
            ]
        return self._groups[uid] or [None]

    def _pools_of(self, record: Record) -> Counter[str | None]:
        """How many of the record's GPUs are in each pool: the one that admitted it, or else those of today's policy."""
        if record.request and record.request.pool:
            return Counter({record.request.pool: len(record.gpus)})
        return Counter(self._pool_of(uuid, label) for uuid, label in zip(record.gpus, record.labels, strict=False))

    def _pool_of(self, uuid: str, label: str) -> str | None:
        if (uuid, label) not in self._pools:
            index, _, instance = label.partition(":")
            gpu = Gpu(whole(index) or 0, uuid, instance=whole(instance))
            holding = (pool.name for pool in self._policy.pools if devices.named(pool.gpus, [gpu], strict=False))
            self._pools[uuid, label] = next(holding, None)
        return self._pools[uuid, label]


def _by_day(part: Part) -> Iterator[tuple[Key, Part]]:
    """Days are those of the caller's time zone, as the times that gpuctl shows are. A job counts on its last day."""
    now = time.time()
    start, end = min(max(part.start, 0), now), min(max(part.end, 0), now)
    day = date.fromtimestamp(start)
    for _ in range(_MAX_DAYS):
        midnight = datetime.combine(day + timedelta(days=1), datetime.min.time()).timestamp()
        counts_job = part.counts_job and end <= midnight
        yield day.isoformat(), part._replace(start=start, end=min(end, midnight), counts_job=counts_job)
        if end <= midnight:
            return
        start, day = midnight, day + timedelta(days=1)
