"""Who may act on a job, and who may administer the machine."""

import os

from gpurun.errors import UsageError
from gpurun.host import users
from gpurun.model.listing import Listing
from gpurun.model.ticket import Record, Reservation, Ticket
from gpurun.state.machine import Machine

AnyJob = Ticket | Listing | Reservation | Record


def require_owner(machine: Machine, job: AnyJob, action: str) -> None:
    if machine.caller.uid not in (0, job.uid):
        raise UsageError(f"job {job.id} belongs to {users.name_of(job.uid)}. Only its owner or root may {action} it.")


def require_owner_or_operator(machine: Machine, job: AnyJob, action: str) -> None:
    """Operators count only where the keepers are root's, since a user's own keeper obeys no other user."""
    if not (machine.folder.root_only and machine.policy.operators):
        require_owner(machine, job, action)
    elif machine.caller.uid != job.uid and not machine.is_administrator(machine.caller.uid):
        owner = users.name_of(job.uid)
        raise UsageError(f"job {job.id} belongs to {owner}. Only its owner, an operator or root may {action} it.")


def require_administrator(machine: Machine, action: str) -> None:
    if machine.is_administrator(machine.caller.uid):
        return
    names = ["root", *machine.policy.operators]
    ledger_owner = os.fstat(machine.folder.fd).st_uid
    if ledger_owner != 0 and machine.is_administrator(ledger_owner):
        names.append(users.name_of(ledger_owner))
    raise UsageError(f"only an administrator may {action}.\nHere that is: {', '.join(names)}.")
