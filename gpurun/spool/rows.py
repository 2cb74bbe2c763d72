"""The values that the spool stores."""

from typing import NamedTuple

from gpurun import codec
from gpurun.host import system
from gpurun.model.handling import Handling
from gpurun.model.hooks import Hooks
from gpurun.model.request import Request
from gpurun.model.ticket import EXITED

# The kinds of row.
JOB = "job"
SWEEP = "sweep"
LINE = "line"

# The states. A sweep runs from the start of its first line. A line that succeeds is deleted, and counted in `done`.
WAITING = "waiting"
RUNNING = "running"
ENDED = "ended"

# The `detail` of a waiting row whose `begins` is the end of the pause before a retry, and does not come from --begin.
RETRY_PAUSE = "paused"


class Row(NamedTuple):
    """A job, a sweep or a line. A line has its sweep's owner, context, request and handling."""

    key: int  # This never changes.
    kind: str
    id: int  # Retrying gives a new one. A line has that of its last run, and None before its first.
    state: str
    held: str | None  # Why, as a word from `model.listing`.
    owner: int | None  # The lock of the dispatcher that runs it.
    boot: str  # The boot in which it was submitted or last released.
    place: str  # These two are its `Context`.
    terms: str
    stored: bool  # Otherwise its payload is only in its owner's memory.
    foreground: bool
    request_json: str
    handling_json: str
    shape: str  # The same for jobs that the scheduler would treat alike.
    revision: int  # It grows with each edit, so that a ticket with the old options cannot start the job.
    promoted: int
    submitted: float
    begins: float | None
    expires: float | None  # When it gives up waiting.
    blockers: int  # How many dependencies it has.
    attempts: int
    failures: int  # Of a sweep: the lines that have failed since it was last released.
    run: int | None  # The lock of its supervisor, while it runs.
    started: float | None
    ended: float | None
    cause: str | None  # Before it has ended, this says that it is being ended.
    status: int | None
    detail: str
    sweep: int | None  # The key of a line's sweep.
    line: int
    cursor_offset: int  # Where to read on from in the sweep's lines, to find this line, or the first that has no row.
    cursor_line: int
    total: int
    done: int

    @property
    def request(self) -> Request:
        request = codec.build(Request, codec.parse(self.request_json.encode()))
        return request if request.deadline is None else request._replace(deadline=request.deadline - system.epoch())

    @property
    def handling(self) -> Handling:
        return codec.build(Handling, codec.parse(self.handling_json.encode()))

    @property
    def shown_command(self) -> str:
        """The command as the ledger has it."""
        return self.handling.summary if self.kind == SWEEP else self.request.command

    @property
    def succeeded(self) -> bool:
        return self.state == ENDED and self.cause == EXITED and self.status == 0


class Environment(NamedTuple):
    """What a job inherits from the process that submitted it. Many jobs have the same."""

    variables: tuple[str, ...] = ()  # NAME=value.
    umask: int = 0o022
    limits: tuple[tuple[int, int, int], ...] = ()  # The resource, and its soft and hard limit.
    cpus: tuple[int, ...] = ()
    niceness: int = 0


class Program(NamedTuple):
    """What a job runs, and where."""

    directory: str
    words: tuple[str, ...] = ()  # They may begin with VAR=value words.
    template: str = ""  # A sweep has this instead, as JSON.
    hooks: Hooks | None = None


class Payload(NamedTuple):
    """The part of a job that may hold secrets."""

    program: Program
    environment: Environment
    lines: bytes = b""  # Compressed.


def as_json(value: Request | Handling | Program | Environment) -> str:
    """A deadline is stored as a time of day, because the boot clock starts again."""
    if isinstance(value, Request) and value.deadline is not None:
        value = value._replace(deadline=round(value.deadline + system.epoch(), 3))
    return codec.dumps(value).decode().rstrip()
