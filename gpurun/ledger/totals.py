"""Each user's running totals: the counters of `gpuctl metrics`, and the GPU time that counts against their budget.

They are not in the user's account, because version 0.1.0 rewrites that without the fields that it does not know.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpurun import codec, log
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex

VERSION = 1
# The upper bounds of the wait histogram's buckets, in seconds. They are a part of the stored format.
WAIT_BOUNDS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)
_KIND = "totals"


class Totals(NamedTuple):
    """The counters only grow. Times are seconds since the epoch."""

    held: float = 0.0  # GPU-seconds.
    busy: float = 0.0
    outcomes: tuple[tuple[str, int], ...] = ()  # How many jobs have ended in each way.
    waits: tuple[int, ...] = ()  # How many jobs waited at most each of WAIT_BOUNDS, and then how many there were.
    waited: float = 0.0
    week_start: float = 0.0
    week_end: float = 0.0
    week_used: float = 0.0  # The GPU-seconds in that week of the jobs that have ended.


def own(folder: Folder, uid: int) -> Totals:
    """Our own totals or, in enforced mode, those that root keeps for this user."""
    return load(folder, [folder.own_name(_KIND, uid)]).get(uid, Totals())


def load(folder: Folder, names: Iterable[str]) -> dict[int, Totals]:
    """By uid, the totals in the valid files among `names`."""
    found = {}
    for name in sorted(name for name in names if name.startswith(f"{_KIND}.")):
        if (loaded := folder.load(name, Totals)) and _is_valid(loaded[0]):
            totals, status = loaded
            found[folder.owner(status, name.split(".")[1])] = totals
    return found


def _is_valid(totals: Totals) -> bool:
    """Any user can write such a file, and it must not make the metrics invalid."""
    numbers = (
        totals.held,
        totals.busy,
        totals.waited,
        totals.week_used,
        *totals.waits,
        *dict(totals.outcomes).values(),
    )
    has_plain_names = all(re.fullmatch(r"[a-z-]{1,20}", name) for name, _ in totals.outcomes)
    return min(numbers) >= 0 and list(totals.waits) == sorted(totals.waits) and has_plain_names


def save(mutex: HeldMutex, folder: Folder, uid: int, totals: Totals) -> None:
    """A failure must not keep a GPU from release, so it is only logged."""
    with log.on_failure(f"cannot save a user's totals in {folder.path}", OSError):
        folder.write(folder.own_name(_KIND, uid), codec.stored(totals, VERSION))
