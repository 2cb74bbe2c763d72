"""The backlog: the listings of background jobs, one JSON line each.

A file `backlog-N.UID` has one user's listings with the ids from N times `_IDS_PER_FILE` on. So finding or changing a
listing takes the same time however many there are. The scheduler never reads them.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gpurun import codec
from gpurun.errors import UsageError
from gpurun.host import system
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import LAST_ID
from gpurun.model.listing import Listing
from gpurun.units import whole

VERSION = 1
MAX_LISTING_SIZE = 16 << 10
_KIND = "backlog-"
_IDS_PER_FILE = 512
_MAX_FILE_SIZE = _IDS_PER_FILE * MAX_LISTING_SIZE
_MAX_FILES = 1000  # These two are for each user.
_MAX_TOTAL_SIZE = 256 << 20
_CHECKED_EVERY = 32 << 10  # The total is checked whenever a file has grown by this much.
_ID = re.compile(rb'{"version":%d,"id":([0-9]{1,9}),' % VERSION)
_PROMOTED = re.compile(rb'"promoted":([0-9]{1,18})')


class _Line(NamedTuple):
    """A listing that has not been parsed, with what a search of its bytes shows. Lines sort in the queue's order."""

    rank: int
    id: int
    is_held: bool
    has_started: bool
    data: bytes


