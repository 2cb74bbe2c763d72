"""Root's entry point, which the setuid launcher starts. It handles one caller's leases, or series of calls."""

import os
import sys
from contextlib import closing, suppress
from functools import partial
from typing import Any

from gpurun import log, paths
from gpurun.config import manifest
from gpurun.enforced import calls, fence_rules, job_cgroups, leases
from gpurun.enforced.confinement import CgroupConfinement
from gpurun.enforced.untrusted import UntrustedChannel
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import cgroups, daemon, system
from gpurun.host.users import Caller
from gpurun.keeper import sightings
from gpurun.keeper.refusals import as_refusal
from gpurun.ledger import locks
from gpurun.model.gpu import Reading
from gpurun.protocol.messages import LeaseRequest, Read, Refused, Share
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_IDLE_TIMEOUT = 60.0  # Between two calls.
_MIN_CALL_SLOTS = 16
# The kinds of connection, which are counted separately so that a user whose queue is full can still cancel a job.
_LEASE, _CALLS, _NO_REQUEST_YET, _AGENT = range(4)
_CALL_TYPES = (Read, *calls.HANDLERS)


def main() -> None:
    """The arguments come from the launcher. They are the caller's uid and groups, as the kernel reported them."""
    uid, *gids = map(int, sys.argv[1:])
    log.use_public_file(log.root_path(uid))
    client = UntrustedChannel(daemon.above_stdio(0))
    daemon.close_all_except({2, client.fileno()})
    try:
        _serve(client, Caller(uid, tuple(gids)))
    except EOFError:
        pass
    except Exception as error:
        client.send(Refused.of(as_refusal(error)))


def _serve(client: UntrustedChannel, caller: Caller) -> None:
    machine = _open_machine(caller)
    first_slot = _take_slot(machine, _NO_REQUEST_YET)
    first = client.receive_request(LeaseRequest, Share, *_CALL_TYPES)
    _take_slot(machine, {LeaseRequest: _LEASE, Share: _AGENT}.get(type(first), _CALLS))
    os.close(first_slot)
    _leave_callers_control()
    fence_rules.require_enforced()
    if isinstance(first, LeaseRequest):
        leases.keep_one(machine, client, first)
    elif isinstance(first, Share):
        leases.keep_many(machine, client, partial(_take_slot, machine, _LEASE))
    else:
        _serve_calls(client, first, machine)


def _open_machine(caller: Caller) -> Machine:
    """The cooperative ledger is left out, because root never looks into a folder that users can write."""
    fence_rules.require_enforced()
    return Machine(paths.ENFORCED_LEDGER, caller, CgroupConfinement(), lenient=True)


def _take_slot(machine: Machine, kind: int) -> int:
    """A descriptor that holds one of the caller's slots for this kind of connection."""
    limit = manifest.required().enforce.max_requests
    if kind != _LEASE:
        limit = max(limit, _MIN_CALL_SLOTS)
    machine.folder.refresh()
    slot = locks.slot(machine.folder, machine.caller.uid, kind, limit)
    if slot is None:
        raise LedgerError(
            f"you have {limit} requests open, which is the most that this machine allows (max_requests).\n"
            "Cancel some. For many jobs, use -d or --each-line, which keep only a few requests open."
        )
    return slot


def _leave_callers_control() -> None:
    """Leave the caller's cgroup and scheduling settings, where the caller could freeze us while we hold the mutex."""
    keepers = os.path.join(manifest.required().enforce.scope, job_cgroups.KEEPERS)
    with job_cgroups.explained("leave the caller's cgroup"):
        cgroups.make_with_parents(keepers)
        cgroups.move(0, keepers)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.setpriority(os.PRIO_PROCESS, 0, 0)
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    with log.on_failure("cannot protect the keeper from the OOM killer", OSError):
        for score in (0, -900):  # A root without CAP_SYS_RESOURCE may set only the first.
            with suppress(PermissionError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
                file.write(b"%d" % score)
    daemon.set_title("gpurun-keeper")


def _serve_calls(client: UntrustedChannel, call: Any, machine: Machine) -> None:
    poller = GpuPoller(machine, detailed=True)
    while call is not None:
        try:
            if isinstance(call, Read):
                reading = poller.read(min(call.not_before, system.now()))
                client.send(reading)
                _note_sightings(machine, reading)
            else:
                client.send(_answer(machine.caller, call))
        except GpurunError as error:
            client.send(Refused.of(error))
        call = client.receive_request(*_CALL_TYPES, timeout=_IDLE_TIMEOUT)


def _note_sightings(machine: Machine, reading: Reading) -> None:
    """Do for the caller what gpuctl does with a reading in cooperative mode. The caller has had its answer."""
    with log.on_failure("cannot note what a reading shows", GpurunError, OSError):
        sightings.note(machine, reading, machine.snapshot(reading))


def _answer(caller: Caller, call: Any) -> Any:
    """The ledger is opened for each call, since the policy or the mode may have changed since the last one."""
    machine = _open_machine(caller)
    with closing(machine.folder):
        return calls.HANDLERS[type(call)](machine, call)
