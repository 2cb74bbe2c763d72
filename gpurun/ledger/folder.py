"""Safe reading and writing in a sticky folder that every user can write to or, in enforced mode, in root's."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from gpurun import paths
from gpurun.errors import LedgerError
from gpurun.units import whole

MUTEX = "mutex"
_DRAFT = ".draft."
_FILE_LIMIT = 1 << 20
_CAREFUL = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC


class Folder:
    """Follows no link, waits on no FIFO, sets every mode itself, and never creates a file that may exist."""

    def __init__(self, path: str, *, follow: bool) -> None:
        self.path = path
        self.root_only = path == paths.ENFORCED_LEDGER
        self._flags = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC | (0 if follow else os.O_NOFOLLOW)
        self.fd = self._open()

    def _open(self) -> int:
        with self.explained("open"):
            try:
                fd = os.open(self.path, self._flags)
            except FileNotFoundError:
                _create(self.path, self.root_only)
                fd = os.open(self.path, self._flags)
        if self.root_only and ((status := os.fstat(fd)).st_uid != 0 or status.st_mode & 0o022):
            raise LedgerError(
                f"the ledger {self.path} can be written by others than root, so nothing in it can be believed.\n"
                "Move it away, and install again: sudo gpuctl install"
            )
        with suppress(OSError):  # systemd-tmpfiles leaves a locked folder alone, however old a job's files get.
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return fd

    def close(self) -> None:
        os.close(self.fd)

    def refresh(self) -> None:
        """If somebody has removed or replaced the folder, what we hold is a private queue: move to the real one."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self.fd), os.stat(self.path)):
                return
        old, self.fd = self.fd, self._open()
        os.close(old)

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LedgerError(
                f"cannot {action} the ledger {self.path}: {error.strerror}.\n{_fix(self, error)}"
            ) from None

    def names(self) -> list[str]:
        with self.explained("list"):
            return os.listdir(self.fd)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False)

    def status(self, name: str) -> os.stat_result | None:
        """Of a regular file. Anything else counts as absent."""
        try:
            found = os.stat(name, dir_fd=self.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None
        return found if stat.S_ISREG(found.st_mode) else None

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        """An existing regular file."""
        if self.status(name) is None:
            raise FileNotFoundError(errno.ENOENT, f"{name} is missing or is not a plain file")
        fd = os.open(name, flags | _CAREFUL, dir_fd=self.fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):  # Swapped since we looked.
            os.close(fd)
            raise FileNotFoundError(errno.ENOENT, f"{name} is not a plain file")
        return fd

    def read(self, name: str) -> tuple[bytes, os.stat_result] | None:
        """The contents, cut at the size limit, or None if there is no such regular file that we may read."""
        try:
            fd = self.open(name)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENXIO):
                return None
            raise
        try:
            found = os.fstat(fd)
            return os.read(fd, min(found.st_size, _FILE_LIMIT)), found
        finally:
            os.close(fd)

    def create(self, name: str, flags: int = os.O_RDWR, mode: int = 0o644) -> int:
        # Without O_EXCL, fs.protected_regular refuses O_CREAT on another user's file, even to root.
        fd = os.open(name, flags | os.O_CREAT | os.O_EXCL | _CAREFUL, mode, dir_fd=self.fd)
        os.fchmod(fd, mode)
        return fd

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        """Replace a file of our own in one step."""
        with self._draft(name, data, 0o644, durable) as draft:
            os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        if durable:
            os.fsync(self.fd)

    def provide(self, name: str) -> None:
        """Make a file to lock, unless there is one. Nobody ever sees it with the umask's mode."""
        with self._draft(name, b"", self.lock_mode(0o666), False) as draft, suppress(FileExistsError):
            os.link(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    @contextmanager
    def _draft(self, name: str, data: bytes, mode: int, durable: bool) -> Iterator[str]:
        draft = f"{_DRAFT}{name}.{os.urandom(6).hex()}"
        try:
            with open(self.create(draft, mode=mode), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        finally:
            self.remove(draft)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.fd)

    def tidy(self, names: Iterable[str], now: float) -> None:
        """Remove our own drafts that a crash left behind."""
        for name in names:
            status = self.status(name) if name.startswith(_DRAFT) else None
            if status and status.st_uid == os.geteuid() and abs(now - status.st_mtime) > 3600:
                self.remove(name)

    def lock_mode(self, mode: int) -> int:
        """Even a read-only descriptor can block a lock, so in enforced mode no user gets one."""
        return 0o600 if self.root_only else mode

    def writes_for(self, uid: int) -> bool:
        return os.geteuid() == (0 if self.root_only else uid)

    def owner(self, status: os.stat_result, told: object) -> int:
        """Whom a file is about. What its name or a field has `told` counts only where root alone can write."""
        uid = whole(told, 10) if isinstance(told, str) else told
        return uid if self.root_only and isinstance(uid, int) else status.st_uid

    def own_name(self, kind: str, user: int = 0) -> str:
        """Our file of a kind or, in enforced mode, the one that root keeps for `user`.

        The usual name can be taken: by junk, or by the same uid in a user namespace.
        """
        uid = os.geteuid()
        for attempt in count():
            name = f"{kind}.{user if self.root_only else uid}" + (f".{attempt}" if attempt else "")
            try:
                found = os.stat(name, dir_fd=self.fd, follow_symlinks=False)
            except FileNotFoundError:
                break
            if stat.S_ISREG(found.st_mode) and found.st_uid == uid and found.st_nlink == 1:
                break
        return name


def _create(path: str, root_only: bool) -> None:
    """mkdir then chmod would let another user in between, to a folder that they cannot write."""
    path = os.path.abspath(path)
    draft = f"{path}.{os.urandom(6).hex()}"
    mutex = os.path.join(draft, MUTEX)
    os.mkdir(draft, 0o700)
    try:
        os.chmod(draft, 0o700)  # The umask may have taken our own rights away.
        # It must not be empty, or the rename of somebody racing us would replace it while we use it.
        os.close(os.open(mutex, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        os.chmod(mutex, 0o600 if root_only else 0o666)
        os.chmod(draft, 0o755 if root_only else 0o1777)
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(mutex)
        os.rmdir(draft)
        if not os.path.isdir(path):
            raise


def _fix(folder: Folder, error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space on that file system, and try again."
    if error.errno == errno.EFBIG:
        return "Raise your file size limit (ulimit -f), and try again."
    if folder.root_only:
        return "An administrator can put it back: sudo gpuctl install"
    if error.errno in (errno.EACCES, errno.EPERM) and os.path.isdir(folder.path):
        return f"Its owner can open it to everyone: chmod 1777 {folder.path}"
    return "It must be a folder that all users can write. If it cannot be, set the same GPURUN_STATE_DIR for everyone."
