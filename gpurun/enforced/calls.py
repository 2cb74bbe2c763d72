"""What root does for each of the calls in `protocol.root_calls`."""

from collections.abc import Callable
from typing import Any

from gpurun.control import reserving
from gpurun.control.local_queue import LocalQueue
from gpurun.driver import nodes
from gpurun.enforced import fence_rules, job_cgroups, validation
from gpurun.errors import LedgerError, UsageError
from gpurun.host import cgroups
from gpurun.model.listing import CANCEL, HOLD
from gpurun.model.request import ReservationOptions
from gpurun.protocol import root_calls
from gpurun.protocol.messages import Reply
from gpurun.state.machine import Machine

_MAX_UUIDS = 256


def _scan(machine: Machine, call: root_calls.Scan) -> root_calls.Scanned:
    scan = machine.scan_files(machine.folder.names(), call.uuids[:_MAX_UUIDS])
    return root_calls.Scanned(tuple(scan.live.values()), tuple(scan.closing), tuple(scan.keeperless), tuple(scan.dead))


def _find(machine: Machine, call: root_calls.Find) -> root_calls.Found:
    return root_calls.Found(machine.entry(call.id))


def _inspect(machine: Machine, call: root_calls.Inspect) -> root_calls.Inspected:
    return fence_rules.inspect(machine.caller.uid, call.pid)


def _cancel(machine: Machine, call: root_calls.Cancel) -> Reply:
    validation.check_reason(call.reason)
    return Reply(LocalQueue(machine).cancel(call.id, call.reason))


def _extend(machine: Machine, call: root_calls.Extend) -> Reply:
    if not validation.is_period(call.seconds):
        raise UsageError("a job can be extended only by a positive time, such as 1h.")
    validation.check_reason(call.reason)
    return Reply(LocalQueue(machine).extend(call.id, call.seconds, call.reason))


def _suspend(machine: Machine, call: root_calls.Suspend) -> Reply:
    validation.check_reason(call.reason)
    return Reply(LocalQueue(machine).set_suspended(call.id, call.suspended, call.reason))


def _add_listing(machine: Machine, call: root_calls.AddListing) -> root_calls.Ids:
    validation.check_listing(call.listing)
    return root_calls.Ids((LocalQueue(machine).add_listing(call.listing),))


def _update_listings(machine: Machine, call: root_calls.UpdateListings) -> root_calls.Ids:
    for listing in call.listings:
        validation.check_listing(listing)
    for outcome in call.ended:
        validation.check_outcome(outcome)
    return root_calls.Ids(tuple(LocalQueue(machine).update_listings(call.listings, call.ended)))


def _order(machine: Machine, call: root_calls.Order) -> Reply:
    _check_order(call)
    LocalQueue(machine).order(call.ids, call.what, call.reason)
    return Reply("ordered")


def _record_own(machine: Machine, call: root_calls.RecordOwn) -> Reply:
    _check_order(call)
    LocalQueue(machine).record_own(call.ids, call.what, call.reason)
    return Reply("recorded")


def _check_order(call: root_calls.Order | root_calls.RecordOwn) -> None:
    if call.what not in (CANCEL, HOLD, None):
        raise UsageError("a job can only be cancelled, held or released.")
    validation.check_reason(call.reason)


def _reserve(machine: Machine, call: root_calls.Reserve) -> root_calls.Reserved:
    machine.require_valid_policy()
    sent, options = call.request, ReservationOptions(*call[1:])
    validation.check_reservation(sent, options)
    request = reserving.request_for(sent.gpus, sent.time or 0, sent.devices, sent.pool, sent.model, sent.name)
    reservation, warnings = LocalQueue(machine).reserve(request, options)
    return root_calls.Reserved(reservation, tuple(warnings))


def _unreserve(machine: Machine, call: root_calls.Unreserve) -> Reply:
    validation.check_reason(call.reason)
    LocalQueue(machine).release(call.ids, call.reason)
    return Reply("released")


def _set_drained(machine: Machine, call: root_calls.SetDrained) -> root_calls.Drained:
    machine.require_valid_policy()
    validation.check_reason(call.reason)
    return root_calls.Drained(tuple(LocalQueue(machine).set_drained(call.words, call.drained, call.reason)))


def _join(machine: Machine, call: root_calls.Join) -> Reply:
    return Reply("" if LocalQueue(machine).join(call.id, call.pid) is None else "joined")


def _leave(machine: Machine, call: root_calls.Leave) -> Reply:
    validation.own_process(machine.caller, call.pid).close()
    cgroup = cgroups.of(call.pid)
    enclosing = job_cgroups.jobs_containing(cgroup, machine.scan().live.values())
    if len(enclosing) < job_cgroups.count_jobs_containing(cgroup or "/"):
        raise LedgerError(
            f"process {call.pid} cannot leave its job, because the job's ticket has been deleted.\n"
            "Try again in a few seconds, when it has been restored."
        )
    for ticket in enclosing:
        if ticket.job.pid == call.pid:
            raise UsageError(f"process {call.pid} is the command of job {ticket.id}, so it cannot leave that job.")
        if ticket.suspension:
            raise UsageError(f"process {call.pid} cannot leave job {ticket.id} while that is suspended.")
        if ticket.uid != machine.caller.uid:
            raise UsageError(f"--detach would leave job {ticket.id}, which is not yours.\nRun it outside that job.")
        if nodes.has_open(call.pid, ticket.minors):
            raise UsageError(f"process {call.pid} has a GPU of job {ticket.id} open, so it cannot leave that job.")
    if enclosing:
        outermost = enclosing[0].job
        with job_cgroups.explained("leave the job"):
            job_cgroups.move_out(call.pid, outermost.origin, outermost.cgroup or "")
    return Reply("outside")


HANDLERS: dict[type, Callable[[Machine, Any], Any]] = {
    root_calls.Scan: _scan,
    root_calls.Find: _find,
    root_calls.Inspect: _inspect,
    root_calls.Cancel: _cancel,
    root_calls.Extend: _extend,
    root_calls.Suspend: _suspend,
    root_calls.AddListing: _add_listing,
    root_calls.UpdateListings: _update_listings,
    root_calls.Order: _order,
    root_calls.RecordOwn: _record_own,
    root_calls.Reserve: _reserve,
    root_calls.Unreserve: _unreserve,
    root_calls.SetDrained: _set_drained,
    root_calls.Join: _join,
    root_calls.Leave: _leave,
}
