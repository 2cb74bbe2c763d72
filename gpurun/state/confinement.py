"""The interface by which a job's processes are told apart, kept together and signalled.

Cooperative mode implements it with marks (`state.marks`), and enforced mode with cgroups and the fence
(`enforced.confinement`). A process chooses one when it opens the ledger.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpurun.host.processes import Process, ProcessHandle
from gpurun.ledger.locks import HeldMutex
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.ticket import Entry, Job, Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.snapshot import Snapshot

if TYPE_CHECKING:
    from gpurun.state.machine import Machine


class Member(NamedTuple):
    """A process of a job."""

    process: Process
    marked: bool
    certain: bool  # It is known by more than the mark, which a tmux server in the job passes to unrelated shells.


class Members(Protocol):
    """Follows the processes of one job over time."""

    def scan(self) -> list[Member]: ...

    def confirm(self, pids: Collection[int]) -> None:
        """Note that these processes use the job's GPU, which makes the members among them certain."""


class Joined(NamedTuple):
    """The result of adding a running process to a job."""

    descriptor: int | None = None  # If there is one, the process must keep it open.


class ConfinedJob(Protocol):
    """What a keeper has set up for its job, from the grant until the release."""

    descriptor: int | None  # For the job to inherit. The keeper sends it to the client, and closes it.

    def is_populated(self) -> bool:
        """Whether the kernel confirms that a process remains, whatever a scan of the members has found."""

    def has_gpu_open(self) -> bool:
        """Whether a process of the job is known to have one of its GPUs open."""

    def let_out(self, pid: int) -> None:
        """Take a process that gives up its lease out of the job."""

    def release(self) -> bool:
        """Take the GPUs away from the processes that remain. If one has a GPU open, do nothing and return False."""

    def close(self) -> None:
        """Close what the keeper has open for the job. This takes nothing away from the job."""


class Confinement(Protocol):
    """One mode's way to confine jobs."""

    exact: bool  # Whether the kernel says which processes are a job. Otherwise that is inferred.

    # A request, until its grant.

    def accept(self, machine: "Machine", asked: LeaseRequest) -> tuple[LeaseRequest, ProcessHandle]:
        """Check a client's request, and return it with a handle of its process."""

    def is_superseded(self) -> bool:
        """Whether the machine has changed to the other mode, so that a waiter must move to the other queue."""

    def new_job(self, job: Job) -> Job:
        """`job` as a new ticket records it."""

    def restrict(self, ticket: Ticket, asked: LeaseRequest, parent: Ticket | None, snapshot: Snapshot) -> Request:
        """The request, with the fields that this mode cannot trust checked or replaced."""

    def check_gpu(self, gpu: Gpu) -> Gpu:
        """`gpu`, with a fault if no job can be confined to it."""

    def index_risk(self, ticket: Ticket) -> str | None:
        """Why this job may number the GPUs differently than its keeper does."""

    # A job that has been granted GPUs.

    def place(self, ticket: Ticket, snapshot: Snapshot) -> Ticket:
        """`ticket` with the place where its job will run. Nothing is created until `confine`."""

    def confine(self, machine: "Machine", ticket: Ticket, process: ProcessHandle | None) -> ConfinedJob:
        """Give `process` the GPUs of a ticket that is in the ledger. It is None for a job that runs already."""

    def join(self, machine: "Machine", job_id: int, pid: int) -> Joined | None:
        """Add a process of the caller's to a running job. None if the job has ended."""

    def members(self, ticket: Ticket, *, since_grant: bool = False) -> Members:
        """`since_grant` says that no process of the job but the launched one is older than the grant."""

    def contains(self, ticket: Ticket, pid: int) -> bool: ...

    def kill_all(self, ticket: Ticket) -> None:
        """Kill the whole job in one step, if this mode can. The caller also signals each member."""

    def set_frozen(self, ticket: Ticket, frozen: bool) -> bool:
        """Freeze or thaw the whole job, if this mode is `exact`. Returns whether all of it is frozen now."""

    def reap(self, mutex: HeldMutex, machine: "Machine", dead: Sequence[Ticket], live: Iterable[Ticket]) -> None:
        """Remove what was set up for jobs whose keepers died, including those whose tickets were deleted."""

    # Other processes' jobs.

    def begin_scan(self) -> None:
        """Discard what `is_populated` has read about processes."""

    def is_populated(self, entry: Entry) -> bool:
        """Whether a job has a process other than its command. For a hidden job, False if that cannot be told."""

    def job_of(self, process: GpuProcess, holders: Sequence[Ticket]) -> Ticket | None:
        """The innermost job that a process on a GPU belongs to."""

    def enclosing_lease(self, asked: LeaseRequest, holders: Sequence[Ticket]) -> Ticket | None:
        """The innermost job that the requesting process runs inside."""
