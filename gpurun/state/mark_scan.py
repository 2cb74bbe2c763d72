"""Cooperative mode: finding a job's processes in /proc."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from gpurun.host import processes
from gpurun.host.processes import Process
from gpurun.model.ticket import Job
from gpurun.state.confinement import Member

_MAX_RESCANS = 10
_FEW = 64
_Key = tuple[str, int]  # An entry of /proc: its name, and its inode, which changes when a pid is reused.


class ProcessTable:
    """When each process started. All the jobs of a keeper share it, so a process that is in none is read only once."""

    def __init__(self) -> None:
        self._starts: dict[_Key, int] = {}

    def started_since(self, ticks: int, pids: Collection[int]) -> tuple[set[_Key], bool]:
        """The processes that started from `ticks` on or are among `pids`, and whether one ended before it was read."""
        with os.scandir("/proc") as entries:
            listed = {(entry.name, entry.inode()) for entry in entries}
        for key in self._starts.keys() - listed:
            del self._starts[key]
        raced = False
        for key in listed - self._starts.keys():
            is_process = key[0].isdigit()
            process = processes.process(int(key[0])) if is_process else None
            self._starts[key] = process.start if process else -1
            raced = raced or (is_process and process is None)
        names, ticks = set(map(str, pids)), max(ticks, 0)  # A forged ticket must not select the entries that have -1.
        return {key for key, start in self._starts.items() if start >= ticks or key[0] in names}, raced


class MarkedMembers:
    """Follows one job. A process outside it is read again only if it gets the mark."""

    def __init__(self, table: ProcessTable, job: Job, uid: int, *, since_grant: bool = False) -> None:
        """`since_grant` says that no process of the job but the launched one is older than the grant, which is now."""
        self._table = table
        self._checkpoint = processes.fork_counts() if since_grant and not job.program else None
        self._oldest = 0 if job.program else job.since if since_grant else job.start
        self._job = job
        self._uid = uid
        self._certain = {(job.pid, job.start), *job.members}
        self._outsiders: set[_Key] = set()
        self._markable: set[int] = set()  # The pids of the outsiders that may yet be given the job's mark.

    def scan(self) -> list[Member]:
        members: list[Member] = []
        for _ in range(_MAX_RESCANS):
            members, raced = self._scan_once()
            # A process that ended between the listing and our reading it may have forked a child that is not listed.
            if members or not raced:
                break
        self._certain = {(member.process.pid, member.process.start) for member in members if member.certain}
        return members

    def confirm(self, pids: Collection[int]) -> None:
        for member in self.scan():
            if member.process.pid in pids:
                self._certain.add((member.process.pid, member.process.start))

    def _scan_once(self) -> tuple[list[Member], bool]:
        """The members, and whether a listed process ended before it was read."""
        listed, raced = self._few_newest() or self._table.started_since(self._oldest, [pid for pid, _ in self._certain])
        newly_marked = {pid for pid in self._markable if processes.mark_of(pid) == self._job.mark}
        read = [processes.process(pid) for pid in newly_marked | {int(pid) for pid, _ in listed - self._outsiders}]
        members: dict[int, Member] = {}
        for process in _parents_first([process for process in read if process and self._is_candidate(process)]):
            if member := self._as_member(process, members.get(process.parent)):
                members[process.pid] = member
            elif processes.owner(process.pid) == self._uid:
                self._markable.add(process.pid)
        self._outsiders = {(pid, inode) for pid, inode in listed if int(pid) not in members}
        self._markable &= {int(pid) for pid, _ in self._outsiders}
        return list(members.values()), raced or None in read

    def _few_newest(self) -> tuple[set[_Key], bool] | None:
        """Like `ProcessTable.started_since`, without listing /proc. None once many pids have been issued."""
        before, now = self._checkpoint, processes.fork_counts() if self._checkpoint else None
        if not before or not now or now.total - before.total > _FEW or not 0 <= now.last_pid - before.last_pid <= _FEW:
            self._checkpoint = None
            return None
        pids = (self._job.pid, *range(before.last_pid + 1, now.last_pid + 1))
        listed = {(str(pid), 0) for pid in pids if processes.is_process(pid)}
        return listed, now != processes.fork_counts()  # One of those that are gone may have forked first.

    def _is_candidate(self, process: Process) -> bool:
        """Only a lease that the guard took can have a process that is older than the job's own."""
        if process.start >= self._job.start:
            return True
        return bool(self._job.program) and processes.owner(process.pid) == self._uid

    def _as_member(self, process: Process, parent: Member | None) -> Member | None:
        """None if the process does not belong to the job. `parent` is given if that does."""
        job = self._job
        if (process.pid, process.start) == (job.pid, job.start):
            return Member(process, marked=True, certain=True)
        mark = processes.mark_of(process.pid)
        if mark == processes.NO_LEASE:
            return None
        marked = mark == job.mark
        if (process.pid, process.start) in self._certain:
            return Member(process, marked, certain=True)
        if not marked and process.start <= job.since:
            return None
        certain = self._is_certain(process, marked, parent)
        if certain or marked or parent:
            return Member(process, marked, certain)
        return None

    def _is_certain(self, process: Process, marked: bool, parent: Member | None) -> bool:
        if parent and parent.certain:
            return True
        if marked and process.session == self._job.session:
            return True
        return process.group == self._job.pid and (marked or parent is not None or self._is_orphan_in_group(process))

    def _is_orphan_in_group(self, process: Process) -> bool:
        """Whether a process in the job's group is not the child of a bystander there, such as a pipeline's `xargs`."""
        leader, parent = processes.process(self._job.pid), processes.process(process.parent)
        if leader is not None and leader.start != self._job.start:  # The group's number has been reused.
            return False
        return processes.owner(process.pid) == self._uid and (parent is None or parent.group != process.group)


