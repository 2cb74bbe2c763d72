"""A request's place in the ledger, and what is left of it afterwards."""

import math
from typing import NamedTuple

from gpurun.model.failure import Failure
from gpurun.model.request import Request
from gpurun.model.settings import JOB_START, Limits

# A keeper moves its ticket down this list. ORPHANED is never stored: observers use it for a lease with no keeper.
WAITING = "waiting"
RUNNING = "running"
LINGERING = "lingering"
ORPHANED = "orphaned"
# A suspended job's ticket is stored as WAITING, so that version 0.1.0 gives it its turn. Observers show this instead.
# It is also the cause in the record of the time that the job had run until then.
SUSPENDED = "suspended"

# The steps of a suspension. The job holds its GPUs during the first and the last.
SAVING = "saving"
SAVED = "saved"
RESTORING = "restoring"

# Why a job ended.
EXITED = "exited"
LEFT = "left"  # The client went away while it waited.
WAIT_TIMEOUT = "wait-timeout"
DEPENDENCY = "dependency"
CANCELLED = "cancelled"
TIME_LIMIT = "time-limit"
PREEMPTED = "preempted"
BUDGET = "budget"  # Its owner's GPU-hours for the week are used up. A waiter is passed over for that too.
RESERVATION = "reservation"  # Another's reservation has begun on its GPU.
IDLE = "idle"
OVER_BOOKING = "over-booking"  # It has used more memory than it booked.
LINGER = "linger"
NOT_RESUMED = "not-resumed"  # The driver could not give a suspended job its memory back.
HOOK = "hook"  # The administrator's job_start hook has failed.
LOST = "lost"  # No keeper saw the end: it was killed, or the machine went down.
EXPIRED = "expired"  # A reservation reached its end.
RELEASED = "released"  # A reservation was ended early.

# A job with --requeue runs again after these. An idle job would only be idle again.
REQUEUED_AFTER = (TIME_LIMIT, BUDGET, RESERVATION, NOT_RESUMED)

# Why a waiter is passed over, keeping its place.
STOPPED = "stopped"
AFTER = "after"
BEGIN = "begin"
TROUBLE = "trouble"
MAKING_WAY = "making-way"  # It has just been suspended for a waiter of version 0.1.0.
HELD = "held"  # It has been suspended by hand, or is being ended while it is suspended.


def queues_again(request: Request, cause: str | None) -> bool:
    """Whether a background job that gpurun has ended for this cause goes back into the queue."""
    return cause == PREEMPTED or (request.requeue and cause in REQUEUED_AFTER)


class Job(NamedTuple):
    """How to tell which processes are the job. `start` and `since` are in the clock ticks of /proc."""

    boot: str = ""
    namespace: int = 0
    pid: int = 0
    start: int = 0
    session: int = 0
    mark: int = 0
    since: int = 0  # The time of the grant. Older unmarked processes, such as a pipeline's `less`, are not the job's.
    program: int = 0  # For the guard's leases: the process that `pid` is a worker of, or else `pid`.
    members: tuple[tuple[int, int], ...] = ()  # (pid, start) of descendants that have lost the mark.
    cgroup: str | None = None  # In enforced mode, this alone defines the job. It is empty until GPUs are granted.
    origin: str = ""  # The cgroup that `pid` came from.

    @property
    def identity(self) -> tuple[int, int, int]:
        """The mark, pid and start time, by which a request is recognised when its client asks again."""
        return self.mark, self.pid, self.start


class Claim(NamedTuple):
    """The GPUs that a waiter is claiming, and how long that has kept them idle."""

    gpus: tuple[str, ...] = ()
    since: float | None = None
    moved: float | None = None  # When `gpus` last changed. Jobs that started on them after that are backfill.
    idle_since: float | None = None  # Since when a whole GPU has stood idle for it, with its start far off.
    rests: int = 0  # How many times the claim was given up for keeping a GPU idle too long.
    resting_on: tuple[int, ...] = ()  # The long-running jobs that it does not keep GPUs idle for.
    passed_since: float | None = None  # When it first made no claim because that would have cost others too much.
    jumped: bool = False  # It went ahead of others for its deadline when it claimed `gpus`.
    evicted: tuple[int, ...] = ()  # The `Ticket.origin` of each job that was evicted for it.
    evicted_at: float | None = None  # When the last of those jobs was evicted.
    delay: float = 0.0  # How much longer than `grace` those jobs may take to leave.
    lends: bool = True  # Suspendable jobs may use its GPUs. That stops once one of them could not be suspended.


