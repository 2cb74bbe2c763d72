"""Enforced mode: what a root keeper checks before it believes a request, which any program may have written."""

import os
import socket
from typing import Any

from gpurun import codec
from gpurun.errors import UsageError
from gpurun.host import alarm, processes, users
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.model.request import EXCLUSIVE, PRIORITIES, SHARED, Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest

PATIENCE = 10.0
_SLOWEST_READER = 5.0
_MAX_WORDS = 256
_LONGEST_WORD = 256
_LARGEST = 16 << 10
_LONGEST_TIME = 100 * 365 * 86400.0


class UntrustedChannel(Channel):
    """To a client that may stall, flood or babble. Any of those counts as its hanging up.

    It may have kept a copy of our end, and so can change that end's flags, fill it, or take what we were about to read.
    """

    line_limit = 64 << 10

    def receive(self, *kinds: type, timeout: float | None = None) -> Any:
        try:
            found = super().receive(*kinds, timeout=PATIENCE if timeout is None else timeout)
        except (ValueError, OSError):
            raise EOFError from None
        if found is None and timeout is None:
            raise EOFError
        return found

    def _read(self) -> bytes:
        with alarm.deadline(1):  # Discarding a descriptor that was sent to us can block too.
            return self._socket.recv(self.line_limit, socket.MSG_DONTWAIT)

    def _write(self, data: bytes, fd: int | None) -> None:
        try:
            with alarm.deadline(_SLOWEST_READER):
                while data:
                    ready([self.fileno()], None, writable=True)
                    data = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except OSError:
            self._socket.shutdown(socket.SHUT_RDWR)


def own_process(pid: int) -> ProcessHandle:
    """The caller's, by the kernel's word. It is pinned first, so the answer is not about a later owner of the pid."""
    process = ProcessHandle(pid) if 0 < pid < 2**31 else None
    uids = processes.uids(pid) if process else ()
    if process is None or process.fd is None or not process.alive:
        raise UsageError(f"there is no process {pid}.")
    if set(uids) != {users.caller()}:
        raise UsageError(f"process {pid} is not yours, so you cannot take a lease for it.")
    return process


def vetted(ask: LeaseRequest, fenced: bool) -> LeaseRequest:
    """A client cannot back-date its arrival, and so its place in the queue."""
    check(ask.request)
    _require(_are_words(ask.outer_uuids) and 0 <= ask.program < 2**31, "surroundings")
    return ask._replace(arrived=processes.started_at(os.getpid()), fenced=fenced)


def check(request: Request) -> None:
    """gpurun's own options give no request that fails here, but for very long lists."""
    fraction, allocation = request.fraction, request.allocation
    _require(request.gpus is None or 0 <= request.gpus < 10**6, "number of GPUs")
    # An exclusive job with a booking would be charged for a part of the GPU that it has alone.
    _require(request.mode == SHARED or (request.mode == EXCLUSIVE and not request.booked), "mode")
    _require(fraction is None or (0 < fraction[0] <= fraction[1] and request.memory is None), "fraction")
    _require((request.memory is None or request.memory > 0) and (request.min_memory or 0) >= 0, "memory")
    _require(all(map(_are_words, (request.devices, request.among, request.prefer, request.avoid))), "list of GPUs")
    _require(allocation is None or _are_words((allocation.system, *allocation.gpus)), "allocation")
    _require(len(codec.dumps(request)) <= _LARGEST, "size")  # As stored, since everyone else must read it.
    _require(request.time is None or is_period(request.time), "time limit")
    _require(0 <= (request.wait_timeout or 0) <= _LONGEST_TIME, "timeout")
    _require(request.deadline is None or (request.time is not None and abs(request.deadline) < 1e12), "deadline")
    _require(request.priority in PRIORITIES.values(), "priority")
    _require(len(request.after) <= 1000 and all(0 <= number < 10**9 for number in request.after), "list of jobs")
    _require(request.ids in (None, "index", "uuid"), "form of mask")


def is_period(seconds: float) -> bool:
    return 0 < seconds <= _LONGEST_TIME


def _are_words(words: tuple[str, ...]) -> bool:
    return len(words) <= _MAX_WORDS and all(len(word) <= _LONGEST_WORD and word.isprintable() for word in words)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UsageError(f"the request's {what} is out of range.\nShorten it, or leave it out.")
