"""The audit trail: one JSON line for each change that a person has made to the queue or the installation."""

from typing import NamedTuple

from gpurun import codec
from gpurun.ledger import journal
from gpurun.ledger.folder import Folder

VERSION = 1
_KIND = "audit"
_KEEP = 8  # Rotated files for each user, so that nobody's entries can push out another's.


class Entry(NamedTuple):
    """One change. `time` is in seconds since the epoch."""

    time: float
    uid: int  # Who made it.
    action: str  # The name of gpuctl's command.
    subject: str  # What was changed, as text for people.
    reason: str = ""
    sudo_uid: int | None = None  # The user who became root to make it.
    owner: int | None = None  # Whose jobs or reservation it was about.
    ids: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()  # Labels.


def append(folder: Folder, entry: Entry) -> None:
    """Raises OSError."""
    journal.append(folder, _KIND, entry.uid, codec.stored(entry, VERSION), keep=_KEEP)


def read(folders: list[Folder], since: float) -> list[Entry]:
    """The entries from `since` on, the oldest first."""
    files = [file for folder in folders for file in journal.files(folder, _KIND) if file.written_since(since)]
    entries = (entry for file in files for entry in journal.read(file, Entry) if entry.time >= since)
    return sorted(entries, key=lambda entry: entry.time)
