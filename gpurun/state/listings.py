"""What a listing says of its job now, and the sentences that explain that."""

import os

from gpurun.host import processes, system, users
from gpurun.host.processes import Process
from gpurun.model import listing as holds
from gpurun.model.listing import Listing
from gpurun.state import explain
from gpurun.text import with_reason

# Nobody has asked for these holds, so `gpuctl wait` reports them instead of waiting.
UNEXPECTED_HOLDS = (holds.REBOOT, holds.FAILURES, holds.REFUSED, holds.RENUMBERED, holds.STRANDED)
HOLDS = {
    holds.REBOOT: "the machine has been restarted",
    holds.FAILURES: "it has reached --max-failures",
    holds.REFUSED: "a line was refused, and the sweep's log says why",
    holds.RENUMBERED: "it has a new id, as the ledger was deleted",
    holds.STRANDED: "its dispatcher has died",
}


def hold_of(listing: Listing) -> str | None:
    """Why the job is held, if it is. After a reboot that shows before its owner has run any command."""
    if listing.order == holds.HOLD:
        return holds.BY_OPERATOR
    if listing.held:
        return listing.held
    if listing.boot != system.boot_id():
        return holds.REBOOT
    return holds.STRANDED if _can_see_process(listing) and _visible_process(listing) is None else None


def _can_see_process(listing: Listing) -> bool:
    if listing.process is None or listing.process.namespace != system.pid_namespace():
        return False
    return 0 < listing.process.pid < 2**31 and (listing.uid == os.geteuid() or not system.hides_other_users())


def _visible_process(listing: Listing) -> Process | None:
    """The process of a sweep in the foreground."""
    if listing.process is None or not _can_see_process(listing):
        return None
    return processes.process(listing.process.pid, listing.process.start)


def reason(listing: Listing) -> str:
    """Why a job that has no ticket waits, worded to follow "because". For a sweep that runs, its progress."""
    hold = hold_of(listing)
    process = _visible_process(listing)
    if hold is None and process and process.stopped:
        return "its process is stopped, so no more lines start"
    if hold is None:
        notes = [listing.reason] if listing.reason else []
        if listing.begins:
            notes.append(explain.not_before(listing.begins))
        return "; ".join(notes) or ("its first line waits" if listing.is_sweep else "its owner's earlier jobs go first")
    if hold == holds.BY_OPERATOR:
        return with_reason(f"{users.name_of(listing.ordered_by)} has held it", listing.order_reason)
    text = f"it is held: {HOLDS[hold]}" if hold in HOLDS else "its owner has held it"
    return f"{text}; {listing.reason}" if listing.is_sweep and listing.started else text
