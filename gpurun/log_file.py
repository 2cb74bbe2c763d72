"""Writing and reading the files of `gpurun.log`."""

import logging
import os
from contextlib import closing, suppress
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from gpurun import __version__
from gpurun.text import printable, shorten

_MAX_SIZE = 256 << 10
_MAX_LINE = 2000


class _Formatter(logging.Formatter):
    """Escapes control characters, because messages and exceptions can quote users' text."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        # Only the first line starts in the first column, so that quoted text cannot pass for another entry.
        return "\n    ".join(shorten(printable(line), _MAX_LINE) for line in lines)


class _Handler(RotatingFileHandler):
    """Creates its file with a given mode, and never follows a link, blocks on a FIFO or writes to stderr."""

    def __init__(self, path: str, mode: int) -> None:
        super().__init__(path, maxBytes=_MAX_SIZE, backupCount=1, delay=True)
        self._file_mode = mode

    def _open(self) -> TextIOWrapper:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
        return open(os.open(self.baseFilename, flags, self._file_mode), "a", encoding="utf-8")

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the entry. A keeper's stderr is its job's."""


def append(path: str, level: int, message: str, cause: BaseException | None, *, public: bool) -> None:
    """Write one entry.

    The file is opened for each entry, because many processes share and rotate it, and a forked child closes the
    descriptors that it inherits. The logger is not registered, so a program that uses the Python API is not affected.
    """
    os.makedirs(os.path.dirname(path), 0o755 if public else 0o700, exist_ok=True)
    process = {"host": os.uname().nodename, "program": Path("/proc/self/comm").read_text(errors="replace").strip()}
    layout = f"%(asctime)s %(host)s %(program)s[%(process)d] {__version__} %(levelname)s: %(message)s"
    with closing(_Handler(path, 0o644 if public else 0o600)) as handler:
        handler.setFormatter(_Formatter(layout, defaults=process))
        logger = logging.Logger("gpurun")
        logger.addHandler(handler)
        logger.log(level, message, exc_info=cause)


def read(path: str) -> list[str]:
    """The lines of a log, oldest first, including those of its rotated file."""
    lines: list[str] = []
    for file in (Path(f"{path}.1"), Path(path)):
        with suppress(FileNotFoundError):  # It may have just been rotated.
            if file.is_file():
                lines += file.read_text(encoding="utf-8", errors="replace").splitlines()
    return lines
