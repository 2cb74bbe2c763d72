"""Copying the logs of a sweep's lines to its output, and writing its messages.

A thread does that, so output that nobody reads, or a stopped terminal, never delays a line. The logs are the buffer.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from gpurun import log
from gpurun.agent import display

_CHUNK_SIZE = 1 << 18
_POLL_INTERVAL = 0.1
_MAX_OPENED_AHEAD = 64  # When the thread is further behind than this, it opens each log only when it gets to it.


class _Log:
    """One attempt's part of a line's log."""

    def __init__(self, number: int, path: str, offset: int) -> None:
        self.path = path
        self._label = b"[%d] " % number
        self._offset = offset
        self._fd: int | None = None
        self._partial_line = b""

    def open(self) -> None:
        with suppress(OSError):  # It has been deleted, and its output with it.
            self._fd = os.open(self.path, os.O_RDONLY | os.O_CLOEXEC) if self._fd is None else self._fd

    def size(self) -> int:
        try:
            return os.stat(self.path if self._fd is None else self._fd).st_size
        except OSError:
            return 0

    def read(self, end: int | None = None) -> bytes | None:
        """The next chunk's whole lines, labelled, or None at the end. Of a progress bar, the last state is kept."""
        self.open()
        size = _CHUNK_SIZE if end is None else min(end - self._offset, _CHUNK_SIZE)
        chunk = os.pread(self._fd, size, self._offset) if self._fd is not None and size > 0 else b""
        if not chunk:
            return None
        self._offset += len(chunk)
        *lines, rest = (self._partial_line + chunk).split(b"\n")
        # A carriage return at the very end does not count, because a newline may follow it in the next chunk.
        self._partial_line = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        return self._labelled(lines) + (self.rest() if len(self._partial_line) > 4 * _CHUNK_SIZE else b"")

    def rest(self) -> bytes:
        """The line that has no newline yet."""
        line, self._partial_line = self._partial_line, b""
        return self._labelled([line] if line else [])

    def _labelled(self, lines: list[bytes]) -> bytes:
        return b"".join(b"%s%s\n" % (self._label, line.rstrip(b"\r").rpartition(b"\r")[2]) for line in lines)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class Output:
    """Writes labelled lines to `output_fd` and messages to `message_fd`, in order. No method waits for that."""

    def __init__(self, output_fd: int, message_fd: int) -> None:
        self._output_fd = output_fd
        self._message_fd = message_fd
        self._steps: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._followed: dict[int, _Log] = {}  # The caller's view, by line number.
        self._copied: list[_Log] = []  # The thread's view.
        self._screen = display.OwnStderr()
        self._bar = self._drawn = ""
        self._has_failed = False  # Nobody will ever read the output.
        self._last_complaint = ""
        self._thread = threading.Thread(target=self._run, daemon=True)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTTOU})
        try:  # The thread inherits that mask, so signals interrupt the main thread.
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def follow(self, number: int, path: str, offset: int) -> None:
        followed = self._followed[number] = _Log(number, path, offset)
        if self._steps.qsize() < _MAX_OPENED_AHEAD:
            followed.open()
        self._steps.put(lambda: self._copied.append(followed))

    def finish(self, number: int) -> None:
        """Copy what the line has written so far, and no more. A process that it has left may write for ever."""
        if followed := self._followed.pop(number, None):
            self._steps.put(partial(self._copy_rest, followed, followed.size()))

    def say(self, text: str | Callable[[], str]) -> None:
        """`text` may be a function, which the thread then calls."""
        self._steps.put(lambda: self._say(text() if callable(text) else text))

    def show_bar(self, text: str) -> None:
        self._bar = text

    def close(self, then: Callable[[], object] | None = None) -> None:
        """End the thread when it has written everything. It calls `then` at that point."""
        self._bar = ""
        for number in list(self._followed):
            self.finish(number)
        self._steps.put(self._clear_bar)
        if then:
            self._steps.put(then)
        self._steps.put(None)

    def wait(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    # The rest runs in the thread.

    def _run(self) -> None:
        is_behind = False
        while True:
            try:
                step = self._steps.get(timeout=0 if is_behind else _POLL_INTERVAL)
            except Empty:
                step = self._draw_bar
            if step is None:
                return
            try:
                step()
                is_behind = self._steps.empty() and any([self._copy(followed) for followed in self._copied])  # noqa: C419
            except Exception as error:
                log.error("cannot copy a sweep's output", error)
                self._copied, is_behind = [], False

    def _copy(self, followed: _Log, end: int | None = None) -> bool:
        """Copy one chunk, and return whether there was any."""
        data = None if self._has_failed else followed.read(end)
        self._write(data or b"")
        return data is not None

    def _copy_rest(self, followed: _Log, end: int) -> None:
        while self._copy(followed, end):
            pass
        self._write(followed.rest())
        followed.close()
        self._copied = [other for other in self._copied if other is not followed]

    def _write(self, data: bytes) -> None:
        if data and not self._has_failed:
            self._clear_bar()
            try:
                display.write_all(self._output_fd, data)
            except OSError as error:
                self._has_failed = isinstance(error, BrokenPipeError)
                self._say_once(f"cannot write the sweep's output: {error.strerror}. Each line still has its own log.")

    def _say_once(self, text: str) -> None:
        if text != self._last_complaint:
            self._last_complaint = text
            self._say(text)

    def _say(self, text: str) -> None:
        self._clear_bar()
        with suppress(OSError):  # A closed or full stderr is no reason to stop.
            display.write_all(self._message_fd, f"gpurun: {text}\n".encode(errors="replace"))

    def _draw_bar(self) -> None:
        if self._bar and self._bar != self._drawn and self._screen.is_watched():
            self._drawn = self._bar
            display.redraw(self._screen, self._drawn)

    def _clear_bar(self) -> None:
        if self._drawn:
            display.redraw(self._screen, "")
            self._drawn = ""
