"""Work that may hang, done in a helper process so that it cannot block the keeper."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from gpurun import log
from gpurun.host import daemon, processes, system
from gpurun.host.loop import Loop

_MAX_ANSWER = 4096  # A pipe takes this much in one piece.


class Work(NamedTuple):
    """What a helper does. It goes on if the keeper dies, so `main` must keep a deadline of its own."""

    title: str
    main: Callable[[], str]  # Its result is the answer.
    keep_fds: Collection[int] = ()


def start(work: Work) -> int:
    """Start a helper. Returns a descriptor from which its answer can be read. Raises OSError."""
    ours, theirs = map(daemon.above_stdio, os.pipe())
    try:
        daemon.fork_detached(lambda: _serve(work, theirs))
    except OSError:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    return ours


def _serve(work: Work, answer_fd: int) -> None:
    daemon.close_all_except({answer_fd, *work.keep_fds})
    daemon.default_signals()
    daemon.set_title(work.title)
    processes.set_mark(processes.NO_LEASE)
    log.write_through(None)
    os.chdir("/")
    answer = work.main()
    for fd in work.keep_fds:  # Any locks are free by the time that the keeper has the answer.
        os.close(fd)
    with suppress(BrokenPipeError):  # Nobody waits for the answer.
        os.write(answer_fd, f"{answer}\n".encode()[:_MAX_ANSWER])


class Helper:
    """Calls `on_end` once with the answer. That is None if the helper dies, or does not answer within `timeout`."""

    def __init__(self, loop: Loop, work: Work, timeout: float | None, on_end: Callable[[str | None], None]) -> None:
        self.error: OSError | None = None  # Why it could not be started.
        self._loop = loop
        self._on_end = on_end
        self._fd: int | None = None
        self._give_up_at = None if timeout is None else system.now() + timeout
        try:
            self._fd = start(work)
            loop.watch(self._check, [self._fd])
        except OSError as error:
            log.warning(f"cannot start {work.title}", error)
            self.error, self._give_up_at = error, 0.0
        loop.schedule(self._check, self._give_up_at)

    def close(self) -> None:
        """Stop waiting for the answer. The helper goes on."""
        self._loop.forget(self._check)
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _check(self) -> None:
        answer = os.read(self._fd, _MAX_ANSWER) if self._fd is not None and system.ready([self._fd], 0) else None
        if answer is None and (self._give_up_at is None or system.now() < self._give_up_at):
            return
        self.close()
        self._on_end(answer.decode(errors="replace").removesuffix("\n") if answer else None)
