"""Running one line of a sweep, and reading its output."""

import os
from functools import partial

from gpurun.agent.command import Command
from gpurun.background import job_logs
from gpurun.background.lines import Line
from gpurun.background.supervisor import Supervisor
from gpurun.client.job_exec import exec_job
from gpurun.protocol.messages import LeaseRequest

_CHUNK_SIZE = 1 << 20


class Attempt:
    """One attempt at one line. The job writes straight to its own log, and so does not depend on our reading it."""

    def __init__(self, line: Line, job: Command, asked: LeaseRequest, log_path: str) -> None:
        self.line = line
        self.started: float | None = None
        self.past_early_failure = False  # It has run for so long that its GPUs count as working.
        self._write_fd = job_logs.open_log(log_path)
        self._read_fd = os.open(log_path, os.O_RDONLY | os.O_CLOEXEC)
        os.lseek(self._read_fd, 0, os.SEEK_END)  # The log may hold the output of an earlier attempt.
        self._partial_line = b""
        self.job = Supervisor(asked, partial(exec_job, job, request=asked.request), self._write_fd)

    def new_output(self) -> list[bytes]:
        """The whole lines in the next chunk of the log. Of a progress bar, only its last state is kept."""
        data = self._partial_line + os.read(self._read_fd, _CHUNK_SIZE)
        *whole_lines, rest = data.split(b"\n")
        # A carriage return at the very end does not count, because a newline may follow it in the next chunk.
        last_redraw = rest.rfind(b"\r", 0, -1) + 1
        self._partial_line = rest[last_redraw:]
        is_last_line = self.job.done and self._partial_line and self.all_read
        if is_last_line or len(self._partial_line) > _CHUNK_SIZE:
            whole_lines.append(self._partial_line)
            self._partial_line = b""
        return [text.rstrip(b"\r").rpartition(b"\r")[2] for text in whole_lines]

    @property
    def all_read(self) -> bool:
        """Whether everything that is in the log so far has been read."""
        return os.lseek(self._read_fd, 0, os.SEEK_CUR) >= os.fstat(self._read_fd).st_size

    def close(self) -> None:
        os.close(self._write_fd)
        os.close(self._read_fd)
