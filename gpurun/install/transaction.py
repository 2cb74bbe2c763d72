"""Changes to the machine that are all undone if one of them fails, or if we are interrupted."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpurun.errors import GpurunError

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Transaction:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._backups: list[str] = []

    def on_failure(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def make_folder(self, path: str) -> None:
        for folder in missing_folders(path):
            self.on_failure(Path(folder).rmdir)
            os.mkdir(folder, 0o755)

    def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """In one step, so that whatever runs meanwhile finds the old file or the new. A setuid bit is set last."""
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
        self.make_folder(os.path.dirname(path))
        draft = _beside(path)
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
        backup = _beside(path)
        os.link(path, backup, follow_symlinks=False)
        self._backups.append(backup)
        self.on_failure(lambda: os.rename(backup, path))

    def _finish(self, failed: bool) -> None:
        for undo in reversed(self._undo) if failed else ():
            with suppress(OSError, GpurunError):  # One that fails must not keep the rest from being undone.
                undo()
        for backup in self._backups:
            Path(backup).unlink(missing_ok=True)


def missing_folders(path: str) -> list[str]:
    """The outermost first."""
    return [str(folder) for folder in reversed((Path(path), *Path(path).parents)) if not folder.exists()]


def _beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".gpurun-{os.urandom(6).hex()}")


@contextmanager
def transaction() -> Iterator[Transaction]:
    def interrupt(number: int, _: object) -> None:
        raise GpurunError(f"interrupted by {signal.Signals(number).name}.")

    changes, failed = Transaction(), True
    with ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o022))
        for number in _INTERRUPTS:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            yield changes
            failed = False
        except (OSError, GpurunError) as error:
            where = f"{error.filename2 or error.filename}: " if isinstance(error, OSError) and error.filename else ""
            cause = f"{where}{error.strerror}." if isinstance(error, OSError) else str(error)
            raise GpurunError(f"{cause}\nEverything was put back as it was.") from None
        finally:
            for number in _INTERRUPTS:
                signal.signal(number, signal.SIG_IGN)
            changes._finish(failed)
