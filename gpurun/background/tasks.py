"""What a dispatcher gives a supervisor, and the messages between the two."""

from typing import NamedTuple

from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.protocol.wire import message
from gpurun.spool.rows import Environment
from gpurun.spool.transitions import Result


class Task(NamedTuple):
    """One attempt at a job or a line."""

    key: int
    listed_id: int  # The job's id, or that of the line's sweep.
    revision: int
    asked: LeaseRequest  # Without a pid and a mark.
    words: tuple[str, ...]
    directory: str
    environment: Environment
    named_log: bool = False
    has_hooks: bool = False
    directory_fd: int | None = None  # These two are used in place of paths that would not lead to the same thing.
    log_fd: int | None = None


@message("Started")
class Started(NamedTuple):
    """The job has been recorded as running. The supervisor tells the job's process, and then the dispatcher."""

    granted: Granted
    attempt: int
    log_offset: int = 0  # Where this attempt's output begins.


@message("Finished")
class Finished(NamedTuple):
    """The job's command has ended, and the spool has the result."""

    result: Result
    again: bool = False  # The job waits in the spool again.
    keeps_ticket: bool = False  # It waits with the same ticket and supervisor, after a preemption.


@message("Fault")
class Fault(NamedTuple):
    """The supervisor has met a fault that would stop any other job too, such as a full disk."""

    text: str


@message("Withdraw")
class Withdraw(NamedTuple):
    """Tells a supervisor to leave the queue, unless its job has started."""


@message("Kill")
class Kill(NamedTuple):
    """Tells a supervisor to kill its job's process group."""
