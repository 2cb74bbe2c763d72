"""Sampling a running job: how busy it is, how much memory it takes, and whether it keeps to its lease."""

from gpurun.driver import devices
from gpurun.keeper.notices import Notices
from gpurun.model.settings import Policy
from gpurun.model.ticket import IDLE, LINGER, WAITING, Ticket
from gpurun.scheduler.activity import has_unlisted_load, is_work, unlisted_memory
from gpurun.scheduler.job_use import Use, family, use_of
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration, format_size

_SLOWEST = 30.0


class Sampler:
    def __init__(self, started: float, notices: Notices) -> None:
        self._started = self._sampled = self._worked = started
        self._notices = notices
        self._busy = 0.0
        self._memory: int | None = None
        self.peak_memory: int | None = None
        self.pids: set[int] = set()

    @property
    def busy(self) -> float | None:
        return round(self._busy / (self._sampled - self._started), 3) if self._sampled > self._started else None

    def interval(self, now: float, policy: Policy) -> float:
        """Often at first, so that short jobs are measured too, and always well within the idle limits."""
        return max(min(max(now - self._started, 1.0), _SLOWEST, _idle_limit(policy) / 4), 0.1)

    def sample(self, ticket: Ticket, snapshot: Snapshot, exited: float | None) -> Ticket:
        """`ticket`, saying whether it is idle and whether it gives way. `exited` is when its command ended."""
        policy, now = snapshot.policy, snapshot.now
        use = use_of(ticket, snapshot.gpus, snapshot.tickets.values())
        present = bool(use.pids) or _unattributed(ticket, snapshot)
        loads = [gpu.utilization for gpu in snapshot.gpus if gpu.uuid in ticket.gpus]
        unknown = len(loads) < len(ticket.gpus) or any(
            gpu.uuid in ticket.gpus and not gpu.capacity for gpu in snapshot.gpus
        )
        # Utilization is the whole GPU's, so a sharer is given the benefit of the doubt, as is a card that reports none.
        if unknown or (present and any(load != 0 for load in loads)):
            self._busy += now - self._sampled
            self._worked = now
        elif use.memory != self._memory and self._memory is not None:
            self._worked = now
        self._sampled, self._memory, self.pids = now, use.memory, use.pids
        if use.memory:
            self.peak_memory = max(self.peak_memory or 0, use.memory)

        idle = now - self._worked
        self._warn(ticket, use, idle, snapshot)
        yields = None
        nested = len(family(ticket, snapshot.tickets.values())) > 1
        if exited is not None and now - exited >= policy.linger and not (present or nested or ticket.request.container):
            yields = LINGER
        elif policy.idle_reclaim is not None and idle >= policy.idle_reclaim:
            yields = IDLE
        idle_since = self._worked if idle >= _idle_limit(policy) else None
        return ticket._replace(yields=yields, idle_since=idle_since, busy=round(self.busy or 0, 1))

    def _warn(self, ticket: Ticket, use: Use, idle: float, snapshot: Snapshot) -> None:
        job, policy = f"job {ticket.id}", snapshot.policy
        if use.outgrown:
            sizes = f"uses {format_size(use.memory or 0)} but booked {format_size(use.booked or 0)}"
            self._notices.advise("outgrown", f"{job} {sizes}. Others on its GPU may run out of memory.")
        if use.strayed:
            where = f"GPU {devices.labels(use.strayed)}, outside its lease (GPU {','.join(ticket.labels)})"
            self._notices.advise("strayed", f"{job} is using {where}. {_why_strayed(ticket, use)}")
        waiters = (other for other in snapshot.tickets.values() if other.state == WAITING and not other.paused)
        if idle < policy.idle_warn:
            self._notices.forget("idle")
        elif any(other.parent == ticket.parent and set(other.eligible) & set(ticket.gpus) for other in waiters):
            threat = f" After {format_duration(policy.idle_reclaim)} it will be ended." if policy.idle_reclaim else ""
            advice = f"{job} has done no GPU work for {format_duration(idle)}, and others wait.{threat}"
            if ticket.job.program and self.peak_memory is None:  # The guard took this lease, and nothing has used it.
                advice += " If it needs no GPU, start it with CUDA_VISIBLE_DEVICES= (empty) next time."
            self._notices.advise("idle", advice)


def _why_strayed(ticket: Ticket, use: Use) -> str:
    if all(process.graphics for gpu in use.strayed for process in gpu.processes if process.job == ticket.id):
        return "EGL and Vulkan ignore CUDA_VISIBLE_DEVICES, so tell the renderer which GPU to use."
    return "Does it set CUDA_VISIBLE_DEVICES itself?"


def _idle_limit(policy: Policy) -> float:
    return min(policy.idle_warn, policy.idle_reclaim or policy.idle_warn)


def _unattributed(ticket: Ticket, snapshot: Snapshot) -> bool:
    """Whether there is use of its GPUs that we cannot pin on anybody, and so must take for its own."""
    for gpu in snapshot.gpus:
        if gpu.uuid in ticket.gpus:
            if unlisted_memory(gpu, snapshot.policy) or has_unlisted_load(gpu):
                return True
            if any(process.job is None and is_work(process, gpu, snapshot.policy) for process in gpu.processes):
                return True
    return False
