"""Giving a user's suspended jobs a keeper again, if both their keeper and its standby have been killed."""

import subprocess
import time

from gpurun.host import interpreter, system
from gpurun.state.machine import Machine
from gpurun.state.snapshot import TicketScan

_PATIENCE = 5.0
_POLL = 0.1


def revive_keeper(machine: Machine, scan: TicketScan) -> bool:
    """Returns whether that was needed. Any launch starts a keeper, which takes over its user's jobs."""
    if not _has_abandoned(machine, scan):
        return False
    command = [*interpreter.calling("gpurun.cli.entry", "gpurun"), "--dry-run", "true"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    give_up_at = system.now() + _PATIENCE
    while _has_abandoned(machine, machine.scan()) and system.now() < give_up_at:
        time.sleep(_POLL)
    return True


def _has_abandoned(machine: Machine, scan: TicketScan) -> bool:
    left = (scan.live[job_id] for job_id in scan.keeperless if job_id in scan.live)
    return any(ticket.suspension and ticket.uid == machine.caller.uid and not ticket.hidden for ticket in left)
