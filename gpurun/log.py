"""The log of gpurun's own processes, most of which have no terminal to report to.

Nothing is written while all is well, unless GPURUN_DEBUG is set. Importing `logging` would slow every launch, so
`gpurun.log_file` is imported only when there is something to write.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpurun import paths

HINT = "For the details: gpuctl doctor --log"
_DEBUG, _WARNING, _ERROR = 10, 30, 40  # The levels of `logging`.

_debugging = os.environ.get("GPURUN_DEBUG", "").lower() in ("1", "true", "yes", "on")
_public_path: str | None = None
_run_write: Callable[[Callable[[], None]], object] | None = None
_postponed: list[tuple[int, str, BaseException | None]] | None = None


def user_path() -> str:
    """This user's log. Root may have another user's HOME, as after `sudo -E`, and must not create files there."""
    folder = paths.state_folder()
    if os.geteuid() == 0 and _owner_of(folder) != 0:
        folder = os.path.expanduser("~root/.local/state/gpurun")
    return os.path.join(folder, "gpurun.log")


def _owner_of(path: str) -> int:
    """The owner of `path`, or of its nearest ancestor that exists."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.lstat(path).st_uid


def root_path(uid: int) -> str:
    """Where root's keeper logs while it serves this user."""
    return os.path.join(paths.ROOT_LOGS, f"{uid}.log")


def use_public_file(path: str) -> None:
    """Log to a file that everyone can read, instead of this user's private one."""
    global _public_path
    _public_path = path


def write_through(run: Callable[[Callable[[], None]], object] | None) -> None:
    """Have `run` call the function that writes each entry, so that a hung home folder cannot block this process."""
    global _run_write
    _run_write = run


def is_debugging() -> bool:
    return _debugging


def enable_debugging() -> None:
    global _debugging
    _debugging = True


def debug(message: str) -> None:
    if _debugging:
        _write(_DEBUG, message, None)


def warning(message: str, cause: BaseException | None = None) -> None:
    """Something failed, and gpurun goes on without it."""
    _write(_WARNING, message, cause)


def error(message: str, cause: BaseException) -> None:
    """An exception that no code expected."""
    _write(_ERROR, message, cause)


def origin_of(cause: BaseException) -> str:
    """The exception's type and the line that raised it, by which a repeated error can be logged only once."""
    traceback = cause.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    place = f"{traceback.tb_frame.f_code.co_filename}:{traceback.tb_lineno}" if traceback else ""
    return f"{type(cause).__name__} {place}"


@contextmanager
def on_failure(message: str, *errors: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but log the error as a warning. Use it for failures that are not routine."""
    try:
        yield
    except errors as cause:
        warning(message, cause)


@contextmanager
def postponed() -> Iterator[None]:
    """Write the block's entries only after it. A home folder can be slow, so nothing is logged while others wait."""
    global _postponed
    outer = _postponed
    entries = _postponed = []
    try:
        yield
    finally:
        _postponed = outer
        for entry in entries:
            _write(*entry)


def _write(level: int, message: str, cause: BaseException | None) -> None:
    if _postponed is not None:
        _postponed.append((level, message, cause))
    elif _run_write:
        _run_write(lambda: _append(level, message, cause))
    else:
        _append(level, message, cause)


def _append(level: int, message: str, cause: BaseException | None) -> None:
    # A process that is out of descriptors or memory, or whose files were removed, must go on without a log.
    with suppress(OSError, ImportError, MemoryError):
        from gpurun import log_file

        log_file.append(_public_path or user_path(), level, message, cause, public=_public_path is not None)
