"""Sampling a running job: how busy it is, how much memory it uses, and whether it keeps to its lease."""

import math

from gpurun.driver import devices
from gpurun.driver.variables import MASK
from gpurun.host import system
from gpurun.keeper.busy_time import MAX_INTERVAL, BusyTime
from gpurun.keeper.notices import Notices
from gpurun.model.settings import END, Policy
from gpurun.model.ticket import IDLE, LINGER, WAITING, Record, Ticket
from gpurun.scheduler import charges
from gpurun.scheduler.job_use import Use, family, loads_of, use_of
from gpurun.state.snapshot import Snapshot
from gpurun.text import gpu_range
from gpurun.units import format_duration, format_size

_SECOND_LOOK = 2.0


class Sampler:
    """Accumulates the samples of one job, and warns its user about what they show."""

    def __init__(self, ticket: Ticket, notices: Notices) -> None:
        """The job is never charged less than the weight that `ticket` has now."""
        now = system.now()
        self._started = ticket.started or now
        self._notices = notices
        self._granted_weight = ticket.weight
        self._last_charge = now  # For a job that is taken over, the weight covers the time until now.
        self._extra_seconds = 0.0  # The GPU-seconds that its use of memory has added to the granted weight.
        self._warning = self._warned_of = ""  # The warning about idle GPUs that stands, and its topic.
        self._outgrown_since: float | None = None  # When the first of the latest readings that show it began.
        self.excess = ""  # Why the job is to be ended for its use of memory, if it is.
        self.busy_time = BusyTime(ticket, now)
        self.peak_memory: int | None = None
        self.pids: set[int] = set()  # The job's processes on its GPUs, in the last sample.

    def interval(self, now: float, policy: Policy) -> float:
        """Short at first, so that short jobs are measured too, and always well within the idle limits."""
        age = max(now - self._started, 1.0)
        return max(min(age, MAX_INTERVAL, _idle_limit(policy) / 4, (policy.time_slice or math.inf) / 4), 0.1)

    @property
    def second_look_at(self) -> float | None:
        """When a reading can confirm that the job is over its booking, if it would be ended for that."""
        return None if self._outgrown_since is None or self.excess else self._outgrown_since + _SECOND_LOOK

    def check_booking(self, ticket: Ticket, snapshot: Snapshot, read_at: float) -> None:
        """Set `excess` if two readings in a row show the job over its booking. A brief peak is not enough."""
        applies = _is_ended_over_booking(ticket, snapshot.policy)
        use = use_of(ticket, snapshot.gpus, snapshot.tickets.values()) if applies else None
        if use is None or not use.outgrown:
            self._outgrown_since = None
        elif self._outgrown_since is None:
            self._outgrown_since = read_at
        elif read_at >= self._outgrown_since + _SECOND_LOOK:
            self.excess = f"it used {format_size(use.memory or 0)} but booked {format_size(use.booked or 0)}"

    def sample(self, ticket: Ticket, snapshot: Snapshot, exited: float | None) -> Ticket:
        """Return `ticket` with its weight, and whether it is idle. `exited` is when its command ended."""
        policy, now = snapshot.policy, snapshot.now
        use = use_of(ticket, snapshot.gpus, snapshot.tickets.values())
        loads = loads_of(ticket, snapshot.gpus, snapshot.tickets.values(), policy)
        self.busy_time.add(loads, now)
        self.pids = use.pids
        if use.memory:
            self.peak_memory = max(self.peak_memory or 0, use.memory)
        self._warn_of_misuse(ticket, use, policy)

        last_work = max(self.busy_time.last_work, default=now)
        on_gpu = any(load.present for load in loads)
        yields = None
        if exited is not None and now - exited >= policy.linger and not on_gpu and not _may_work(ticket, snapshot):
            yields = LINGER
        elif policy.idle_reclaim is not None and now - last_work >= policy.idle_reclaim:
            yields = IDLE
        is_idle = now - last_work >= _idle_limit(policy)
        ticket = ticket._replace(
            yields=yields,
            idle_since=last_work if is_idle else None,
            unused=() if is_idle else self._unused(ticket, now - policy.idle_warn),
            busy=self.busy_time.overall(digits=1),
            gpu_busy=self.busy_time.by_gpu(digits=1),
            weight=self._charge(use, policy, now),
        )
        return ticket._replace(warning=self._warn_of_idling(ticket, now - last_work, snapshot))

    def added_to(self, record: Record) -> Record:
        """`record` with what the samples have shown."""
        busy, gpu_busy = self.busy_time.overall(digits=3), self.busy_time.by_gpu(digits=3)
        return record._replace(busy=busy, gpu_busy=gpu_busy, peak_memory=self.peak_memory)

    def _charge(self, use: Use, policy: Policy, now: float) -> float:
        """Charge the time since the last sample, and return the job's mean weight so far."""
        current = sum(charges.part(size, capacity, policy) for size, capacity in use.sizes)
        self._extra_seconds += max(current - self._granted_weight, 0) * max(now - self._last_charge, 0)
        self._last_charge = now
        extra = self._extra_seconds / (now - self._started) if now > self._started else 0.0
        return self._granted_weight + round(extra, 2)  # Unrounded, it would have the ticket written at every sample.

    def _unused(self, ticket: Ticket, since: float) -> tuple[str, ...]:
        last_work = zip(ticket.labels, self.busy_time.last_work, strict=False)
        return tuple(label for label, moment in last_work if moment <= since)

    def _warn_of_misuse(self, ticket: Ticket, use: Use, policy: Policy) -> None:
        if use.outgrown:
            sizes = f"uses {format_size(use.memory or 0)} but booked {format_size(use.booked or 0)}"
            effect = "Others on its GPU may run out of memory"
            if _is_ended_over_booking(ticket, policy):
                effect = "If that lasts, it will be ended"
            self._notices.advise("outgrown", f"job {ticket.id} {sizes}. {effect}.")
        if use.strayed:
            where = f"GPU {devices.labels(use.strayed)}, outside its lease (GPU {','.join(ticket.labels)})"
            self._notices.advise("strayed", f"job {ticket.id} is using {where}. {_why_strayed(ticket, use)}")

    def _warn_of_idling(self, ticket: Ticket, idle: float, snapshot: Snapshot) -> str:
        """Warn once for each time that the job leaves GPUs idle while others wait. Returns the warning that stands."""
        is_idle = idle >= snapshot.policy.idle_warn
        topic = "idle" if is_idle else "unused" if ticket.unused else ""
        if topic != self._warned_of:
            self._notices.forget(self._warned_of)
            self._warned_of = self._warning = ""
        if topic and not self._warning and _is_waited_for(ticket, ticket.unused or ticket.labels, snapshot):
            self._warned_of = topic
            self._warning = self._idle_warning(ticket, idle, snapshot) if is_idle else _unused_warning(ticket, snapshot)
            self._notices.advise(topic, self._warning)
        return self._warning

    def _idle_warning(self, ticket: Ticket, idle: float, snapshot: Snapshot) -> str:
        text = f"job {ticket.id} has done no GPU work for {format_duration(idle)}, and others wait."
        if snapshot.policy.idle_reclaim:
            text += f" After {format_duration(snapshot.policy.idle_reclaim)} it will be ended."
        if ticket.job.program and self.peak_memory is None:  # The guard took this lease, and nothing has used it.
            text += f" If it needs no GPU, start it with {MASK}= (empty) next time."
        return text