class ProcessIndex:
    """All live processes by mark and by process group, so that many dead tickets cost only one scan of /proc."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._by_mark: defaultdict[int | None, list[int]] = defaultdict(list)
        self._by_group: defaultdict[int, list[int]] = defaultdict(list)
        self._seen: set[str] = set()

    def has_members(self, job: Job, uid: int) -> bool:
        """Whether any process of a job is left. Every process is read in full only if the index cannot tell."""
        if not self._seen:
            self._update()
        for _ in range(_MAX_RESCANS):
            marked, grouped = list(self._by_mark[job.mark]), list(self._by_group[job.pid])
            if any(process and process.start >= job.start for process in map(processes.process, marked)):
                return True
            if job.members or any(map(processes.process, grouped)):
                break
            if marked or grouped:  # These are zombies, or have ended since the scan, and may have forked first.
                self._update()
            if (marked, grouped) == (self._by_mark[job.mark], self._by_group[job.pid]):
                return False
        return bool(MarkedMembers(self._table, job, uid).scan())

    def _update(self) -> None:
        for _ in range(_MAX_RESCANS):  # Repeat until no process has forked during the scan.
            new = {name for name in os.listdir("/proc") if name.isdigit()} - self._seen
            if not new:
                break
            self._seen |= new
            for pid in map(int, new):
                with suppress(ProcessLookupError, PermissionError):
                    mark, group = processes.mark_of(pid), os.getpgid(pid)
                    self._by_mark[mark].append(pid)
                    self._by_group[group].append(pid)


def _parents_first(unordered: list[Process]) -> list[Process]:
    """Sort by depth in the process tree. Start times are too coarse for that, and pids wrap around."""
    parents = {process.pid: process.parent for process in unordered}

    def depth(process: Process) -> int:
        steps, pid = 0, process.pid
        while pid in parents and steps <= len(parents):
            steps, pid = steps + 1, parents[pid]
        return steps

    return sorted(unordered, key=depth)
