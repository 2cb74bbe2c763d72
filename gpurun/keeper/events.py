"""What can happen to a job, and what the keeper does about it. `keeper.states` maps the one to the other."""

from typing import NamedTuple

from gpurun.protocol.messages import Refused

# Events.


class Entered(NamedTuple):
    """The request has got a ticket."""


class Preparing(NamedTuple):
    """The job has its GPUs, but starts only after the administrator's hook."""


class Started(NamedTuple):
    """The job has had its GPUs since the time `at`. With `cleans_up`, the administrator's hook is to follow it."""

    at: float
    time_limit: float | None
    cleans_up: bool = False
    ran_before: float = 0.0  # These two are for a job that is taken over.
    signalled: bool = False


class Rejected(NamedTuple):
    """The request cannot be granted. With no `refusal`, its client is to ask another keeper."""

    cause: str
    detail: str
    refusal: Refused | None


class Connected(NamedTuple):
    """The job's client has come back after its keeper died."""

    supervised: bool


class Disconnected(NamedTuple):
    """The client has hung up."""


class Cancel(NamedTuple):
    """The user `by` has cancelled the job."""

    by: str


class Extended(NamedTuple):
    """The job has a new time limit."""

    time_limit: float


class Evicted(NamedTuple):
    """The job must end. Without a `kill_at`, it is killed after the grace period."""

    cause: str
    detail: str
    kill_at: float | None = None


class Suspended(NamedTuple):
    """The job has given its GPUs back, after running for this long in all."""

    ran: float


class Resumed(NamedTuple):
    """The job has had its GPUs again since the time `at`."""

    at: float


class CommandEnded(NamedTuple):
    """The launched process has ended, or has given up its lease."""

    status: int | None


class LeftoversSeen(NamedTuple):
    """Other processes of the job have outlived its command."""


class Emptied(NamedTuple):
    """Nothing of the job holds its GPUs any more."""

    detail: str = ""


class Reported(NamedTuple):
    """The supervisor has sent the exit status. With `again`, the job goes back to its owner's spool."""

    status: int | None  # None if the command was never started.
    again: bool = False


class AskedAgain(NamedTuple):
    """The supervisor has a new process ready, with which a preempted job can queue again."""


class CleanedUp(NamedTuple):
    """The administrator's hooks have finished."""


class Recorded(NamedTuple):
    """The job is in the history. Its ticket is gone or, if it is `requeued`, waits again."""

    requeued: bool


class Postponed(NamedTuple):
    """The job cannot be recorded before `until`, because the disk is full or the mutex is taken."""

    until: float


class HandedOver(NamedTuple):
    """The ticket is left to another keeper."""


class Tick(NamedTuple):
    """Time has passed."""


Event = (
    Entered
    | Preparing
    | Started
    | Rejected
    | Connected
    | Disconnected
    | Cancel
    | Extended
    | Evicted
    | Suspended
    | Resumed
    | CommandEnded
    | LeftoversSeen
    | Emptied
    | Reported
    | AskedAgain
    | CleanedUp
    | Recorded
    | Postponed
    | HandedOver
    | Tick
)

# Actions.


class Refuse(NamedTuple):
    """Send the client an error."""

    refusal: Refused


class RefuseLate(NamedTuple):
    """Tell the client that it has waited too long."""

    waited: float


class ReportCancel(NamedTuple):
    """Tell the client that its job was cancelled or ended. The message is the job's id followed by `text`."""

    text: str


class WarnOfLimit(NamedTuple):
    """Tell the user how long the job has left, until it is ended or gets its own signal."""

    left: float


class SignalAhead(NamedTuple):
    """Send the job the signal that it has asked for, this long before its time limit. It runs on."""

    signal: int | None
    left: float


class TellSupervisor(NamedTuple):
    """Tell the supervisor why its job is ended."""

    cause: str


class SayEnding(NamedTuple):
    """Tell the user why the job is ended."""

    detail: str


class Terminate(NamedTuple):
    """Send TERM to the job's processes, or the signal that it has asked for instead."""

    signal: int | None = None


class Kill(NamedTuple):
    """Send KILL to the job's processes."""


class Publish(NamedTuple):
    """Bring the ticket up to date."""


class CleanUp(NamedTuple):
    """Run the administrator's hook for the end of a job. The outcome is CleanedUp."""


class WriteRecord(NamedTuple):
    """Add the job to the history, and remove or requeue its ticket. The outcome is Recorded or Postponed."""

    requeue: bool


class Close(NamedTuple):
    """Hang up on the client, and forget the job."""


Action = (
    Refuse
    | RefuseLate
    | ReportCancel
    | WarnOfLimit
    | SignalAhead
    | TellSupervisor
    | SayEnding
    | Terminate
    | Kill
    | Publish
    | CleanUp
    | WriteRecord
    | Close
)
