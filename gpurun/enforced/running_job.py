"""A running job in enforced mode: its cgroup, its device rules and its processes."""

from collections.abc import Collection

from gpurun import log
from gpurun.driver import nodes
from gpurun.enforced import fence_rules, job_cgroups
from gpurun.enforced.fence import DeviceRule
from gpurun.errors import GpurunError
from gpurun.host import cgroups, processes
from gpurun.host.processes import ProcessHandle
from gpurun.model.ticket import Job, Ticket
from gpurun.paths import JOB_CGROUP
from gpurun.state.confinement import ConfinedJob, Member
from gpurun.state.machine import Machine


class FencedJob(ConfinedJob):
    """A job's cgroup and its rules in the fence. A detached sweep of 0.1.0 has neither."""

    descriptor = None

    def __init__(self, machine: Machine, ticket: Ticket, process: ProcessHandle | None) -> None:
        """The ticket names the cgroup before that exists, so a crash at any step leaves no rule without a lease."""
        self._machine = machine
        self._ticket = ticket
        self._cgroup = ticket.job.cgroup or ""
        self._rules: set[DeviceRule] = set()
        if not self._cgroup:
            return
        try:
            with job_cgroups.explained("put the job in its cgroup"):
                cgroups.make(self._cgroup)
                if process:
                    job_cgroups.move_in(process, self._cgroup)
                self._rules = fence_rules.rules_of(ticket)
                fence_rules.attached_fence(machine).allow(set() if ticket.limits_pending else self._rules)
        except GpurunError:
            if process:
                self.release()
            raise

    def is_populated(self) -> bool:
        return bool(self._cgroup) and cgroups.is_populated(self._cgroup)

    def has_gpu_open(self) -> bool:
        return bool(self._cgroup) and any(
            nodes.has_open(pid, self._ticket.minors) for pid in cgroups.pids(self._cgroup)
        )

    def let_out(self, pid: int) -> None:
        """A process with a GPU open stays, unless it returns to an outer job, whose lease covers that GPU."""
        if not self._cgroup:
            return
        is_nested = JOB_CGROUP in cgroups.root_controlled(self._ticket.job.origin)
        if is_nested or not nodes.has_open(pid, self._ticket.minors):
            self._move_out(pid)

    def release(self) -> bool:
        """The rules are revoked before the check, so that no process can open a GPU after it."""
        if not self._cgroup:
            return True
        attached = None
        # If this fails, the rules still let nobody through once the cgroup is gone.
        with log.on_failure(f"cannot revoke the device rules of job {self._ticket.id}", GpurunError, OSError):
            attached = fence_rules.attached_fence(self._machine)
            attached.revoke(self._rules)
        in_use = True  # If the check fails, the job goes on, and needs its rules back.
        try:
            in_use = self.has_gpu_open()
        finally:
            if in_use and attached:
                attached.allow(self._rules)
        if in_use:
            return False
        for pid in cgroups.pids(self._cgroup, beneath=False):
            self._move_out(pid)
        cgroups.remove(self._cgroup)
        return True

    def close(self) -> None:
        """Nothing is kept open."""

    def _move_out(self, pid: int) -> None:
        with log.on_failure(f"cannot move process {pid} out of job {self._ticket.id}", OSError):
            job_cgroups.move_out(pid, self._ticket.job.origin, self._cgroup)


class CgroupMembers:
    """The launched process, and the processes in the job's cgroup. Marks are ignored, because they can be copied."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def scan(self) -> list[Member]:
        job = self._job
        found = [processes.process(job.pid, job.start)]
        if job.cgroup:
            for pid in set(cgroups.pids(job.cgroup)) - {job.pid}:
                process = processes.process(pid)
                # Checked again after reading the start time, so that it is about this process and not a later one.
                if cgroups.is_within(cgroups.of(pid), job.cgroup):
                    found.append(process)
        return [Member(process, marked=True, certain=True) for process in found if process]

    def confirm(self, pids: Collection[int]) -> None:
        """Every member is certain already."""
