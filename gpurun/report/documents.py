"""The types of the JSON documents that gpuctl prints. Their keys are a released format.

Memory is in bytes, durations are in seconds, and times are in seconds since the Unix epoch. None means that a value
is unknown or does not apply.
"""

from typing import TypedDict

from gpurun.units import format_duration

VERSION = 1


class UnmanagedProcess(TypedDict):
    """A process that uses a GPU without a lease."""

    pid: int
    user: str | None
    name: str | None
    memory: int | None


class GpuStatus(TypedDict):
    """A whole GPU, or an instance of a partitioned one."""

    index: int  # An instance has the index of its card.
    instance: int | None
    label: str  # The name that users type: `2`, or `2:0` for an instance.
    uuid: str | None
    name: str | None  # The model.
    state: str  # idle, exclusive, shared, unmanaged, reserved, drained or unavailable.
    reason: str | None  # Why it cannot be granted, worded to follow "GPU 0".
    health: list[str]  # Its problems, each worded to follow "GPU 0".
    memory_total: int | None
    memory_used: int | None
    memory_booked: int
    utilization: int | None  # Percent.
    temperature: int | None  # Degrees Celsius.
    power: int | None  # Watts.
    jobs: list[int]  # The jobs that hold it, without those nested in other jobs.
    kept_for: int | None  # The waiting job that has claimed it.
    unmanaged: list[UnmanagedProcess]
    booking_rule: str  # hard if a booking on it is a hard limit. Otherwise the policy's `over_booking`: warn or end.


class Lines(TypedDict):
    """How a sweep's lines stand."""

    total: int
    done: int  # They have succeeded.
    failed: int
    running: int
    left: int  # They have not started, or wait to run again.


class JobStatus(TypedDict):
    """A waiting or running job, or a reservation. Most values are None for a reservation."""

    id: int
    user: str
    uid: int
    name: str  # The name that it was given, or else its command.
    pid: int | None  # None if the job has no process yet, or is in another pid namespace.
    state: str  # waiting, held, running, suspended, lingering, orphaned or reserved.
    gpus: list[int | None]  # Indices. This list and the next two are in the same order.
    labels: list[str]
    uuids: list[str]
    reason: str | None  # Why it waits, or notes about a running job, separated by "; ".
    command: str | None
    wants: str | None  # The request in short, such as "2 GPUs".
    gpu_count: int | None  # How many GPUs it has, or else how many it asks for.
    mode: str | None
    pool: str | None
    priority: str | None
    preemptible: bool | None
    parent: int | None  # The job that it is nested in.
    sweep: int | None  # The id of the sweep that it belongs to.
    holder: str | None  # The user or @group that a reservation is for.
    place: int | None  # In the queue, counted from 1.
    submitted: float | None
    started: float | None  # In the future for a reservation that has not begun.
    time_limit: float | None
    ends: float | None  # When its time limit or the reservation runs out.
    estimated_start: float | None
    fits_within: float | None  # The longest time limit with which it would start now.
    deadline: float | None
    late: bool | None  # It has missed its deadline, or is waiting and is expected to miss it.
    memory_booked: int | None  # On the GPU where it has booked most.
    memory_used: int | None  # On the GPU where it uses most.
    outgrown: bool | None  # It uses more memory than it booked.
    strayed: list[int] | None  # The indices of GPUs that it uses outside its lease.
    idle: bool | None  # It has done no GPU work for `idle_warn`.
    utilization: list[int | None]  # Its own, in percent, on each of its GPUs.
    busy: float | None  # The part of its GPU time so far, from 0 to 1, in which it did work.
    gpu_busy: list[float | None]  # The same for each of its GPUs.
    unused: list[str]  # The labels of its GPUs on which it has done no work for `idle_warn`, while it works on others.
    background: bool | None  # It was started with -d, or is a sweep or a line of one.
    line: int | None  # Its number in `sweep`.
    lines: Lines | None  # Only a sweep has this.
    hold: str | None  # Why it is held: owner, operator, reboot, failures, refused, renumbered or stranded.
    every: float | None  # The period of a reservation that repeats. Its times are those of the current or next one.
    booking_rule: str | None  # As for a GPU, if the job has started with a booking.
    suspendable: bool | None
    ran_before: float | None  # For how long it ran before it was last suspended. `started` is when it resumed.


class DoubleBookingStatus(TypedDict):
    """Jobs that hold one GPU, and do not fit on it together."""

    label: str  # The GPU's.
    uuid: str
    jobs: list[int]  # In the order in which they started.
    parent: int | None  # The job that they are all nested in.
    cause: str  # exclusive or memory.
    message: str
    cure: str  # What to do, under the same key as in `gpuctl doctor --json`.


class LimitsStatus(TypedDict):
    """What the [limits] tables allow one user. None is no limit."""

    user: str
    max_gpus: int | None
    max_jobs: int | None
    max_time: float | None
    group: str | None  # The @group whose members share `group_max_gpus`.
    group_max_gpus: int | None
    gpu_hours_per_week: float | None
    gpu_hours_used: float | None  # These three are None without a budget.
    gpu_hours_left: float | None
    renews: float | None


class Status(TypedDict):
    """What `gpuctl status --json` prints."""

    version: int
    gpurun: str  # gpurun's version. Version 0.1.0 does not have this key.
    driver: str | None  # The driver's version.
    cuda: str | None  # The newest CUDA version that the driver supports.
    time: float
    gpus: list[GpuStatus]
    jobs: list[JobStatus]  # Reservations, then jobs that have started, then the queue in order.
    double_bookings: list[DoubleBookingStatus]
    limits: LimitsStatus | None  # The caller's, or with -u that user's. None if no [limits] table applies.


