"""Checks of the jobs in the queue."""

import os
from collections.abc import Iterator

from gpurun import log
from gpurun.doctor.findings import WARNING, Finding
from gpurun.model.ticket import ORPHANED, Ticket
from gpurun.protocol import wire
from gpurun.state.snapshot import Snapshot


def examine(snapshot: Snapshot, *, cooperative: bool) -> Iterator[Finding]:
    """Warnings about jobs that have no keeper, and about jobs that an upgrade may harm."""
    tickets = list(snapshot.tickets.values())
    for ticket in tickets:
        if ticket.state == ORPHANED:
            yield _orphan(ticket)
    if cooperative:  # In enforced mode, keepers run from root's copy, which an upgrade leaves in place.
        yield from _jobs_of_first_release(tickets)


def _orphan(ticket: Ticket) -> Finding:
    message = f"job {ticket.id} has lost its keeper, so it has no time limit"
    if ticket.hidden:
        cause = "Its ticket is deleted or unreadable" if ticket.opaque else "Its processes cannot be seen from here"
        fix = f"{cause}, so gpuctl cannot cancel it. It keeps its GPUs until its processes end or are killed."
        return Finding("jobs", WARNING, message, fix)
    fix = f"It keeps its GPUs until its processes end. To end it now: gpuctl cancel {ticket.id}"
    if ticket.protocol >= wire.AGENT_VERSION:
        fix = f"Its owner's next gpurun gives it a new keeper, even this one: gpurun --dry-run true. {fix}"
    if ticket.keeper_failed:
        fix = f"Its keeper had an internal error. {log.HINT}. {fix}"
    return Finding("jobs", WARNING, message, fix)


def _jobs_of_first_release(tickets: list[Ticket]) -> Iterator[Finding]:
    """A warning about the caller's jobs that gpurun 0.1.0 started. Root is told about everyone's."""
    uid = os.geteuid()
    job_ids = [
        str(ticket.id)
        for ticket in tickets
        if ticket.protocol == wire.FIRST_VERSION and not ticket.opaque and uid in (0, ticket.uid)
    ]
    if not job_ids:
        return
    subject = f"job {job_ids[0]} was" if len(job_ids) == 1 else f"jobs {', '.join(job_ids)} were"
    message = (
        f"{subject} started by gpurun 0.1.0. If that copy has been upgraded in place, its jobs keep their places and "
        "GPUs. But a waiting job fails if its keeper is then killed, or if it sees a policy file for the first time, "
        "because it loads code that has moved"
    )
    yield Finding("upgrade", WARNING, message, "Let the jobs finish, or cancel the waiting ones and queue them again.")