class Suspension(NamedTuple):
    """What any keeper needs to know to resume a job. It is in the ticket before the job is touched."""

    step: str
    since: float
    pid: int  # The process that uses the GPUs, and its start time.
    start: int
    memory: tuple[int, ...]  # The bytes that it has on each of the job's GPUs.
    for_job: int | None = None  # The waiter that it makes room for.
    held_by: int | None = None  # The user who has suspended it by hand.
    problem: str = ""  # Why the last attempt to resume it failed.
    watched: tuple[int, ...] = ()  # The pids that we neither stop nor continue, because their parents would react.
    lease_left: bool = False  # The program has left its `lease` block, which takes effect once the job has resumed.


class JobEnd(NamedTuple):
    """How a job has ended, for as long as its ticket stays for the administrator's hook."""

    at: float
    cause: str
    status: int | None = None
    detail: str = ""
    requeued: bool = False


class Ticket(NamedTuple):
    """A waiting or running job, as its keeper records it in the ledger."""

    id: int
    uid: int  # The file's owner. Stored only in a ledger where every file is root's.
    request: Request = Request()  # As admitted: the number of GPUs, the mode and the time limit are final.
    arrived: float = 0.0
    state: str = WAITING
    job: Job = Job()
    parent: int | None = None
    keeper: int | None = None  # Its keeper's pid.
    protocol: int = 1  # The protocol version of its keeper.
    keeper_failed: bool = False  # Its keeper has hit an internal error, which is in the log.
    epoch: float = 0.0  # Add it to a moment on the boot clock to get the time of day.

    eligible: tuple[str, ...] = ()
    reservations: tuple[int, ...] = ()  # The ids of the reservations that it may use.
    guest: bool = False  # Its pool is open to its owner only through one of those reservations.
    share: float = 1.0
    limits: Limits | None = None  # None if no [limits] table applies to it.
    open_ended: bool = False  # It has no -t, so it may start before a reservation that will end it.
    may_jump: bool = True  # The policy lets its deadline reorder the queue.
    paused: str | None = None
    claim: Claim | None = None

    gpus: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    by_uuid: bool = False  # Its mask names GPUs by UUID, and not by index.
    minors: tuple[int, ...] = ()  # The device nodes that the fence opens for it.
    memory_limits: tuple[int, ...] = ()  # The driver's hard limit on each of its GPUs, in bytes, if it has those.
    limits_pending: bool = False  # They have yet to be set, and until then it may open no GPU.
    renumbered: bool = False  # It can open no other GPU, so CUDA counts its own from 0.
    weight: float = 0.0  # In GPUs, for accounting: three thirds weigh 1. For a running job, the mean so far.
    started: float | None = None
    urgent: bool = False  # It went ahead of others for its deadline.
    ends: float | None = None  # When it will have been killed at the latest.
    ending: str | None = None  # Why its keeper is ending it.
    signalled: bool = False  # It has had its own signal, ahead of its time limit.
    yields: str | None = None  # IDLE or LINGER, once any waiter may have its GPUs.
    idle_since: float | None = None
    busy: float | None = None  # The part of its GPU time so far in which it did work, to the nearest tenth.
    gpu_busy: tuple[float | None, ...] = ()  # The same for each GPU, if it has several.
    unused: tuple[str, ...] = ()  # The labels of GPUs on which it has long done no work, while it works on others.
    warning: str = ""  # What its user has been told about idle GPUs that others wait for.
    hook: str | None = None  # JOB_START while that hook runs, and then JOB_END if the GPUs are to be held for that one.
    ended: JobEnd | None = None  # Set while JOB_END runs.
    counted: tuple[float, float] = (0.0, 0.0)  # Its held and busy GPU-seconds that are in its owner's totals already.

    suspension: Suspension | None = None
    ran_before: float = 0.0  # For how long it ran before it was last suspended. `started` is when it resumed.
    protected: bool = False  # It has a turn, in which it is not suspended for others.
    cannot_suspend: str = ""  # Why it cannot be suspended now, worded to follow "because".
    full_charge: bool = False  # It has had such a reason, so it gets no discount in fair share.

    hidden: bool = False  # Set by observers that cannot see its processes.
    opaque: bool = False  # Set by observers that cannot read it.

    @property
    def submitted(self) -> float:
        """When the user asked for it. A background job may have waited without a ticket since then."""
        request = self.request
        return request.submitted if request.job_id and request.submitted is not None else self.arrived

    @property
    def is_suspended(self) -> bool:
        """Whether it has given its GPUs back, and waits for them. They are then its `eligible` ones."""
        return self.suspension is not None and not self.gpus

    @property
    def has_started(self) -> bool:
        return self.started is not None or self.is_suspended

    @property
    def waiting_since(self) -> float:
        return self.suspension.since if self.suspension else self.arrived

    @property
    def limit_at(self) -> float | None:
        """When a running job reaches its time limit."""
        time = self.request.time
        return None if time is None or self.started is None else self.started + time - self.ran_before

    @property
    def is_discounted(self) -> bool:
        """Whether it counts less in fair share, for being suspendable."""
        return self.request.suspendable and not self.full_charge

    def suspended(self, now: float) -> "Ticket":
        """The ticket of a running job as a waiter for its own GPUs."""
        assert self.suspension is not None and self.started is not None
        return self._replace(
            request=self.request._replace(saved_memory=max(self.suspension.memory, default=0)),
            state=WAITING,
            suspension=self.suspension._replace(step=SAVED, since=now),
            ran_before=self.ran_before + now - self.started,
            eligible=self.gpus,
            paused=None if self.suspension.held_by is None else HELD,
            gpus=(),
            started=None,
            ends=None,
            yields=None,
            idle_since=None,
            busy=None,
            gpu_busy=(),
            unused=(),
            warning="",
            counted=(0.0, 0.0),
            full_charge=False,
        )

    def resumed(self, now: float, grace: float) -> "Ticket":
        """The ticket of a suspended job that has its GPUs again, and whose memory has yet to be restored."""
        assert self.suspension is not None
        time = self.request.time
        return self._replace(
            request=self.request._replace(saved_memory=None),
            state=RUNNING,
            suspension=self.suspension._replace(step=RESTORING),
            eligible=(),
            claim=None,
            gpus=self.eligible,
            started=now,
            ends=None if time is None else now + time - self.ran_before + grace,
        )

    @property
    def may_use_gpus(self) -> bool:
        """Whether it has GPUs, and does not hold them only for one of the administrator's hooks."""
        return bool(self.gpus) and self.hook != JOB_START and self.ended is None

    @property
    def is_budgeted(self) -> bool:
        """Whether its GPU time counts against its owner's weekly budget. The outer job pays for a nested one."""
        request = self.request
        return bool(request.gpus) and self.parent is None and not request.preemptible and not request.is_exempt

    def without_grant(self) -> "Ticket":
        """The ticket as a waiter again, for a job that has had its GPUs only for the administrator's hooks."""
        job = self.job._replace(cgroup=self.job.cgroup and "", origin="")
        waiter = self._replace(state=WAITING, job=job, eligible=self.gpus, started=None, ends=None, hook=None)
        return waiter._replace(gpus=(), labels=(), cpus=(), minors=(), memory_limits=(), limits_pending=False)

    @property
    def origin(self) -> int:
        """The id that is the same for every run of this job. A sweep's line may get a new id, so it is the sweep's."""
        return self.request.sweep or self.id

    @property
    def ordinals(self) -> tuple[str, ...]:
        """The indices by which CUDA, inside the job, knows its GPUs."""
        if not self.renumbered:
            return self.labels
        ranked = sorted(self.labels, key=lambda label: (len(label), label))
        return tuple(str(ranked.index(label)) for label in self.labels)