class Backlog:
    """Reads and writes the backlog of one ledger."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lines: dict[str, tuple[tuple[int, int, int], list[_Line]]] = {}  # By file, with its inode, time and size.

    @property
    def fd(self) -> int:
        """The ledger's descriptor, which a forked child must keep open to use this."""
        return self._folder.fd

    def all(self, uid: int | None = None) -> list[Listing]:
        """The listings of one user or of all, in the order of their ids."""
        return sorted((each for name in self._names(uid) for each in self._read(name)), key=lambda each: each.id)

    def first(self, limit: int, also: Collection[int]) -> tuple[list[Listing], Counter[tuple[int, bool]]]:
        """Each user's next `limit` waiting and held jobs, the sweeps that have started, and the jobs `also`.

        The others are only counted, by uid and by whether they are held. That is much quicker than parsing them.
        """
        listings: list[Listing] = []
        left_out = Counter[tuple[int, bool]]()
        for uid, lines in self._lines_by_user().items():
            seen = [0, 0]
            for line in sorted(lines):
                if line.has_started or line.id in also or seen[line.is_held] < limit:
                    seen[line.is_held] += 1
                    listings += _parsed(line.data, uid)
                else:
                    left_out[uid, line.is_held] += 1
        return listings, left_out

    def _lines_by_user(self) -> dict[int, list[_Line]]:
        """A file is read again only if it has changed."""
        by_user: defaultdict[int, list[_Line]] = defaultdict(list)
        known, self._lines = self._lines, {}
        for name in self._names(None):
            if (status := self._folder.status(name)) and (uid := self._owner(name, status)) is not None:
                stamp = status.st_ino, status.st_mtime_ns, status.st_size
                old_stamp, lines = known.get(name, (None, []))
                if stamp != old_stamp:
                    data, _ = self._folder.read(name, _MAX_FILE_SIZE) or (b"", None)
                    lines = _split(data)
                self._lines[name] = stamp, lines
                by_user[uid] += lines
        return by_user

    def ids(self, uid: int) -> set[int]:
        """The ids of this user's listings. This is much quicker than reading those."""
        files = (self._folder.read(name, _MAX_FILE_SIZE) for name in self._names(uid))
        return {int(digits) for file in files if file for digits in _ID.findall(file[0])}

    def find(self, job_id: int, uid: int | None = None) -> Listing | None:
        return self.find_all([job_id], uid).get(job_id)

    def find_all(self, job_ids: Collection[int], uid: int | None = None) -> dict[int, Listing]:
        """Those of these jobs that are listed, for this user or for any."""
        kinds = {_kind(job_id) for job_id in job_ids}
        names = [name for name in self._names(uid) if name.partition(".")[0] in kinds]
        return {each.id: each for name in names for each in self._read(name, job_ids) if uid in (None, each.uid)}

    def with_orders(self, uid: int) -> list[Listing]:
        """This user's listings for which an operator has given an order."""
        return [each for name in self._names(uid) for each in self._read(name, containing=b'"order":')]

    def gaps(self, uid: int) -> Iterator[tuple[int, int]]:
        """The first and last id of each range for which this user has no file, and so no listing."""
        numbers = (whole(name.partition(".")[0].removeprefix(_KIND)) for name in self._names(uid))
        first = 0
        for number in sorted(number for number in numbers if number is not None):
            if first < number * _IDS_PER_FILE:
                yield first, number * _IDS_PER_FILE - 1
            first = (number + 1) * _IDS_PER_FILE
        yield first, LAST_ID

    def stamp(self, uid: int) -> frozenset[tuple[str, int, int]]:
        """A value that changes whenever this user's listings do."""
        statuses = ((name, self._folder.status(name)) for name in self._names(uid))
        return frozenset((name, status.st_ino, status.st_mtime_ns) for name, status in statuses if status)

    def change(self, mutex: HeldMutex, uid: int, listings: Iterable[Listing], removed: Iterable[int] = ()) -> None:
        """Add or replace some of a user's listings, and remove others. Root may do that for any user."""
        changes: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        for listing in listings:
            changes[_kind(listing.id)][listing.id] = _encode(listing)
        for job_id in removed:
            changes[_kind(job_id)][job_id] = b""
        with self._folder.explained("write to"):
            for kind, lines in changes.items():
                self._rewrite(self._name_for(kind, uid), uid, lines)

    def _rewrite(self, name: str, uid: int, changed: dict[int, bytes]) -> None:
        data, _ = self._folder.read(name, _MAX_FILE_SIZE) or (b"", None)
        starts = [b'{"version":%d,"id":%d,' % (VERSION, job_id) for job_id in changed]
        kept = data
        if len(starts) > 1 or starts[0] in data:
            kept = b"".join(line for line in data.splitlines(keepends=True) if _id_in(line) not in changed)
        new = b"".join([kept, b"\n" if kept[-1:] not in (b"", b"\n") else b"", *changed.values()])
        if new and (not data or len(new) // _CHECKED_EVERY > len(data) // _CHECKED_EVERY):
            self._require_room(uid, is_new_file=not data)
        if not new:
            self._folder.remove(name)
        elif new != data:
            self._folder.write(name, new, owner=None if self._folder.writes_for(uid) else uid)

    def _require_room(self, uid: int, *, is_new_file: bool) -> None:
        sizes = [status.st_size for name in self._names(uid) if (status := self._folder.status(name))]
        if (is_new_file and len(sizes) >= _MAX_FILES) or sum(sizes) >= _MAX_TOTAL_SIZE:
            raise UsageError(
                "you have as many background jobs as the ledger takes.\nCancel some, or run them as one sweep."
            )

    def _name_for(self, kind: str, uid: int) -> str:
        if self._folder.writes_for(uid):
            return self._folder.own_name(kind, uid)
        names = (name for name in self._names(uid) if name.startswith(f"{kind}."))
        return next((name for name in names if self._owner(name) == uid), f"{kind}.{uid}")

    def _owner(self, name: str, status: os.stat_result | None = None) -> int | None:
        status = status or self._folder.status(name)
        return self._folder.owner(status, name.split(".")[1]) if status else None

    def _names(self, uid: int | None) -> list[str]:
        return [name for name in self._folder.names() if name.startswith(_KIND) and is_of(name, uid)]

    def _read(self, name: str, job_ids: Collection[int] | None = None, containing: bytes = b"") -> Iterator[Listing]:
        """The valid listings in a file, or only those with these ids or with this text."""
        data, status = self._folder.read(name, _MAX_FILE_SIZE) or (b"", None)
        if job_ids is not None and len(job_ids) == 1:
            containing = b'"id":%d,' % next(iter(job_ids))
        if status is None or containing not in data:
            return
        owner = self._owner(name, status)
        for line in data.splitlines():
            if containing in line and (job_id := _id_in(line)) and (job_ids is None or job_id in job_ids):
                yield from _parsed(line, owner)


def _parsed(line: bytes, uid: int | None) -> Iterator[Listing]:
    """The listing on this line, if there is one. Anybody can leave junk in a file with such a name."""
    with suppress(ValueError):
        yield codec.build(Listing, codec.parse(line) | {"uid": uid})


def _split(data: bytes) -> list[_Line]:
    """The lines of jobs that are not cancelled. JSON escapes the quotes in users' text, so that cannot match a key."""
    lines, this_boot = [], b'"boot":"%s"' % system.boot_id().encode()
    for line in data.splitlines():
        if (job_id := _id_in(line)) and b'"order":"cancel"' not in line:
            promoted = _PROMOTED.search(line)
            is_held = b'"held":' in line or b'"order":' in line or this_boot not in line
            lines.append(_Line(-int(promoted[1]) if promoted else 0, job_id, is_held, b'"started":' in line, line))
    return lines


def is_of(name: str, uid: int | None) -> bool:
    """Whether this is the name of a backlog file of this user, or of any."""
    kind, *others = name.split(".")
    return kind.startswith(_KIND) and bool(others) and (uid is None or others[0] == str(uid))


def _kind(job_id: int) -> str:
    return f"{_KIND}{job_id // _IDS_PER_FILE}"


def _id_in(line: bytes) -> int | None:
    match = _ID.match(line)
    return int(match[1]) if match else None


def _encode(listing: Listing) -> bytes:
    line = codec.stored(listing, VERSION)
    if len(line) > MAX_LISTING_SIZE:
        raise UsageError("the job's name, command and log path are too long to be listed.\nShorten them.")
    return line
