"""The queue, for an ordinary user in enforced mode, who can read most of root's ledger but write none of it."""

from collections.abc import Collection, Iterable, Sequence

from gpurun import log, paths
from gpurun.agent import launcher
from gpurun.agent.root_connection import RootConnection, protocol_version
from gpurun.config import files
from gpurun.control import jobs
from gpurun.control.queue import Queue
from gpurun.driver.reader import Reader
from gpurun.enforced.confinement import CgroupConfinement
from gpurun.errors import GpurunError, UsageError
from gpurun.host import users
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request, ReservationOptions
from gpurun.model.ticket import Entry, Reservation
from gpurun.protocol import root_calls, wire
from gpurun.protocol.messages import Reply
from gpurun.state.confinement import Joined
from gpurun.state.machine import Machine
from gpurun.state.snapshot import TicketScan

_MAX_IDS_IN_A_CALL = 2000


class RootQueue(Queue):
    """Asks root for every change."""

    poll_interval = 1.0  # Each check is a call to root.

    def __init__(self, *, lenient: bool) -> None:
        self._root = RootConnection()
        self.machine = _MachineThroughRoot(self._root, lenient)

    def cancel(self, job_id: int, reason: str = "") -> str:
        return self._root.call(root_calls.Cancel(job_id, reason), Reply).text

    def extend(self, job_id: int, seconds: float, reason: str) -> str:
        jobs.require_extendable(self.machine, job_id)  # Root checks this too, but cannot see the cooperative ledger.
        return self._root.call(root_calls.Extend(job_id, seconds, reason), Reply).text

    def set_suspended(self, job_id: int, suspended: bool, reason: str) -> str:
        return self._root.call(root_calls.Suspend(job_id, suspended, reason), Reply).text

    def add_listing(self, listing: Listing, /) -> int:
        return self._root.call(root_calls.AddListing(listing), root_calls.Ids).ids[0]

    def update_listings(self, listings: Sequence[Listing], ended: Sequence[Outcome]) -> Sequence[int]:
        return self._root.call(root_calls.UpdateListings(tuple(listings), tuple(ended)), root_calls.Ids).ids

    def order(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        for batch in _batches(job_ids):
            self._root.call(root_calls.Order(batch, what, reason), Reply)

    def record_own(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        with log.on_failure("cannot add to the audit trail", GpurunError):
            for batch in _batches(job_ids):
                self._root.call(root_calls.RecordOwn(batch, what, reason), Reply)

    def join(self, job_id: int, pid: int) -> Joined | None:
        return Joined() if self._root.call(root_calls.Join(job_id, pid), Reply).text else None

    def reserve(self, request: Request, options: ReservationOptions) -> tuple[Reservation, Sequence[str]]:
        if (options.every or options.ends_jobs) and protocol_version() < wire.AUDIT_VERSION:
            raise UsageError(
                "root's copy of gpurun is too old for --every and --end-jobs.\nUpgrade it with gpuctl install."
            )
        reserved = self._root.call(root_calls.Reserve(request, *options), root_calls.Reserved)
        return reserved.reservation, reserved.warnings

    def release(self, reservation_ids: Sequence[int], reason: str) -> None:
        self._root.call(root_calls.Unreserve(tuple(reservation_ids), reason), Reply)

    def set_drained(self, words: Sequence[str], drained: bool, reason: str) -> Sequence[str]:
        return self._root.call(root_calls.SetDrained(tuple(words), drained, reason), root_calls.Drained).labels


def _batches(job_ids: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(job_ids[first : first + _MAX_IDS_IN_A_CALL]) for first in range(0, len(job_ids), _MAX_IDS_IN_A_CALL)]


class _MachineThroughRoot(Machine):
    """Reads the public files itself. It asks root to test the tickets' locks and to read the driver."""

    def __init__(self, root: RootConnection, lenient: bool) -> None:
        ledger = paths.ENFORCED_LEDGER
        other = files.other_ledger_path(ledger)
        super().__init__(ledger, users.current(), CgroupConfinement(), lenient=lenient, other_ledger=other)
        self._root = root

    def start_reader(self) -> Reader:
        self._root.start()  # A scan will follow the reading, so let both root processes start at once.
        return Reader(None, launcher.launch(None))

    def entry(self, job_id: int) -> Entry | None:
        return self._root.call(root_calls.Find(job_id), root_calls.Found).entry

    def scan_files(self, names: Iterable[str], uuids: Collection[str] = ()) -> TicketScan:
        scanned = self._root.call(root_calls.Scan(tuple(uuids)), root_calls.Scanned)
        live = {ticket.id: ticket for ticket in scanned.live}
        return TicketScan(live, set(scanned.closing), set(scanned.unkept), list(scanned.dead), unrecorded=[])