class HostGpu(TypedDict):
    """A GPU of another server."""

    label: str
    name: str | None
    state: str
    free: bool  # It is idle, and is not kept for a waiting job.
    reserved_in: float | None  # The time until the next reservation that has not begun.
    memory_total: int | None
    memory_used: int | None
    users: list[str]


class HostStatus(TypedDict):
    """One server in `gpuctl status --hosts`."""

    host: str
    state: str  # up, down, timeout, or error if ssh has reached it and gpuctl has not given a status.
    error: str | None
    gpurun: str | None  # Its version of gpurun.
    older: bool | None  # That version is older than this one.
    free: int | None  # How many of its GPUs are free.
    waiting: int | None  # How many jobs wait.
    gpus: list[HostGpu]


class JobAhead(TypedDict):
    """A job that is earlier in the queue, and could use some of the same GPUs."""

    id: int
    user: str


class Why(JobStatus):
    """What `gpuctl why --json` prints for a job or a reservation that has not ended."""

    time: float
    holders: list[str]  # Lines of text about who holds the GPUs that it waits for.
    ahead: list[JobAhead]


class HistoryRow(TypedDict):
    """A job or a reservation that has ended, in `gpuctl history`."""

    id: int
    user: str
    uid: int
    name: str  # The name that it was given, or else its command.
    command: str
    gpus: list[int]  # Indices.
    labels: list[str]
    uuids: list[str]
    submitted: float
    started: float | None
    ended: float
    waited: float
    ran: float | None
    cause: str  # Why it ended, as one of the words in `gpurun.model.ticket`.
    ended_by_gpurun: bool
    exit_status: int | None
    signal: int | None  # The signal that killed it.
    outcome: str  # How it ended, as text for people.
    requeued: bool  # It went back into the queue after this run.
    late: bool  # It missed its deadline.
    busy: float | None  # The part of its GPU time, from 0 to 1, in which samples saw it work.
    peak_memory: int | None  # The largest sample on any one GPU.
    suggested_booking: int | None  # A little more than the peak, or than `memory_needed`, in whole GiB.
    parent: int | None
    sweep: int | None
    log: str | None  # The path of a background job's output.
    gpu_busy: list[float | None]  # As `busy`, for each of its GPUs.
    line: int | None  # Its number in `sweep`.
    failure: str | None  # gpu-memory or host-memory, if it ran out of that.
    memory_needed: int | None  # The least that it needed on one GPU, if it ran out of that.
    neighbour: str | None  # Who had more of its GPU's memory than they were granted when it failed, as text for people.
    ran_before: float  # For how long it ran before it was last suspended. Earlier rows with the same id have that time.


class FailedLine(HistoryRow):
    """The last run of a line that has not succeeded."""

    advice: list[str]


class Details(TypedDict):
    """What `gpuctl show --json` prints. What only the job's owner may know is None for others."""

    version: int
    time: float
    id: int
    state: str  # As in the status, or "ended".
    status: Why | None  # A job that has not ended has this, and one that has ended has the next.
    result: HistoryRow | None
    summary: str  # A sentence that says what has happened to it.
    command: str | None  # In full if that is known, and otherwise as listings show it.
    directory: str | None
    options: list[str]  # As gpurun would take them.
    pids: list[int]
    runs: list[HistoryRow]  # Its runs that have ended, oldest first.
    log: str | None
    log_tail: list[str] | None
    lines: Lines | None
    failed_lines: list[FailedLine]  # At most the last 1,000, in the order of their numbers.
    advice: list[str]  # Sentences about why it failed.
    suggested_options: list[str]  # Those to change before it runs again.
    retry: str | None  # The command that runs it again with those options.
    retried_as: int | None


class WhyEnded(HistoryRow):
    """What `gpuctl why --json` prints for a job or a reservation that is in the history."""

    state: str  # Always "ended".


class WhyExpired(TypedDict):
    """What `gpuctl why --json` prints for a reservation that is over, but is not in the history yet."""

    id: int
    outcome: str
    state: str  # Always "ended".


class AuditRow(TypedDict):
    """One change, in `gpuctl audit`."""

    time: float
    user: str
    uid: int
    sudo_user: str | None  # Who became root to make it.
    action: str  # The name of gpuctl's command.
    subject: str  # What was changed, as text for people.
    reason: str | None
    owner: str | None  # Whose jobs or reservation it was about.
    ids: list[int]
    labels: list[str]  # Of GPUs.


class Usage(TypedDict):
    """Totals in `gpuctl report`. A row has these after its `user` and `uid`, or its `group`, `pool`, `gpu` or `day`."""

    jobs: int
    failed: int
    gpu_hours: float  # Held by jobs. Half a GPU for an hour counts as 0.5.
    busy_hours: float  # The part of `gpu_hours` in which the GPUs did work.
    reserved_hours: float  # GPU-hours held by reservations.
    mean_wait: float | None
    longest_wait: float | None
    peak_memory: int | None
    unknown_hours: float  # The part of `gpu_hours` for which the driver could not tell whether the job did work.
    unmanaged_hours: float  # GPU-hours in which processes without a lease were seen. They are not in `gpu_hours`.


def time_to_start(job: JobStatus, now: float) -> str | None:
    """The time within which a waiting job should start, such as `25m`, if there is an estimate."""
    return None if job["estimated_start"] is None else format_duration(max(job["estimated_start"] - now, 1))


def seconds_waited(job: JobStatus, now: float) -> float:
    """How long a waiting job has been in the queue, or 0 if that is unknown."""
    return 0 if job["submitted"] is None else now - job["submitted"]


def ran_to_its_end(job: HistoryRow) -> bool:
    """Whether the job is not known to have failed. One that has may not have reached its peak of memory."""
    return job["cause"] == "exited" and not job["exit_status"] and not job["signal"]
