"""Which jobs a gpuctl command is about."""

from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from gpurun.control import jobs
from gpurun.control.permissions import AnyJob
from gpurun.errors import UsageError
from gpurun.ledger import history
from gpurun.model.listing import CANCEL, Listing
from gpurun.model.request import Request
from gpurun.model.ticket import Record, Ticket
from gpurun.state.machine import Machine
from gpurun.text import printable


class Selection(NamedTuple):
    """Jobs that are named by their ids, which must exist, and those of the user `uid` that match the other fields."""

    uid: int
    ids: tuple[int, ...] = ()
    ranges: tuple[range, ...] = ()
    everything: bool = False
    name: str | None = None  # A pattern, as in the shell.

    @property
    def searches(self) -> bool:
        """Whether it may match jobs beyond `ids`."""
        return bool(self.ranges) or self.everything or (self.name is not None and not self.ids)

    def in_ranges(self, job_id: int) -> bool:
        return any(job_id in each for each in self.ranges)

    def matches(self, job_id: int, job: Request | Record) -> bool:
        """Whether a job of the user `uid` is selected by more than its id."""
        if not self.searches or (self.ranges and not self.everything and not self.in_ranges(job_id)):
            return False
        return self.name is None or fnmatchcase(job.name or job.command, self.name)


def live(machine: Machine, selection: Selection) -> list[AnyJob]:
    """The named jobs, in whatever state, and the matching ones that have not ended. A sweep includes its lines."""
    named = [jobs.find(machine, job_id) for job_id in dict.fromkeys(selection.ids)]
    if not selection.searches:
        return named
    listings = [each for each in machine.backlog.all(selection.uid) if each.order != CANCEL]
    tickets = [ticket for ticket in machine.scan().live.values() if ticket.uid == selection.uid]
    current: dict[int, Ticket | Listing] = {job.id: job for job in listings}
    current |= {ticket.id: ticket for ticket in tickets}
    found = {job_id: job for job_id, job in sorted(current.items()) if selection.matches(job_id, job.request)}
    return named + [job for job in found.values() if job.id not in selection.ids and job.request.sweep not in found]


def ended_in_ranges(machine: Machine, selection: Selection) -> list[Record]:
    """The user's jobs in the selection's ranges that are in the history."""

    class Ranges:
        """The ids in those ranges."""

        def __contains__(self, job_id: object) -> bool:
            return isinstance(job_id, int) and selection.in_ranges(job_id)

    records = history.find_all(machine.folder, Ranges()).values() if selection.ranges else ()
    return [each for each in records if each.uid == selection.uid and selection.matches(each.id, each)]


def require_name_in_history(machine: Machine, selection: Selection) -> None:
    """Raise UsageError if no job has ever matched the pattern, so that a typing mistake stops a script."""
    records = (
        each for file in history.files(machine.folder) if file.uid == selection.uid for each in history.read(file)
    )
    if not any(selection.matches(record.id, record) for record in records):
        raise UsageError(f"no job matches --name {printable(selection.name or '')}.\nTo see the names: gpuctl status")


def latest(machine: Machine, *, with_log: bool = False) -> int:
    """The id of the caller's latest job. A sweep counts, and its lines do not."""
    uid = machine.caller.uid
    current = live(machine, Selection(uid, everything=True))
    job_ids = [job.id for job in current if isinstance(job, Ticket | Listing) and (job.request.log or not with_log)]
    if file := next((file for file in history.files(machine.folder) if file.uid == uid), None):
        records = (each for each in history.read(file) if not each.sweep and (each.log or not with_log))
        job_ids += [record.id for record in islice(records, 1000)]
    if not job_ids:
        raise UsageError(f"you have no job{' with a log' if with_log else ''} yet.\nTo see all jobs: gpuctl status")
    return max(job_ids)
