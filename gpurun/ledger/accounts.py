"""Each user's summary: what the scheduler needs of the past, so that it never reads the history."""

from collections.abc import Iterable
from typing import NamedTuple

from gpurun import codec, log
from gpurun.ledger.backup import Backup
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.tickets import LAST_ID, id_in

VERSION = 1
_KIND = "account"
_KINDS_WITH_ID = ("lock", "json", "sock", "reservation")


class Account(NamedTuple):
    """What one user's past jobs still mean for scheduling."""

    last_id: int = 0
    usage: float = 0.0  # Decayed GPU-seconds, as of `usage_at`, in seconds since the epoch.
    usage_at: float = 0.0
    boot: str = ""
    released: tuple[tuple[str, float], ...] = ()  # When each GPU was last released, on that boot's clock.
    dead: tuple[int, ...] = ()  # Other users' dead tickets, which we cannot remove and need not read again.


class Accounts:
    """Reads and writes the ledger's accounts, parsing each only when it has changed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._backup = Backup(folder)
        self._parsed: dict[str, tuple[bytes, Account]] = {}

    def all(self, names: Iterable[str]) -> list[tuple[int, Account]]:
        """The uid and account of each valid account file among `names`."""
        loaded = (self._load(name) for name in names if name.startswith(f"{_KIND}."))
        return [pair for pair in loaded if pair is not None]

    def own(self, user: int = 0) -> Account:
        """Our own account or, in enforced mode, the one that root keeps for `user`."""
        loaded = self._load(self._folder.own_name(_KIND, user))
        if loaded is None:
            return Account()
        _, account = loaded
        return account

    def save(self, mutex: HeldMutex, account: Account, user: int = 0) -> None:
        """Write the account that `own` reads. A failure costs some fairness, but must not keep a GPU from release."""
        with log.on_failure(f"cannot save an account in {self._folder.path}", OSError):
            self._folder.write(self._folder.own_name(_KIND, user), codec.stored(account, VERSION))

    def next_id(self, mutex: HeldMutex) -> int:
        """Issue the id of a new job or reservation."""
        job_id = self.last_id() + 1
        while any(self._folder.has(f"{job_id}.{kind}") for kind in _KINDS_WITH_ID):
            job_id += 1
        self.skip_to(mutex, job_id)
        return job_id

    def skip_to(self, mutex: HeldMutex, job_id: int) -> None:
        """Count the ids up to this one as issued."""
        self.save(mutex, self.own()._replace(last_id=job_id))
        self._backup.save_last_id(mutex, job_id)

    def last_id(self) -> int:
        """The highest id that a file's name, an account or the backup file shows to have been issued."""
        names = self._folder.names()
        issued = {job_id for name in names if (job_id := id_in(name, *_KINDS_WITH_ID))}
        issued.add(self._backup.last_id())
        for _, account in self.all(names):
            issued.add(account.last_id)
            issued.update(account.dead)
        # One junk file with a huge number must not use up the ids.
        return max((job_id for job_id in issued if 0 < job_id < LAST_ID // 2), default=0)

    def _load(self, name: str) -> tuple[int, Account] | None:
        """The uid and account in a file, or None if the file is missing or invalid."""
        file = self._folder.read(name)
        if file is None:
            return None
        data, status = file
        cached_data, account = self._parsed.get(name, (None, None))
        if account is None or cached_data != data:
            try:
                account = codec.build(Account, codec.parse(data))
            except ValueError:
                return None
            self._parsed[name] = data, account
        return self._folder.owner(status, name.split(".")[1]), account