class Reservation(NamedTuple):
    """GPUs held with no command. Stored with times of day; the scheduler gets it on the boot clock."""

    id: int
    uid: int
    gpus: tuple[str, ...]
    start: float
    end: float
    holder: str | None = None  # A user or @group, where that is not the owner.
    name: str = ""
    labels: tuple[str, ...] = ()
    every: float | None = None  # If it repeats, `start` and `end` are those of its first occurrence.
    occurrences: int | None = None  # How many there are, if it repeats and has a last one.
    ends_jobs: bool = False  # Other users' jobs without -t may start before it, and are ended when it begins.
    group: str | None = None  # The @group whose quota it counts against.

    def keeps_off(self, ticket: Ticket, start: float) -> bool:
        """Whether a job that starts at `start` has to fit in before it. One that the reservation will end need not."""
        if ticket.is_suspended and start < self.start:  # It would have run on if it had not been suspended.
            return False
        will_end_it = self.ends_jobs and ticket.open_ended and start < self.start
        return self.id not in ticket.reservations and not will_end_it

    def next_gap(self, ticket: Ticket, length: float) -> float:
        """When it next leaves its GPUs free for long enough for a job of this `length`. That may be never."""
        will_end_it = self.ends_jobs and ticket.open_ended
        if self.every is None or will_end_it or ticket.is_suspended or length <= self.every - (self.end - self.start):
            return self.end
        return math.inf if self.occurrences is None else self.end + (self.occurrences - 1) * self.every

    @property
    def is_personal(self) -> bool:
        """Whether it is for one user, who may then fill it whatever their quota. A group's members may not."""
        return self.holder is None or not self.holder.startswith("@")