def _unused_warning(ticket: Ticket, snapshot: Snapshot) -> str:
    period, used = format_duration(snapshot.policy.idle_warn), len(ticket.gpus) - len(ticket.unused)
    return (
        f"job {ticket.id} has done no work on GPU {gpu_range(list(ticket.unused))} for {period}, and others wait. "
        f"It uses {used} of its {len(ticket.gpus)} GPUs. If that is all that it needs, ask for -g {used} next time."
    )


def _may_work(ticket: Ticket, snapshot: Snapshot) -> bool:
    """Whether a job whose command has ended still has a container or a nested job."""
    return ticket.request.container or len(family(ticket, snapshot.tickets.values())) > 1


def _is_waited_for(ticket: Ticket, labels: tuple[str, ...], snapshot: Snapshot) -> bool:
    """Whether some waiter could use one of the job's GPUs with these labels."""
    uuids = {uuid for uuid, label in zip(ticket.gpus, ticket.labels, strict=False) if label in labels}
    waiters = [other for other in snapshot.tickets.values() if other.state == WAITING and not other.paused]
    return any(other.parent == ticket.parent and uuids.intersection(other.eligible) for other in waiters)


def _why_strayed(ticket: Ticket, use: Use) -> str:
    if all(process.graphics for gpu in use.strayed for process in gpu.processes if process.job == ticket.id):
        return f"EGL and Vulkan ignore {MASK}, so tell the renderer which GPU to use."
    return f"Does it set {MASK} itself?"


def _is_ended_over_booking(ticket: Ticket, policy: Policy) -> bool:
    """Whether using more than its booking ends the job. With a hard limit it cannot do that."""
    return policy.over_booking == END and not ticket.memory_limits


def _idle_limit(policy: Policy) -> float:
    return min(policy.idle_warn, policy.idle_reclaim or policy.idle_warn)
