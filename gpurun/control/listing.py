"""Changing the backlog for the caller: listing a new job, bringing listings up to date, and an operator's orders."""

import time
from collections.abc import Sequence
from itertools import groupby

from gpurun.control import auditing
from gpurun.control.permissions import require_administrator, require_owner_or_operator
from gpurun.host import system
from gpurun.ledger import history, locks, reservations
from gpurun.ledger.locks import HeldMutex
from gpurun.model.listing import CANCEL, Listing, Outcome, public
from gpurun.model.ticket import Record, Ticket
from gpurun.state import accounting, counting
from gpurun.state.machine import Machine


def add(machine: Machine, listing: Listing) -> int:
    """List a new job, and return its id."""
    with locks.mutex(machine.folder) as mutex:
        listing = _own(machine, listing)._replace(id=machine.accounts.next_id(mutex), submitted=round(time.time(), 3))
        machine.backlog.change(mutex, listing.uid, [listing])
    return listing.id


def update(machine: Machine, listings: Sequence[Listing], ended: Sequence[Outcome]) -> list[int]:
    """Replace or restore these listings, and move ended jobs to the history.

    Returns the ids that cannot be restored, because they have been issued again after the ledger was deleted.
    """
    uid, backlog = machine.caller.uid, machine.backlog
    job_ids = {job.id for job in listings} | {job.id for job in ended}
    last_id, listed = machine.accounts.last_id(), backlog.find_all(job_ids, uid)
    unlisted = {each.id: _own(machine, each) for each in listings if each.id not in listed}
    taken = _taken(machine, list(unlisted.values()), last_id)
    with locks.mutex(machine.folder) as mutex:
        taken |= _restore_ids(mutex, machine, unlisted.keys() - taken, last_id)
        scan = machine.scan()
        if scan.dead:  # This records and unlists the jobs that were running.
            accounting.reap(mutex, machine, scan)
        listed = backlog.find_all(job_ids, uid)
        current = [_own(machine, each, listed.get(each.id)) for each in listings if each.id not in taken]
        current = [each for each in current if each.id in listed or each.id in unlisted]  # Another has just ended.
        unticketed = [each for each in ended if each.id in listed and not _has_ticket(machine, listed[each.id])]
        _record(mutex, machine, [(listed[outcome.id], outcome) for outcome in unticketed if outcome.cause])
        backlog.change(mutex, uid, current, [outcome.id for outcome in unticketed])
    return sorted(taken)


def _record(mutex: HeldMutex, machine: Machine, ended: Sequence[tuple[Listing, Outcome]]) -> None:
    """Add jobs to the history and to their owner's totals. The totals count a sweep's lines, and not the sweep."""
    jobs = []
    for listing, outcome in ended:
        record = accounting.listing_record(listing, outcome)
        with machine.folder.explained("write to"):
            history.write(machine.folder, record)
        if not listing.is_sweep:
            jobs.append(record)
    counting.count_outcomes(mutex, machine.folder, machine.caller.uid, jobs)


def order(machine: Machine, job_ids: Sequence[int], what: str | None, reason: str) -> None:
    """Give an order for other users' jobs, or with None take a hold back. Their dispatchers carry it out."""
    with locks.mutex(machine.folder) as mutex:
        listings = [each for each in machine.backlog.find_all(set(job_ids)).values() if each.order != CANCEL]
        for listing in listings:
            require_owner_or_operator(machine, listing, what or "release")
            if listing.order and what != CANCEL:
                require_administrator(machine, f"release job {listing.id}, which an administrator has held")
        for uid, own in groupby(sorted(listings, key=lambda each: each.uid), key=lambda each: each.uid):
            ordered = (each._replace(order=what, ordered_by=machine.caller.uid, order_reason=reason) for each in own)
            machine.backlog.change(mutex, uid, ordered)
    auditing.record_jobs(machine, what or "release", [each for each in listings if each.order != what], reason)


def _own(machine: Machine, listing: Listing, old: Listing | None = None) -> Listing:
    """The listing with the fields that its owner does not choose."""
    listing = listing._replace(uid=machine.caller.uid, request=public(listing.request), boot=system.boot_id())
    if old is None:
        return listing._replace(order=None, ordered_by=0, order_reason="")
    listing = listing._replace(order=old.order, ordered_by=old.ordered_by, order_reason=old.order_reason)
    return listing._replace(submitted=old.submitted)


def _has_ticket(machine: Machine, listing: Listing) -> bool:
    entry = machine.entry(listing.id)
    return entry is not None and _is_same(listing, entry.ticket)


def _taken(machine: Machine, unlisted: Sequence[Listing], last_id: int) -> set[int]:
    """Those of these jobs' ids that are another job's by now.

    A job goes from the backlog to a ticket to the history, so a search in that order needs no mutex.
    """
    if not unlisted:
        return set()
    job_ids, root_only = {each.id for each in unlisted}, machine.folder.root_only
    issued = {job_id for job_id in job_ids if job_id <= last_id}
    # Root takes no user's word for which ids it has issued, or when.
    taken = job_ids - issued if root_only else set()
    since = 0 if root_only else min(each.submitted for each in unlisted)
    taken |= machine.backlog.find_all(issued).keys()
    taken |= {job_id for job_id in issued if machine.folder.has(f"{job_id}.{reservations.SUFFIX}")}
    others: dict[int, Ticket | Record] = {job_id: entry.ticket for job_id in issued if (entry := machine.entry(job_id))}
    others = history.find_all(machine.folder, issued - taken, since) | others
    return taken | {each.id for each in unlisted if each.id in others and not _is_same(each, others[each.id])}


def _restore_ids(mutex: HeldMutex, machine: Machine, job_ids: set[int], last_id: int) -> set[int]:
    """Keep these ids from being issued again. Returns those that others have got since `last_id` was the last."""
    if not job_ids:
        return set()
    issued_now = machine.accounts.last_id()
    if max(job_ids) > issued_now:
        machine.accounts.skip_to(mutex, max(job_ids))
    # A keeper issues an id just before it writes the ticket, so the search without the mutex can have missed that.
    taken = {job_id for job_id in job_ids if last_id < job_id <= issued_now or _is_anothers(machine, job_id)}
    return taken | machine.backlog.find_all(job_ids).keys()


def _is_anothers(machine: Machine, job_id: int) -> bool:
    entry = machine.entry(job_id)
    is_anothers_ticket = entry is not None and entry.ticket.uid != machine.caller.uid
    return is_anothers_ticket or machine.folder.has(f"{job_id}.{reservations.SUFFIX}")


def _is_same(listing: Listing, job: Ticket | Record) -> bool:
    """Whether a ticket or a record with the listing's id is of the same job."""
    shown = job.request if isinstance(job, Ticket) else job
    return (job.uid, shown.command, shown.log) == (listing.uid, listing.request.command, listing.request.log)
