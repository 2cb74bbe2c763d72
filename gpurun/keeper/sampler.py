"""Sampling a running job: how busy it is, how much memory it uses, and whether it keeps to its lease."""

from gpurun.driver import devices
from gpurun.driver.variables import MASK
from gpurun.host import system
from gpurun.keeper.notices import Notices
from gpurun.model.settings import Policy
from gpurun.model.ticket import IDLE, LINGER, WAITING, Ticket
from gpurun.scheduler import charges
from gpurun.scheduler.activity import has_unlisted_load, is_work, unlisted_memory
from gpurun.scheduler.job_use import Use, family, use_of
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration, format_size

_MAX_INTERVAL = 30.0


class Sampler:
    """Accumulates the samples of one job, and warns its user about what they show."""

    def __init__(self, started: float, weight: float, notices: Notices) -> None:
        """`weight` is that of the grant. The job is never charged less."""
        self._started = self._last_sample = self._last_work = started
        self._notices = notices
        self._granted_weight = weight
        self._last_charge = system.now()  # For a job that is taken over, `weight` covers the time until now.
        self._extra_seconds = 0.0  # The GPU-seconds that its use of memory has added to the granted weight.
        self._busy_seconds = 0.0
        self._memory: int | None = None
        self.peak_memory: int | None = None
        self.pids: set[int] = set()  # The job's processes on its GPUs, in the last sample.

    @property
    def busy(self) -> float | None:
        """The part of the run so far in which the job did GPU work."""
        sampled = self._last_sample - self._started
        return round(self._busy_seconds / sampled, 3) if sampled > 0 else None

    def interval(self, now: float, policy: Policy) -> float:
        """Short at first, so that short jobs are measured too, and always well within the idle limits."""
        age = max(now - self._started, 1.0)
        return max(min(age, _MAX_INTERVAL, _idle_limit(policy) / 4), 0.1)

    def sample(self, ticket: Ticket, snapshot: Snapshot, exited: float | None) -> Ticket:
        """Return `ticket` with its weight, and whether it is idle. `exited` is when its command ended."""
        policy, now = snapshot.policy, snapshot.now
        use = use_of(ticket, snapshot.gpus, snapshot.tickets.values())
        on_gpu = bool(use.pids) or _has_unattributed_use(ticket, snapshot)
        weight = self._charge(use, policy, now)
        self._accumulate(use, _is_busy(ticket, snapshot, on_gpu), now)
        idle = now - self._last_work
        self._warn_of_misuse(ticket, use)
        self._warn_of_idling(ticket, idle, snapshot)

        yields = None
        if exited is not None and now - exited >= policy.linger and not on_gpu and not _may_work(ticket, snapshot):
            yields = LINGER
        elif policy.idle_reclaim is not None and idle >= policy.idle_reclaim:
            yields = IDLE
        idle_since = self._last_work if idle >= _idle_limit(policy) else None
        return ticket._replace(yields=yields, idle_since=idle_since, busy=round(self.busy or 0, 1), weight=weight)

    def _charge(self, use: Use, policy: Policy, now: float) -> float:
        """Charge the time since the last sample, and return the job's mean weight so far."""
        current = sum(charges.part(size, capacity, policy) for size, capacity in use.sizes)
        self._extra_seconds += max(current - self._granted_weight, 0) * max(now - self._last_charge, 0)
        self._last_charge = now
        extra = self._extra_seconds / (now - self._started) if now > self._started else 0.0
        return self._granted_weight + round(extra, 2)  # Unrounded, it would have the ticket written at every sample.

    def _accumulate(self, use: Use, busy: bool, now: float) -> None:
        if busy:
            self._busy_seconds += now - self._last_sample
        if busy or (self._memory is not None and use.memory != self._memory):
            self._last_work = now
        self._last_sample, self._memory, self.pids = now, use.memory, use.pids
        if use.memory:
            self.peak_memory = max(self.peak_memory or 0, use.memory)

    def _warn_of_misuse(self, ticket: Ticket, use: Use) -> None:
        if use.outgrown:
            sizes = f"uses {format_size(use.memory or 0)} but booked {format_size(use.booked or 0)}"
            self._notices.advise("outgrown", f"job {ticket.id} {sizes}. Others on its GPU may run out of memory.")
        if use.strayed:
            where = f"GPU {devices.labels(use.strayed)}, outside its lease (GPU {','.join(ticket.labels)})"
            self._notices.advise("strayed", f"job {ticket.id} is using {where}. {_why_strayed(ticket, use)}")

    def _warn_of_idling(self, ticket: Ticket, idle: float, snapshot: Snapshot) -> None:
        policy = snapshot.policy
        if idle < policy.idle_warn:
            self._notices.forget("idle")
        elif _is_waited_for(ticket, snapshot):
            advice = f"job {ticket.id} has done no GPU work for {format_duration(idle)}, and others wait."
            if policy.idle_reclaim:
                advice += f" After {format_duration(policy.idle_reclaim)} it will be ended."
            if ticket.job.program and self.peak_memory is None:  # The guard took this lease, and nothing has used it.
                advice += f" If it needs no GPU, start it with {MASK}= (empty) next time."
            self._notices.advise("idle", advice)


def _is_busy(ticket: Ticket, snapshot: Snapshot, on_gpu: bool) -> bool:
    """Doubt counts as busy: a GPU that cannot be read or reports no load, and load that may be another sharer's."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus]
    if len(gpus) < len(ticket.gpus) or any(not gpu.capacity for gpu in gpus):
        return True
    return on_gpu and any(gpu.utilization != 0 for gpu in gpus)


def _may_work(ticket: Ticket, snapshot: Snapshot) -> bool:
    """Whether a job whose command has ended still has a container or a nested job."""
    return ticket.request.container or len(family(ticket, snapshot.tickets.values())) > 1


def _is_waited_for(ticket: Ticket, snapshot: Snapshot) -> bool:
    waiters = [other for other in snapshot.tickets.values() if other.state == WAITING and not other.paused]
    return any(other.parent == ticket.parent and set(other.eligible) & set(ticket.gpus) for other in waiters)


def _why_strayed(ticket: Ticket, use: Use) -> str:
    if all(process.graphics for gpu in use.strayed for process in gpu.processes if process.job == ticket.id):
        return f"EGL and Vulkan ignore {MASK}, so tell the renderer which GPU to use."
    return f"Does it set {MASK} itself?"


def _idle_limit(policy: Policy) -> float:
    return min(policy.idle_warn, policy.idle_reclaim or policy.idle_warn)


def _has_unattributed_use(ticket: Ticket, snapshot: Snapshot) -> bool:
    """Whether the job's GPUs have use that belongs to no known job, which must be taken to be this one's."""
    for gpu in snapshot.gpus:
        if gpu.uuid not in ticket.gpus:
            continue
        if unlisted_memory(gpu, snapshot.policy) or has_unlisted_load(gpu):
            return True
        if any(process.job is None and is_work(process, gpu, snapshot.policy) for process in gpu.processes):
            return True
    return False
