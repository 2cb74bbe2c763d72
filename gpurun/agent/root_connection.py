"""Enforced mode: making calls to root."""

import os
from contextlib import closing
from functools import cache
from typing import Any, TypeVar

from gpurun import paths
from gpurun.agent import launcher
from gpurun.errors import GpurunError
from gpurun.host import cgroups, processes
from gpurun.host.system import ready
from gpurun.protocol import root_calls, wire
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Refused, Reply

T = TypeVar("T")


class RootConnection:
    """A connection to a root process, which is started through the setuid launcher when it is needed."""

    def __init__(self) -> None:
        self._channel: Channel | None = None

    def start(self) -> Channel:
        """Start a root process, unless one is connected."""
        if self._channel is None or ready([self._channel.fileno()], 0):  # Root closes a connection that is idle.
            self.close()
            self._channel = launcher.launch(None)
        return self._channel

    def call(self, message: Any, answer_type: type[T]) -> T:
        """Root's answer. Raises its refusal."""
        return _exchange(self.start(), message, answer_type)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None


def leave_job(pid: int) -> None:
    """Take one of our processes out of the job that it was started in, in either mode."""
    processes.set_mark(processes.NO_LEASE, pid)
    if paths.is_enforced() and f"/{paths.JOB_CGROUP}" in (cgroups.of(pid) or ""):
        with closing(RootConnection()) as root:
            root.call(root_calls.Leave(pid), Reply)


@cache
def protocol_version() -> int:
    """The protocol version of root's copy of gpurun, from its answer to a call that changes nothing."""
    with closing(launcher.launch(None)) as channel:
        _exchange(channel, root_calls.Inspect(os.getpid()), root_calls.Inspected)
        return channel.peer_version or wire.FIRST_VERSION


def _exchange(channel: Channel, message: Any, answer_type: type[T]) -> T:
    channel.send(message)
    try:
        answer: T | Refused = channel.receive(answer_type, Refused)
    except EOFError:
        raise GpurunError("root's keeper hung up without an answer.\nTo find out why: gpuctl doctor") from None
    if isinstance(answer, Refused):
        raise answer.error()
    return answer