class Progress(NamedTuple):
    """How a sweep's lines stand."""

    total: int
    done: int = 0
    failed: int = 0
    running: int = 0

    @property
    def left(self) -> int:
        """The lines that have yet to start."""
        return self.total - self.done - self.failed - self.running


class Record(NamedTuple):
    """A line of history. Times are seconds since the epoch."""

    id: int
    uid: int
    cause: str
    submitted: float
    ended: float
    started: float | None = None
    status: int | None = None  # The exit status, or minus the signal.
    requeued: bool = False  # A later record has the same id: the job runs again, or the reservation repeats.
    detail: str = ""
    name: str = ""
    command: str = ""
    gpus: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    weight: float = 0.0
    parent: int | None = None
    sweep: int | None = None
    late: bool = False
    urgent: bool = False  # It went ahead of others for its deadline.
    busy: float | None = None  # The part of its GPU time in which samples saw it work.
    gpu_busy: tuple[float | None, ...] = ()  # The same for each GPU, if it had several.
    peak_memory: int | None = None
    log: str | None = None
    line: int | None = None  # Its number in `sweep`.
    request: Request | None = None  # Only the options that listings show. Version 0.1.0 stored none.
    failure: Failure | None = None
    progress: Progress | None = None  # Only a sweep has this.
    ran_before: float = 0.0  # Before it was last suspended. Earlier records have that time.

    @property
    def waited(self) -> float:
        """For how long it did not run, from its submission until `started`."""
        return (self.ended if self.started is None else self.started) - self.submitted - self.ran_before

    @property
    def succeeded(self) -> bool:
        return self.cause == EXITED and self.status == 0

    @property
    def failed(self) -> bool:
        """Whether this is a job that is known not to have succeeded."""
        return self.cause not in (EXITED, EXPIRED, RELEASED, SUSPENDED) or bool(self.status)


class Entry(NamedTuple):
    """A ticket as it was found in the ledger, with the state of its locks."""

    ticket: Ticket
    kept: bool  # Its keeper is alive.
    job_locked: bool  # A process still has the descriptor that the job inherited, or the backup file shows its lease.
