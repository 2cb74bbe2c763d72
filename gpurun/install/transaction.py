"""Changes to the machine that are all undone if one of them fails, or if the process is interrupted."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpurun import log
from gpurun.errors import GpurunError

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Transaction:
    """Makes changes to files, and remembers how to undo each."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._backups: list[str] = []

    def on_failure(self, undo: Callable[[], object]) -> None:
        """Call `undo` if the transaction fails. The latest change is undone first."""
        self._undo.append(undo)

    def make_folder(self, path: str) -> None:
        for folder in missing_folders(path):
            self.on_failure(Path(folder).rmdir)
            os.mkdir(folder, 0o755)

    def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Replace a file atomically. Its mode, which may have the setuid bit, is set only after the data is written."""
        with (
            self._replacing(path) as draft,
            open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0), "wb") as file,
        ):
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())

    def link(self, path: str, target: str) -> None:
        with self._replacing(path) as draft:
            os.symlink(target, draft)

    def copy(self, path: str, source: str) -> None:
        if os.path.islink(source):
            self.link(path, os.readlink(source))
        else:
            self.write(path, Path(source).read_bytes(), os.stat(source).st_mode & 0o777)

    def remove(self, path: str) -> None:
        if os.path.lexists(path):
            self._back_up(path)
            os.unlink(path)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        """Yield a temporary path for the block to create, and then rename that to `path`."""
        self.make_folder(os.path.dirname(path))
        draft = _temporary_path_beside(path)
        try:
            yield draft
            if os.path.lexists(path):
                self._back_up(path)
            else:
                self.on_failure(Path(path).unlink)
            os.rename(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _back_up(self, path: str) -> None:
        backup = _temporary_path_beside(path)
        os.link(path, backup, follow_symlinks=False)
        self._backups.append(backup)
        self.on_failure(lambda: os.rename(backup, path))

    def _roll_back(self) -> bool:
        """Undo every change that can be undone, and return whether that was all of them."""
        complete = True
        for undo in reversed(self._undo):
            try:
                with suppress(FileNotFoundError):  # An undo is registered before its change is made.
                    undo()
            except (OSError, GpurunError) as error:
                log.warning("cannot undo a change", error)
                complete = False
        return complete

    def _delete_backups(self) -> None:
        for backup in self._backups:
            Path(backup).unlink(missing_ok=True)


def missing_folders(path: str) -> list[str]:
    """The folders that must be created for the folder `path` to exist, outermost first."""
    outermost_first = reversed([Path(path), *Path(path).parents])
    return [str(folder) for folder in outermost_first if not folder.exists()]


def _temporary_path_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".gpurun-{os.urandom(6).hex()}")


@contextmanager
def transaction() -> Iterator[Transaction]:
    """Yield a Transaction, and undo its changes if the block fails or is interrupted by a signal."""
    changes = Transaction()
    with ExitStack() as stack:
        old_umask = os.umask(0o022)
        stack.callback(os.umask, old_umask)
        for signum in _INTERRUPTS:
            old_handler = signal.signal(signum, _raise_interrupted)
            stack.callback(signal.signal, signum, old_handler)
        try:
            yield changes
            _ignore_interrupts()
        except BaseException as error:
            _ignore_interrupts()  # A second signal must not stop the rollback half way.
            if changes._roll_back():
                changes._delete_backups()
                outcome = "Everything was put back as it was."
            else:  # A backup may now be the only copy of a file.
                outcome = f"Some changes could not be undone. {log.HINT}"
            if isinstance(error, OSError | GpurunError):
                raise GpurunError(f"{_describe(error)}\n{outcome}") from None
            raise
        changes._delete_backups()


def _ignore_interrupts() -> None:
    for signum in _INTERRUPTS:
        signal.signal(signum, signal.SIG_IGN)


def _raise_interrupted(signum: int, _frame: object) -> None:
    raise GpurunError(f"interrupted by {signal.Signals(signum).name}.")


def _describe(error: OSError | GpurunError) -> str:
    if not isinstance(error, OSError):
        return str(error)
    if error.filename:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    return f"{error.strerror}."
