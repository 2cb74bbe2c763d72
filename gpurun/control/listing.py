"""Changing the backlog for the caller: listing a new job, bringing listings up to date, and an operator's orders."""

import time
from collections.abc import Sequence
from itertools import groupby

from gpurun.control.permissions import require_administrator, require_owner_or_operator
from gpurun.host import system
from gpurun.ledger import history, locks, reservations
from gpurun.ledger.locks import HeldMutex
from gpurun.model.listing import CANCEL, Listing, Outcome, public
from gpurun.model.ticket import Record, Ticket
from gpurun.state import accounting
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
    with locks.mutex(machine.folder) as mutex:
        scan = machine.scan()
        if scan.dead:  # This records and unlists the jobs that were running.
            accounting.reap(mutex, machine, scan)
        listed = backlog.find_all(job_ids, uid)
        taken = _taken(mutex, machine, [_own(machine, each) for each in listings if each.id not in listed])
        current = [_own(machine, each, listed.get(each.id)) for each in listings if each.id not in taken]
        unticketed = [each for each in ended if each.id in listed and not _has_ticket(machine, listed[each.id])]
        with machine.folder.explained("write to"):
            for outcome in unticketed:
                if outcome.cause:
                    history.write(machine.folder, accounting.listing_record(listed[outcome.id], outcome))
        backlog.change(mutex, uid, current, [outcome.id for outcome in unticketed])
    return sorted(taken)


def order(machine: Machine, job_ids: Sequence[int], what: str | None) -> None:
    """Give an order for other users' jobs, or with None take a hold back. Their dispatchers carry it out."""
    with locks.mutex(machine.folder) as mutex:
        listings = [each for each in machine.backlog.find_all(set(job_ids)).values() if each.order != CANCEL]
        for listing in listings:
            require_owner_or_operator(machine, listing, what or "release")
            if listing.order and what != CANCEL:
                require_administrator(machine, f"release job {listing.id}, which an administrator has held")
        for uid, own in groupby(sorted(listings, key=lambda each: each.uid), key=lambda each: each.uid):
            machine.backlog.change(
                mutex, uid, [each._replace(order=what, ordered_by=machine.caller.uid) for each in own]
            )


def _own(machine: Machine, listing: Listing, old: Listing | None = None) -> Listing:
    """The listing with the fields that its owner does not choose."""
    listing = listing._replace(uid=machine.caller.uid, request=public(listing.request), boot=system.boot_id())
    if old is None:
        return listing._replace(order=None, ordered_by=0)
    return listing._replace(submitted=old.submitted, order=old.order, ordered_by=old.ordered_by)


def _has_ticket(machine: Machine, listing: Listing) -> bool:
    entry = machine.entry(listing.id)
    return entry is not None and _is_same(listing, entry.ticket)


def _taken(mutex: HeldMutex, machine: Machine, unlisted: Sequence[Listing]) -> set[int]:
    """Those of these jobs' ids that are another job's by now. The others will not be issued again."""
    if not unlisted:
        return set()
    job_ids, last_id = {each.id for each in unlisted}, machine.accounts.last_id()
    if max(job_ids) > last_id and not machine.folder.root_only:  # Root takes no user's word for what it has issued.
        machine.accounts.skip_to(mutex, max(job_ids))
        taken = set()
    else:
        taken = {job_id for job_id in job_ids if job_id > last_id}
    issued = {job_id for job_id in job_ids if job_id <= last_id}
    taken |= machine.backlog.find_all(issued).keys()
    records = history.find_all(machine.folder, issued, since=min(each.submitted for each in unlisted))
    for listing in unlisted:
        entry = machine.entry(listing.id)
        other = entry.ticket if entry else records.get(listing.id)
        if (other and not _is_same(listing, other)) or machine.folder.has(f"{listing.id}.{reservations.SUFFIX}"):
            taken.add(listing.id)
    return taken


def _is_same(listing: Listing, job: Ticket | Record) -> bool:
    """Whether a ticket or a record with the listing's id is of the same job."""
    shown = job.request if isinstance(job, Ticket) else job
    return (job.uid, shown.command, shown.log) == (listing.uid, listing.request.command, listing.request.log)
