"""Safe reading and writing in a sticky folder that every user can write to or, in enforced mode, in root's."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TypeVar

from gpurun import codec, log, paths
from gpurun.errors import LedgerError
from gpurun.units import whole

T = TypeVar("T")
MUTEX = "mutex"
_DRAFT_PREFIX = ".draft."
_MAX_FILE_SIZE = 1 << 20
_MAX_DRAFT_AGE = 3600
_ABSENT = -1  # In place of the descriptor of a folder that does not exist.
SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC


class Folder:
    """The open ledger. It follows no link, waits on no FIFO, sets every mode, and never creates over a file."""

    def __init__(self, path: str, *, follow: bool, create: bool = True) -> None:
        """Without `create`, a folder that does not exist reads as empty, and cannot be written.

        Whoever creates the cooperative ledger is its administrator, so a command that only looks must not. Root's
        ledger is created regardless.
        """
        self.path = path
        self.root_only = path == paths.ENFORCED_LEDGER
        self._creates = create or self.root_only
        self._flags = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC | (0 if follow else os.O_NOFOLLOW)
        self.fd = self._open()

    def _open(self) -> int:
        with self.explained("open"):
            try:
                fd = os.open(self.path, self._flags)
            except FileNotFoundError:
                if not self._creates:
                    return _ABSENT
                _create(self.path, self.root_only)
                fd = os.open(self.path, self._flags)
        if self.root_only:
            status = os.fstat(fd)  # Of the descriptor, because the path may lead elsewhere by now.
            if status.st_uid != 0 or status.st_mode & 0o022:
                raise LedgerError(
                    f"the ledger {self.path} can be written by others than root, so nothing in it can be trusted.\n"
                    "Move it away, and install again: sudo gpuctl install"
                )
        # systemd-tmpfiles leaves a locked folder alone, however old a job's files get. The lock is refused while
        # systemd-tmpfiles itself has it, and on file systems that cannot lock a folder.
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return fd

    @property
    def exists(self) -> bool:
        """A folder that was absent is opened as soon as somebody has created it."""
        if self.fd == _ABSENT:
            self.fd = self._open()
        return self.fd != _ABSENT

    def close(self) -> None:
        if self.fd != _ABSENT:
            os.close(self.fd)

    def refresh(self) -> None:
        """Open the folder again if somebody has removed or replaced it. The old one would be a private queue."""
        with suppress(OSError):  # Opening it again creates the folder, or reports the error.
            if os.path.samestat(os.fstat(self.fd), os.stat(self.path)):
                return
        new = self._open()
        self.close()
        self.fd = new

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn an OSError in the block into an error for the user."""
        try:
            yield
        except OSError as error:
            raise LedgerError(
                f"cannot {action} the ledger {self.path}: {error.strerror}.\n{_advice(self, error)}"
            ) from None

    def names(self) -> list[str]:
        with self.explained("list"):
            return os.listdir(self.fd) if self.exists else []

    def has(self, name: str) -> bool:
        """Whether anything has this name, even a link or a folder."""
        return self.exists and os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False)

    def status(self, name: str) -> os.stat_result | None:
        """The status of a regular file, or None. Anything but a regular file counts as absent."""
        if not self.exists:
            return None
        try:
            status = os.stat(name, dir_fd=self.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        """Open an existing regular file. The type is checked first, because merely opening a device can affect it."""
        if self.status(name) is None:
            raise FileNotFoundError(errno.ENOENT, f"{name} is missing or is not a plain file")
        fd = os.open(name, flags | SAFE_OPEN_FLAGS, dir_fd=self.fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):  # Its owner replaced it between the check and the open.
            os.close(fd)
            raise FileNotFoundError(errno.ENOENT, f"{name} is not a plain file")
        return fd

    def read(self, name: str, limit: int = _MAX_FILE_SIZE) -> tuple[bytes, os.stat_result] | None:
        """A file's contents, cut at the size limit, and its status. None if there is no regular file we may read."""
        try:
            fd = self.open(name)
        except OSError as error:
            # EAGAIN means that the file's owner has a lease on it (F_SETLEASE), which hides it as well as its mode can.
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENXIO, errno.EAGAIN):
                return None
            raise
        try:
            status = os.fstat(fd)
            return os.read(fd, min(status.st_size, limit)), status
        finally:
            os.close(fd)

    def load(self, name: str, kind: type[T]) -> tuple[T, os.stat_result] | None:
        """The named tuple in a file, and the file's status. None if the file is missing or invalid."""
        file = self.read(name)
        if file is None:
            return None
        data, status = file
        try:
            return codec.build(kind, codec.parse(data)), status
        except ValueError:
            return None

    def create(self, name: str, flags: int = os.O_RDWR, mode: int = 0o644) -> int:
        """Create a file that does not exist yet, with this mode whatever the umask, and return its descriptor."""
        # Without O_EXCL, fs.protected_regular refuses O_CREAT on another user's file, even to root.
        fd = os.open(name, flags | os.O_CREAT | os.O_EXCL | SAFE_OPEN_FLAGS, mode, dir_fd=self.fd)
        os.fchmod(fd, mode)
        return fd

    def write(self, name: str, data: bytes, *, durable: bool = False, owner: int | None = None) -> None:
        """Replace a file in one step, so that no reader or crash sees a part of it. Only root can name an `owner`."""
        with self._draft(name, data, 0o644, durable, owner) as draft:
            os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        if durable:
            os.fsync(self.fd)

    def provide(self, name: str) -> None:
        """Create an empty file to lock, unless there is one.

        It is linked into place, so that nobody sees it with the umask's mode, and a file that somebody else has just
        created and locked is not replaced.
        """
        with self._draft(name, b"", self.lock_mode(0o666), False) as draft, suppress(FileExistsError):
            os.link(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    @contextmanager
    def replacing(self, name: str, mode: int) -> Iterator[str]:
        """Yield the name of a new empty file, which takes the place of `name` in one step when the block ends."""
        with self._draft(name, b"", mode, False) as draft:
            yield draft
            os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    @contextmanager
    def _draft(self, name: str, data: bytes, mode: int, durable: bool, owner: int | None = None) -> Iterator[str]:
        """Write a temporary file, yield its name, and remove it afterwards."""
        draft = f"{_DRAFT_PREFIX}{name}.{os.urandom(6).hex()}"
        try:
            with open(self.create(draft, mode=mode), "wb") as file:
                file.write(data)
                if owner is not None:
                    os.fchown(file.fileno(), owner, -1)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        finally:
            self.remove(draft)

    def remove(self, name: str) -> None:
        """Remove a file, unless it is gone already, is another user's, or is a folder that has taken the name."""
        try:
            os.unlink(name, dir_fd=self.fd)
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            pass
        except OSError as error:
            log.warning(f"cannot remove {name} from {self.path}", error)

    def tidy(self, names: Iterable[str], now: float) -> None:
        """Remove our own drafts that a crash left behind."""
        for name in names:
            status = self.status(name) if name.startswith(_DRAFT_PREFIX) else None
            if status and status.st_uid == os.geteuid() and abs(now - status.st_mtime) > _MAX_DRAFT_AGE:
                self.remove(name)

    def lock_mode(self, mode: int) -> int:
        """The mode for a lock file: `mode`, or root's alone in enforced mode, as any descriptor can block a lock."""
        return 0o600 if self.root_only else mode

    def writes_for(self, uid: int) -> bool:
        """Whether this process is the one that writes that user's files."""
        return os.geteuid() == (0 if self.root_only else uid)

    def owner(self, status: os.stat_result, stated_uid: object) -> int:
        """The user that a file is about.

        That is the file's owner. The uid stated in its name or in a field counts only where root alone can write.
        """
        uid = whole(stated_uid, 10) if isinstance(stated_uid, str) else stated_uid
        if self.root_only and isinstance(uid, int):
            return uid
        return status.st_uid

    def own_name(self, kind: str, user: int = 0) -> str:
        """The name of our file of this kind or, in enforced mode, of the one that root keeps for `user`.

        Junk, or the same uid in a user namespace, can have taken the usual name. A number is then added to it. A file
        with a second link does not count as ours, because another user could have linked it here from elsewhere.
        """
        uid = os.geteuid()
        usual_name = f"{kind}.{user if self.root_only else uid}"
        if not self.exists:
            return usual_name
        for attempt in count():
            name = f"{usual_name}.{attempt}" if attempt else usual_name
            try:
                status = os.stat(name, dir_fd=self.fd, follow_symlinks=False)
            except FileNotFoundError:
                break
            if stat.S_ISREG(status.st_mode) and status.st_uid == uid and status.st_nlink == 1:
                break
        return name


def _create(path: str, root_only: bool) -> None:
    """Create the ledger under another name, and rename it into place.

    With mkdir and then chmod, another user could arrive between the two, and find a folder that they cannot write.
    """
    path = os.path.abspath(path)
    draft = f"{path}.{os.urandom(6).hex()}"
    mutex = os.path.join(draft, MUTEX)
    os.mkdir(draft, 0o700)
    try:
        os.chmod(draft, 0o700)  # The umask may have taken our own rights away.
        # A rename can replace an empty folder. Without a file in ours, a racing process could replace it while in use.
        os.close(os.open(mutex, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        os.chmod(mutex, 0o600 if root_only else 0o666)
        os.chmod(draft, 0o755 if root_only else 0o1777)
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):  # It may not have been created. If it is there and stays, rmdir reports that.
            os.unlink(mutex)
        os.rmdir(draft)
        if not os.path.isdir(path):  # Otherwise another process has won the race, and we use its folder.
            raise


def _advice(folder: Folder, error: OSError) -> str:
    """A sentence that tells the user how to fix this error."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space on that file system, and try again."
    if error.errno == errno.EMFILE:
        return "Raise your limit on open files (ulimit -n), and try again."
    if error.errno == errno.EFBIG:
        return "Raise your file size limit (ulimit -f), and try again."
    if folder.root_only:
        return "An administrator can put it back: sudo gpuctl install"
    if error.errno in (errno.EACCES, errno.EPERM) and os.path.isdir(folder.path):
        return f"Its owner can open it to everyone: chmod 1777 {folder.path}"
    return "It must be a folder that all users can write. If it cannot be, set the same GPURUN_STATE_DIR for everyone."
