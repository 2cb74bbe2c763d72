"""Which processes are a job."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from gpurun.host import cgroups, processes
from gpurun.host.processes import Process
from gpurun.model.ticket import Job

_RESCANS = 10


class Member(NamedTuple):
    process: Process
    marked: bool
    certain: bool  # Known by more than the mark, which a tmux server started in the job passes to unrelated shells.


class Members:
    """Follows one job. Processes found not to belong are not read again, so only the first scan costs much."""

    def __init__(self, job: Job, uid: int) -> None:
        self._job = job
        self._uid = uid
        self._certain = {(job.pid, job.start), *job.members}
        self._outsiders: set[tuple[int, int]] = set()  # By pid and /proc inode, which changes when the pid is reused.

    def scan(self) -> list[Member]:
        members: list[Member] = []
        for _ in range(_RESCANS):
            members, raced = self._scan_once()
            # One that ended between our listing and our reading it may have forked a child that we did not list.
            if members or not raced:
                break
        self._certain = {(member.process.pid, member.process.start) for member in members if member.certain}
        return members

    def confirm(self, pids: Collection[int]) -> None:
        """Members among `pids` use the job's GPU, which makes them certain."""
        self._certain |= {(found.pid, found.start) for found, *_ in self.scan() if found.pid in pids}

    def _scan_once(self) -> tuple[list[Member], bool]:
        with os.scandir("/proc") as entries:
            listed = {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}
        read = {key: processes.process(key[0]) for key in listed - self._outsiders}
        young = [found for found in read.values() if found and found.start >= self._job.start]
        members: dict[int, Member] = {}
        for found in _parents_first(young):
            if member := self._judge(found, members):
                members[found.pid] = member
        self._outsiders = {key for key in listed if key[0] not in members}
        return list(members.values()), None in read.values()

    def _judge(self, found: Process, members: dict[int, Member]) -> Member | None:
        job = self._job
        if (found.pid, found.start) == (job.pid, job.start):
            return Member(found, True, True)
        mark = processes.mark_of(found.pid)
        if mark == processes.NO_LEASE:
            return None
        marked = mark == job.mark
        known = (found.pid, found.start) in self._certain
        if not (marked or known or found.start > job.since):
            return None
        parent = members.get(found.parent)
        grouped = found.group == job.pid and (marked or parent is not None or self._orphan_of_group(found))
        certain = (
            known or grouped or (parent is not None and parent.certain) or (marked and found.session == job.session)
        )
        return Member(found, marked, certain) if certain or marked or parent else None

    def _orphan_of_group(self, found: Process) -> bool:
        """In the job's group, and not the child of a bystander there, such as the `xargs` of a pipeline."""
        leader, parent = processes.process(self._job.pid), processes.process(found.parent)
        if leader is not None and leader.start != self._job.start:  # The number has been reused.
            return False
        return processes.owner(found.pid) == self._uid and (parent is None or parent.group != found.group)


class Enclosed(Members):
    """In enforced mode: what the kernel has in the job's cgroup, and the launched process. Marks can be copied."""

    def scan(self) -> list[Member]:
        job = self._job
        listed = map(processes.process, set(cgroups.pids(job.cgroup)) - {job.pid} if job.cgroup else ())
        # Asked again once we have the start time, so that the answer is about that process, and no later one.
        inside = [found for found in listed if found and cgroups.is_within(cgroups.of(found.pid), job.cgroup)]
        return [Member(found, True, True) for found in (processes.process(job.pid, job.start), *inside) if found]


def members_of(job: Job, uid: int) -> Members:
    return Members(job, uid) if job.cgroup is None else Enclosed(job, uid)


class Traces:
    """The marks and process groups of all live processes, so that many dead tickets cost one scan between them."""

    def __init__(self) -> None:
        self._pids: defaultdict[int | None, list[int]] = defaultdict(list)  # Marks are far larger than group numbers.
        self._seen: set[str] = set()

    def remain(self, job: Job, uid: int) -> bool:
        """Whether any process of a job is left. Reading every process in full is for when nothing less will tell."""
        if not self._seen:
            self._scan()
        for _ in range(_RESCANS):
            marked, grouped = list(self._pids[job.mark]), list(self._pids[job.pid])
            if any((found := processes.process(pid)) and found.start >= job.start for pid in marked):
                return True
            if job.members or any(map(processes.process, grouped)):
                break
            if marked or grouped:  # Those are zombies, or have ended since the scan, and may have forked first.
                self._scan()
            if (marked, grouped) == (self._pids[job.mark], self._pids[job.pid]):
                return False
        return bool(Members(job, uid).scan())

    def _scan(self) -> None:
        for _ in range(_RESCANS):  # Until nobody has forked behind our back.
            new = {name for name in os.listdir("/proc") if name.isdigit()} - self._seen
            if not new:
                break
            self._seen |= new
            for pid in map(int, new):
                with suppress(OSError):
                    for trace in (processes.mark_of(pid), os.getpgid(pid)):
                        self._pids[trace].append(pid)


def _parents_first(found: list[Process]) -> list[Process]:
    """Start times are too coarse for this, and pids wrap."""
    parents = {each.pid: each.parent for each in found}

    def depth(each: Process) -> int:
        steps, pid = 0, each.pid
        while pid in parents and steps <= len(parents):
            steps, pid = steps + 1, parents[pid]
        return steps

    return sorted(found, key=depth)
