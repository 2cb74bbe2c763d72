"""Enforced mode's confinement: a job is its cgroup, and the fence lets it open only its own GPUs."""

from collections.abc import Iterable, Sequence
from contextlib import closing

from gpurun import log
from gpurun.config import manifest
from gpurun.driver import devices, masks
from gpurun.enforced import fence_rules, job_cgroups, validation
from gpurun.enforced.fence import Fence
from gpurun.enforced.running_job import CgroupMembers, FencedJob
from gpurun.errors import GpurunError, UsageError
from gpurun.host import cgroups, processes, system
from gpurun.host.processes import ProcessHandle
from gpurun.ledger import locks
from gpurun.ledger.locks import HeldMutex
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.ticket import Entry, Job, Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.confinement import ConfinedJob, Confinement, Joined, Members
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot
from gpurun.text import printable


class CgroupConfinement(Confinement):
    """Any user can observe jobs through this. The methods that change anything need root."""

    exact = True

    def accept(self, machine: Machine, asked: LeaseRequest) -> tuple[LeaseRequest, ProcessHandle]:
        process = validation.own_process(machine.caller, asked.pid)
        try:
            fenced = fence_rules.applies(fence_rules.attached_fence(machine), machine.caller.uid, asked.pid)
            return validation.validated(asked, fenced), process
        except BaseException:
            process.close()
            raise

    def is_superseded(self) -> bool:
        """Enforced mode is turned off only while its queue is empty."""
        return False

    def new_job(self, job: Job) -> Job:
        return job._replace(cgroup="")

    def restrict(self, ticket: Ticket, asked: LeaseRequest, parent: Ticket | None, snapshot: Snapshot) -> Request:
        enclosing = self.enclosing_lease(asked, [other for other in snapshot.scan.holders if other.id != ticket.id])
        if enclosing and enclosing != parent:
            raise UsageError(f"process {asked.pid} has become a part of job {enclosing.id} while it waited.")
        # A new lease would move the process out of the frozen cgroup, perhaps with the GPU still open.
        suspended = [other for other in snapshot.tickets.values() if other.suspension and other.id != ticket.id]
        if suspended and (frozen := job_cgroups.jobs_containing(cgroups.of(asked.pid), suspended)):
            raise UsageError(f"process {asked.pid} is a part of job {frozen[0].id}, which is suspended.")
        sweep = snapshot.tickets.get(asked.request.sweep or 0)
        if sweep and sweep.uid != ticket.uid:
            raise UsageError(f"job {sweep.id} is not yours.")
        if not asked.fenced:
            return asked.request
        if asked.adopt and parent is None:
            raise UsageError(
                "in enforced mode, a process cannot be adopted: that would skip the queue.\nRestart it with gpurun."
            )
        request = _without_allocation(asked.request, snapshot.gpus)
        return _with_host_mask(request, parent.gpus if parent else asked.outer_uuids, snapshot.gpus)

    def check_gpu(self, gpu: Gpu) -> Gpu:
        if gpu.minor is None:
            return gpu._replace(fault=gpu.fault or "has no device node to fence", testable=False)
        return gpu

    def index_risk(self, ticket: Ticket) -> str | None:
        """Root's keeper may see more GPUs than a job in a batch allocation does."""
        return "a batch system may renumber the GPUs" if ticket.request.allocation else None

    def place(self, ticket: Ticket, snapshot: Snapshot) -> Ticket:
        origin = cgroups.of(ticket.job.pid) or "/"
        limits = _memory_limits(ticket, snapshot.gpus)
        above = job_cgroups.origin_for_limits(origin) if limits else origin
        cgroup = job_cgroups.path_for(ticket.id, above, snapshot.tickets.get(ticket.parent or 0))
        minors = tuple(gpu.minor for gpu in snapshot.gpus if gpu.uuid in ticket.gpus and gpu.minor is not None)
        job = ticket.job._replace(cgroup=cgroup, origin=origin)
        return ticket._replace(job=job, minors=minors, memory_limits=limits, limits_pending=bool(limits))

    def confine(self, machine: Machine, ticket: Ticket, process: ProcessHandle | None) -> ConfinedJob:
        return FencedJob(machine, ticket, process)

    def join(self, machine: Machine, job_id: int, pid: int) -> Joined | None:
        process = validation.own_process(machine.caller, pid)
        # Without the mutex, the job could be seen to have ended, and its GPU granted, just before the process enters.
        with closing(process), locks.mutex(machine.folder), job_cgroups.explained("join the job"):
            live = machine.scan().live
            ticket = live.get(job_id)
            if ticket is None or not ticket.job.cgroup or not cgroups.is_populated(ticket.job.cgroup):
                return None
            if ticket.uid != machine.caller.uid:
                raise UsageError(f"job {job_id} is not yours.")
            if enclosing := job_cgroups.jobs_containing(cgroups.of(pid), live.values()):
                raise UsageError(f"process {pid} is a part of job {enclosing[0].id} already.")
            job_cgroups.move_in(process, ticket.job.cgroup)
        return Joined()

    def members(self, ticket: Ticket, *, since_grant: bool = False) -> Members:
        return CgroupMembers(ticket.job)

    def contains(self, ticket: Ticket, pid: int) -> bool:
        return cgroups.is_within(cgroups.of(pid), ticket.job.cgroup)

    def kill_all(self, ticket: Ticket) -> None:
        if ticket.job.cgroup:
            cgroups.kill(ticket.job.cgroup)

    def set_frozen(self, ticket: Ticket, frozen: bool) -> bool:
        if not ticket.job.cgroup:
            return False
        cgroups.set_frozen(ticket.job.cgroup, frozen)
        return cgroups.is_frozen(ticket.job.cgroup)

    def reap(self, mutex: HeldMutex, machine: Machine, dead: Sequence[Ticket], live: Iterable[Ticket]) -> None:
        """Until this runs, the rules are harmless: their cgroups are empty, and only root can enter them."""
        for ticket in dead:
            if cgroup := _existing_cgroup(ticket):
                cgroups.remove(cgroup)
        with log.on_failure("cannot remove the device rules of ended jobs", OSError, GpurunError):
            installed = manifest.required()
            attached = Fence.find(installed.enforce.scope)
            if attached and fence_rules.stale(attached.rules(), live, installed):
                fence_rules.prune(attached, machine, installed)

    def begin_scan(self) -> None:
        """Nothing is cached."""

    def is_populated(self, entry: Entry) -> bool:
        cgroup = _existing_cgroup(entry.ticket)
        return cgroup is not None and cgroups.is_populated(cgroup)

    def job_of(self, process: GpuProcess, holders: Sequence[Ticket]) -> Ticket | None:
        enclosing = job_cgroups.jobs_containing(process.cgroup, holders)
        return enclosing[-1] if enclosing else None

    def enclosing_lease(self, asked: LeaseRequest, holders: Sequence[Ticket]) -> Ticket | None:
        if holders and (enclosing := job_cgroups.jobs_containing(cgroups.of(asked.pid), holders)):
            return enclosing[-1]
        # A process that has given up its lease may go back into it, while its workers keep that alive.
        for ticket in holders:
            job = ticket.job
            if (job.mark, job.pid) == (asked.outer_mark, asked.pid) and processes.process(job.pid, job.start):
                return ticket
        return None


