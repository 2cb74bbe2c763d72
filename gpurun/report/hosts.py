"""The GPUs of several servers, for `gpuctl status --hosts`. What a server answers is not trusted."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from gpurun import __version__, codec
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system
from gpurun.report.documents import HostGpu, HostStatus
from gpurun.text import printable, shorten
from gpurun.units import format_duration

UP, DOWN, TIMEOUT, ERROR = "up", "down", "timeout", "error"
_MAX_HOSTS = 64
_MAX_ANSWER = 32 << 20
_MAX_GPUS = 512
_MAX_TEXT = 200
_POLL = 0.05
_SSH_FAILED = 255
_NOT_FOUND = 127
# A command that ssh starts has no login profile, so the folder of pipx and uv may not be in its PATH.
_REMOTE_COMMAND = """sh -c 'PATH="$PATH:$HOME/.local/bin" exec gpuctl status --json'"""
_SSH = ("ssh", "-T", "-a", "-x", "-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none")


# The parts of `gpuctl status --json` that are read here. Every version has them.


class _Process(NamedTuple):
    """An unmanaged process."""

    user: str | None = None


class _Gpu(NamedTuple):
    """A GPU."""

    label: str
    state: str
    name: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    uuid: str | None = None
    kept_for: int | None = None
    jobs: tuple[int, ...] = ()
    unmanaged: tuple[_Process, ...] = ()


class _Job(NamedTuple):
    """A job or a reservation."""

    id: int
    user: str
    state: str
    uuids: tuple[str, ...] = ()
    started: float | None = None


class _Status(NamedTuple):
    """The whole answer."""

    gpus: tuple[_Gpu, ...]
    jobs: tuple[_Job, ...]
    time: float = 0.0
    gpurun: str = "0.1.0"


def names_in(words: Iterable[str]) -> list[str]:
    """The hosts in lists such as `gpu1,ann@gpu2`. Raises UsageError for one that ssh could take for something else."""
    names = list(dict.fromkeys(name for word in words for name in word.replace(",", " ").split()))
    for name in names:
        if not re.fullmatch(r"[\w\[][\w.@:%/\[\]-]{0,254}", name):
            raise UsageError(f"--hosts {printable(name[:60])} is not a host name.\nFor example: --hosts gpu1,ann@gpu2")
    if not 0 < len(names) <= _MAX_HOSTS:
        raise UsageError(f"--hosts takes from 1 to {_MAX_HOSTS} hosts.\nFor example: --hosts gpu1,ann@gpu2")
    return names


def survey(names: Sequence[str], timeout: float) -> list[HostStatus]:
    """Ask all the hosts at once, and wait for at most `timeout` seconds."""
    deadline = system.now() + timeout
    with ExitStack() as stack:
        calls = [stack.enter_context(closing(_Call(name))) for name in names]
        while sum(call.is_running() for call in calls) and system.now() < deadline:
            time.sleep(_POLL)
        return [call.result(timeout) for call in calls]


class _Call:
    """One ssh. Its output goes to files, because a shared connection that stays open would keep a pipe open too."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._output, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [*_SSH, "--", host, _REMOTE_COMMAND], stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._errors
            )
        except FileNotFoundError:
            raise GpurunError("--hosts needs ssh, which is not installed.\nInstall the OpenSSH client.") from None

    def is_running(self) -> bool:
        """This also ends a call whose answer has grown too long."""
        if self._is_too_long():
            self._process.kill()
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._errors.close()

    def result(self, timeout: float) -> HostStatus:
        status = self._process.poll()
        if self._is_too_long():
            return self._failure(ERROR, f"its answer is longer than {_MAX_ANSWER >> 20} MiB")
        if status is None:
            return self._failure(TIMEOUT, f"no answer within {format_duration(timeout)}")
        if status == _NOT_FOUND:
            return self._failure(ERROR, "gpuctl is not installed there")
        if status:
            return self._failure(DOWN if status == _SSH_FAILED else ERROR, self._complaint() or f"exit {status}")
        try:
            return _summary(self._host, _parse(system.tail(self._output.fileno(), _MAX_ANSWER)))
        except ValueError:
            return self._failure(ERROR, "its answer is not a status that this version of gpurun can read")

    def _is_too_long(self) -> bool:
        return any(os.fstat(file.fileno()).st_size > _MAX_ANSWER for file in (self._output, self._errors))

    def _complaint(self) -> str:
        """gpuctl names the cause in its first line, and ssh in its last."""
        lines = system.tail(self._errors.fileno(), 4096).strip().splitlines() or [""]
        return next((line for line in lines if line.startswith("gpuctl: ")), lines[-1]).strip()

    def _failure(self, state: str, error: str) -> HostStatus:
        return {
            "host": self._host,
            "state": state,
            "error": _text(error),
            "gpurun": None,
            "older": None,
            "free": None,
            "waiting": None,
            "gpus": [],
        }


def _parse(answer: str) -> _Status:
    """A shell's startup file may print a greeting before the status. Raises ValueError."""
    start = answer.rfind("\n{") + 1
    status = codec.build(_Status, codec.parse(answer[start:].encode()))
    if len(status.gpus) > _MAX_GPUS:
        raise ValueError("too many GPUs")
    return status


def _summary(host: str, status: _Status) -> HostStatus:
    owners = {job.id: job.user for job in status.jobs}
    later = [job for job in status.jobs if job.state == "reserved" and (job.started or 0) > status.time]
    reserved_in: dict[str | None, float] = {}
    for job in sorted(later, key=lambda job: -(job.started or 0)):  # The soonest is written last.
        reserved_in |= dict.fromkeys(job.uuids, round((job.started or 0) - status.time))
    gpus = [_gpu(gpu, owners, reserved_in.get(gpu.uuid)) for gpu in status.gpus]
    return {
        "host": host,
        "state": UP,
        "error": None,
        "gpurun": _text(status.gpurun),
        "older": _numbers(status.gpurun) < _numbers(__version__),
        "free": sum(gpu["free"] for gpu in gpus),
        "waiting": sum(job.state == "waiting" for job in status.jobs),
        "gpus": gpus,
    }


def _gpu(gpu: _Gpu, owners: dict[int, str], reserved_in: float | None) -> HostGpu:
    users = [owners.get(job_id) for job_id in gpu.jobs] + [process.user for process in gpu.unmanaged]
    return {
        "label": _text(gpu.label),
        "name": gpu.name and _text(gpu.name),
        "state": _text(gpu.state),
        "free": gpu.state == "idle" and gpu.kept_for is None,
        "reserved_in": reserved_in,
        "memory_total": gpu.memory_total,
        "memory_used": gpu.memory_used,
        "users": sorted({_text(user or "unknown") for user in users}),
    }


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,9}", version[:_MAX_TEXT])]


def _text(text: str) -> str:
    return shorten(printable(text[: _MAX_TEXT + 1]), _MAX_TEXT)
