"""Starting a call's process, and collecting what it leaves. The caller may have threads, so nothing here forks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import IO, NamedTuple

from gpurun.executor import worker
from gpurun.executor.pickling import Outcome, PickledCall
from gpurun.host import interpreter, processes
from gpurun.host.daemon import above_stdio
from gpurun.host.processes import ProcessHandle
from gpurun.model.request import Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted


class CallerState(NamedTuple):
    """What a call's process takes from the program, as it was when the call was submitted."""

    environment: dict[str, str]
    directory: str
    path: list[str]
    argv: list[str]

    @classmethod
    def current(cls) -> "CallerState":
        path = [entry for entry in sys.path if isinstance(entry, str)]  # Imports ignore any other entry.
        return cls(dict(os.environ), os.getcwd(), path, list(sys.argv))


class CallProcess:
    """A fresh Python that waits for a grant, and then runs one call. It dies with the thread that started it.

    It stays in the caller's process group, so that the terminal's Ctrl-C and Ctrl-Z reach it.
    """

    def __init__(self, call: PickledCall, caller: CallerState, request: Request) -> None:
        self.mark = processes.new_mark()
        with ExitStack() as temporary, ExitStack() as kept:
            call_file = temporary.enter_context(_temporary_file())
            pickle.dump(worker.Setup(os.getpid(), self.mark, request, caller.path, caller.argv), call_file)
            call_file.writelines(call)
            call_file.seek(0)
            self._outcome_file = kept.enter_context(_temporary_file())
            self._channel, theirs = Channel.pair()
            kept.enter_context(closing(self._channel))
            temporary.enter_context(closing(theirs))
            self._process = _start(caller, [theirs.fileno(), call_file.fileno(), self._outcome_file.fileno()])
            self._files = kept.pop_all()
        self.pid = self._process.pid
        self._handle = ProcessHandle(self.pid)

    def fds(self) -> list[int]:
        """The descriptor that is readable once the process has ended. If there is none, `status` must be polled."""
        return [] if self._handle.fd is None else [self._handle.fd]

    def status(self) -> int | None:
        """The exit status or minus the signal, or None while the process is alive."""
        return self._process.poll()

    def pass_on(self, granted: Granted, locks: Sequence[int]) -> None:
        self._channel.send(granted, locks)

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._process.kill()

    def outcome(self) -> Outcome | None:
        """What the ended process has stored, or None if it did not get that far."""
        self._outcome_file.seek(0)
        try:
            outcome: Outcome = pickle.load(self._outcome_file)
        except (EOFError, pickle.UnpicklingError):
            return None
        return outcome

    def reap(self) -> None:
        """Wait for the process to end, and close its files."""
        self._process.wait()
        self._handle.close()
        self._files.close()


def _temporary_file() -> IO[bytes]:
    """A file with no name, so that nothing is left behind however the program ends."""
    with tempfile.TemporaryFile() as file:
        return open(above_stdio(os.dup(file.fileno())), "r+b")


def _start(caller: CallerState, fds: list[int]) -> "subprocess.Popen[bytes]":
    # Unlike gpurun's own helpers, this Python is not isolated, because it has to import the caller's packages.
    path = [*caller.path, *interpreter.our_folders()]
    code = f"import sys; sys.path[:] = {path!a}; __import__({worker.__name__!a}, fromlist=['main']).main()"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # As multiprocessing does.
    # The process unblocks SIGINT once it has started, so that an early Ctrl-C prints no traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            [sys.executable, *flags, "-c", code, *map(str, fds)],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            cwd=caller.directory,
            env=caller.environment,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
