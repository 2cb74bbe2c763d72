"""The Python API: a lease for this process."""

import json
import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from gpurun.agent import options
from gpurun.client.in_process import OwnLease
from gpurun.errors import GpurunError, Unavailable
from gpurun.host import interpreter
from gpurun.model.request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """As on gpurun's command line. Sizes and durations need their units: "10G", "30m"."""

    gpus: int | Literal["all"]
    exclusive: bool
    shared: bool
    fraction: str | float | Fraction | None
    gpu_memory: str | None
    devices: str | int | Sequence[str | int] | None
    among: str | int | Sequence[str | int] | None
    prefer: str | int | Sequence[str | int] | None
    pool: str | None
    gpu_model: str | None
    min_gpu_memory: str | None
    wait: bool
    wait_timeout: str | timedelta | None
    time: str | timedelta | None
    deadline: str | timedelta | datetime | None
    priority: Literal["low", "normal", "high"]
    preemptible: bool
    after: int | Sequence[int] | None
    name: str | None
    ids: Literal["index", "uuid"] | None
    no_port: bool
    quiet: bool


@dataclass(frozen=True)
class Lease:
    """`indices` are nvidia-smi's. To CUDA, the GPUs are 0, 1, ... in this order."""

    id: int
    indices: list[int]
    uuids: list[str]


class _Holder:
    """The mask belongs to the whole process, so its threads and nested blocks share one lease."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.own: OwnLease | None = None
        self.earlier: OwnLease | None = None
        self.users = 0


_ONE_LAUNCH = 5.0  # Another thread may be about to get, without waiting, the lease that we will share.
_holder = _Holder()
os.register_at_fork(after_in_child=lambda: _Holder.__init__(_holder))  # A child is part of the job, and no holder.


def acquire(**keywords: "Unpack[Options]") -> Lease:
    """Lease GPUs until this process ends. Call it before anything uses CUDA. Calling it again gives the same lease."""
    request, quiet = _request(dict(keywords))
    patience = -1 if request.wait and request.wait_timeout is None else max(request.wait_timeout or 0, _ONE_LAUNCH)
    if not _holder.lock.acquire(timeout=patience):
        raise Unavailable("another thread of this process is still waiting for a GPU.")
    try:
        if _holder.own is None:
            _holder.own = OwnLease(request, quiet, _holder.earlier)
        else:
            _holder.own.check_serves(request)
            _holder.own.enter()
        _holder.users += 1
        granted = _holder.own.granted
    finally:
        _holder.lock.release()
    return Lease(granted.id, [int(label.partition(":")[0]) for label in granted.labels], list(granted.uuids))


@contextmanager
def lease(**keywords: "Unpack[Options]") -> Iterator[Lease]:
    """Lease GPUs for a block, and restore the environment after it.

    CUDA cannot be shut down, so once this process has used it, the lease lasts until the process ends.
    """
    held, pid = acquire(**keywords), os.getpid()
    try:
        yield held
    finally:
        if os.getpid() == pid:
            with _holder.lock:
                _holder.users -= 1
                if _holder.users == 0 and _holder.own and _holder.own.leave():
                    _holder.earlier, _holder.own = _holder.own, None


def status() -> dict[str, Any]:
    """What `gpuctl status --json` prints."""
    words = [*interpreter.calling("gpurun.cli.entry", "gpuctl"), "status", "--json"]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not done.stdout:
        raise GpurunError(done.stderr.decode(errors="replace").strip().removeprefix("gpuctl: "))
    return dict(json.loads(done.stdout))


def _request(keywords: dict[str, Any]) -> tuple[Request, bool]:
    if unknown := keywords.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: _text(value) for name, value in keywords.items() if value is not None}

    def retype(*added: str, instead: object = ()) -> str:
        pairs = zip(map(options.option_for, added[::2]), added[1::2], strict=True)
        return ", ".join(f"{option.name}={example!r}" for option, example in pairs if option)

    return options.request_for_process([options.from_command_line(given, retype), *options.below_command_line()])


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float):
        return str(Fraction(value).limit_denominator(1_000_000))
    return ",".join(map(str, value)) if isinstance(value, Sequence) and not isinstance(value, str) else str(value)
