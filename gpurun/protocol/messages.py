"""The messages between a client, its keeper and the keeper's reader, and the commands that gpuctl gives a keeper."""

from typing import NamedTuple

from gpurun import errors
from gpurun.model.failure import Failure
from gpurun.model.gpu import Gpu, Reading
from gpurun.model.request import Request
from gpurun.protocol.wire import message

CANCEL = "cancel"
EXTEND = "extend"
SUSPEND = "suspend"  # These two are sent only for a suspendable job, whose keeper knows them.
RELEASE = "release"
HAND_OVER = "hand-over"  # The keeper is to leave the ticket to another, to which the job's client has connected.
# A keeper of 0.1.0 takes a new verb for EXTEND, so check `Ticket.protocol` before sending one.
VERBS = (CANCEL, EXTEND, SUSPEND, RELEASE, HAND_OVER)


@message("Ask")
class LeaseRequest(NamedTuple):
    """Asks for a lease for `pid`."""

    request: Request
    pid: int
    mark: int
    arrived: float
    outer_mark: int | None = None  # These three are what the client inherited from a job that it runs inside.
    outer_job: int | None = None
    outer_uuids: tuple[str, ...] = ()
    live: bool = False  # Only clients of 0.1.0 send this. Their wait is shown on a terminal.
    quiet: bool = False
    supervised: bool = False  # The client is the parent of `pid`. It stays connected, and reports the exit status.
    dry_run: bool = False
    in_process: bool = False  # The client is `pid`. It stays connected, and may send Release.
    adopt: bool = False  # `pid` may be using the GPUs already, in which case it does not queue.
    program: int = 0  # See Job.program.
    fenced: bool = False  # Root's keeper sets this itself, whatever the client sent.
    debug: bool = False  # The client has GPURUN_DEBUG set. Root's keeper does not see the client's environment.
    resumed: bool = False  # An earlier keeper has died. This one is to take over the ticket with this `mark`.
    granted: bool = False  # The client has had its grant from that keeper, so the request must not queue.
    dispatcher: int = 0  # The pid that offers a spooled job. While that is stopped, the job is passed over.

    def newer_options(self) -> list[str]:
        """The options in use that a keeper of protocol version 1 would silently ignore."""
        request = self.request
        used = {
            "--prefer": request.prefer,
            "--after-any": request.after_any,
            "--begin": request.begin is not None,
            "--no-gpu": request.no_gpu,
            "--drained": request.drained,
            "--signal": request.signal,
            "--suspendable": request.suspendable,
        }
        return [flag for flag, value in used.items() if value]


@message("Release")
class Release(NamedTuple):
    """Gives up an in-process lease. The answer is Released, or a Reply if other processes keep the lease."""


@message("Released")
class Released(NamedTuple):
    """Confirms a Release. A keeper of 0.1.0 only hangs up."""


@message("Notice")
class Notice(NamedTuple):
    """A text for the user."""

    text: str


@message("Share")
class Share(NamedTuple):
    """Asks root's keeper to serve all of an agent's launches. After its Reply, each message has a `call` number."""


@message("Unshared")
class Unshared(NamedTuple):
    """Tells a client to start a keeper of root's by itself, because the agent has none that it can share."""


@message("CloseStderr")
class CloseStderr(NamedTuple):
    """Tells the agent that a job's command has ended, so that it lets go of the job's stderr."""


@message("HangUp")
class HangUp(NamedTuple):
    """Ends one request on a shared connection. Either side may send it."""


@message("Queued")
class Queued(NamedTuple):
    """Tells a client its place in the queue, and why it waits."""

    id: int
    place: int
    reason: str
    summary: str  # Who holds the GPUs, in a few words.
    holders: tuple[str, ...] = ()  # The same, with a line for each GPU.
    start: float | None = None
    fits_within: float | None = None
    plain: bool = False  # The reason adds nothing to the summary.
    evicts: bool = False  # It starts when the jobs that give way to it have ended.
    over_budget: bool = False  # It would not have to wait for the next week if it were preemptible.


@message("Granted")
class Granted(NamedTuple):
    """Tells a client which GPUs it has. In cooperative mode it comes with a descriptor for the job to inherit."""

    id: int
    uuids: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    index_risk: str | None = None  # Why the job may number the GPUs differently than we do.
    memory_fraction: float | None = None  # The part of a GPU that it has booked.
    time: float | None = None
    notes: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    ordinals: tuple[str, ...] = ()  # The GPUs' indices inside the job, which differ from the labels behind the fence.

    def in_order(self, positions: list[int]) -> "Granted":
        """The same grant, with its GPUs reordered."""
        return self._replace(
            uuids=tuple(self.uuids[position] for position in positions),
            labels=tuple(self.labels[position] for position in positions),
            ordinals=tuple(self.ordinals[position] for position in positions),
        )


@message("Refused")
class Refused(NamedTuple):
    """An error, as the answer to any request. `kind` is the name of a class in `gpurun.errors`."""

    kind: str
    message: str
    fits_within: float | None = None
    over_budget: bool = False

    @classmethod
    def of(cls, error: errors.GpurunError) -> "Refused":
        return cls(type(error).__name__, str(error))

    def error(self) -> errors.GpurunError:
        return errors.named(self.kind)(self.message)


@message("Ending")
class Ending(NamedTuple):
    """Tells a supervisor why its job is ended, just before the keeper signals the job."""

    cause: str


@message("Exited")
class Exited(NamedTuple):
    """A supervisor's report of its job's exit status."""

    status: int
    again: bool = False  # The job goes back to its spool, and will be offered again.
    unused: bool = False  # The command was never started, so `status` means nothing.
    failure: Failure | None = None


@message("Command")
class Command(NamedTuple):
    """A command from gpuctl, on a keeper's control socket. The answer is Reply or Refused."""

    verb: str = ""  # One of VERBS. An empty one only wakes the keeper.
    seconds: float = 0.0
    by: int | None = None  # The user for whom root gives the command.
    reason: str = ""


@message("Reply")
class Reply(NamedTuple):
    """The answer to a request that has succeeded."""

    text: str


@message("Read")
class Read(NamedTuple):
    """Asks a reader for a Reading that began at `not_before` or later."""

    ledger: str
    not_before: float
    timeout: float
    detailed: bool
    only: tuple[int, ...] = ()  # If NVML is open, answer with a PartialReading of the cards that have these indices.


@message("PartialReading")
class PartialReading(NamedTuple):
    """Some of the GPUs, without their distances. A card that does not answer is left out."""

    begun: float
    gpus: tuple[Gpu, ...]


@message("Rest")
class Rest(NamedTuple):
    """Tells a reader to close the driver until the next Read. There is no answer."""


message("Reading")(Reading)