def _memory_limits(ticket: Ticket, gpus: Sequence[Gpu]) -> tuple[int, ...]:
    """A nested job gets none. Its limit would replace its parent's, and let the two together use more."""
    by_uuid = {gpu.uuid: gpu for gpu in gpus if gpu.can_limit}
    if not ticket.request.booked or ticket.parent is not None or not by_uuid.keys() >= set(ticket.gpus):
        return ()
    return tuple(ticket.request.booking(by_uuid[uuid].capacity) or 0 for uuid in ticket.gpus)


def _existing_cgroup(ticket: Ticket) -> str | None:
    """The job's cgroup, unless it has none or is from an earlier boot."""
    return ticket.job.cgroup if ticket.job.cgroup and ticket.job.boot == system.boot_id() else None


def _without_allocation(request: Request, gpus: Sequence[Gpu]) -> Request:
    """Anybody can set a batch system's variables, so they only narrow the choice of GPUs, and waive no rule."""
    if request.allocation is None:
        return request
    allocated = devices.allocated(request.allocation, gpus)
    candidates = devices.named(request.among, gpus) or allocated
    among = tuple(gpu.uuid for gpu in candidates if gpu in allocated)
    if not among:
        raise UsageError(f"{printable(request.allocation.system)} gave this job only GPU {devices.labels(allocated)}.")
    return request._replace(allocation=None, among=among)


def _with_host_mask(request: Request, outer_uuids: Sequence[str], gpus: Sequence[Gpu]) -> Request:
    """Inside a fenced job, a mask counts that job's GPUs from 0. Translate it to UUIDs."""
    if request.mask is None or masks.is_by_uuid(request.mask):
        return request
    outer = [gpu for gpu in gpus if gpu.uuid in outer_uuids]
    visible = masks.masked(request.mask, [gpu._replace(index=index) for index, gpu in enumerate(outer)])
    return request._replace(mask=",".join(gpu.uuid for gpu in visible)) if visible else request
