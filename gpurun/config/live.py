"""The machine's configuration, kept up to date while its files are edited."""

import os

from gpurun import log
from gpurun.config import files
from gpurun.errors import ConfigError

_Stamps = dict[str, tuple[int, ...] | None]


class LiveConfig:
    """The last valid configuration, or the default one. `error` says what is wrong with the files as they are now."""

    def __init__(self, ledger: str) -> None:
        self._ledger = ledger
        self._chosen = files.chosen_path()
        self._stamps = self._current_stamps()
        self.current = files.Config()
        self.error: ConfigError | None = None
        try:
            self.current = files.load(*self._stamps)
        except ConfigError as error:
            self.error = error

    def reload(self) -> None:
        """Read the files again if any has changed."""
        stamps = self._current_stamps()
        if stamps != self._stamps:
            self._stamps = stamps
            try:
                self.current, self.error = files.load(*stamps), None
            except ConfigError as error:
                log.warning("the edited policy is invalid, so the previous one stays in force", error)
                self.error = error.with_traceback(None)

    def _current_stamps(self) -> _Stamps:
        return {path: _stamp(path) for path in files.policy_files(self._ledger, self._chosen)}


def _stamp(path: str) -> tuple[int, ...] | None:
    """A value that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:  # Loading the file reports the error.
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
