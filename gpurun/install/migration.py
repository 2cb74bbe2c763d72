"""What one ledger takes over from the other when the machine switches between cooperative and enforced mode."""

import os
import shlex
import shutil
import time

from gpurun import paths
from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.install import history_import
from gpurun.install.transaction import Transaction
from gpurun.ledger import drains, locks, reservations
from gpurun.ledger.drains import Drain
from gpurun.model.ticket import Reservation
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.text import counted, printable


class ToEnforced:
    """The migration of drains, reservations and job ids from the cooperative ledger to root's.

    Any user could have written those drains and reservations, so the administrator sees each before it is enforced.
    """

    def __init__(self) -> None:
        self._cooperative: Machine | None = None
        self._drains: list[Drain] = []
        self._reservations: list[Reservation] = []
        self._job_count = 0
        self._policy_files: dict[str, str] = {}  # Each policy file in the ledger, and where it belongs in /etc.
        if cooperative := history_import.cooperative_ledger():
            self._read(cooperative)

    def _read(self, cooperative: Machine) -> None:
        self._cooperative = cooperative
        folder = cooperative.folder
        names = folder.names()
        overrides = cooperative.overrides(names)
        self._drains = [drain for drain in overrides.drains.values() if drain.drained]
        for reservation in cooperative.stored_reservations(names):
            if overrides.end_of(reservation) > time.time():
                self._reservations.append(reservation)
        self._job_count = len(cooperative.scan().live)
        for path in files.policy_files(folder.path, None):
            if path.startswith(f"{folder.path}/"):
                self._policy_files[path] = os.path.dirname(files.MACHINE_FILE) + path.removeprefix(folder.path)

    def description(self) -> str:
        """The step's text in the plan, with a line for each drain and reservation."""
        lines = [f"create root's ledger, {paths.ENFORCED_LEDGER}"]
        for drain in self._drains:
            lines.append(f"    and carry over the drain of {printable(drain.uuid)}")
        for reservation in self._reservations:
            labels = printable(",".join(reservation.labels))
            holder = explain.holder_of(reservation)
            terms = "".join(f", which {note}" for note in explain.reservation_terms(reservation))
            lines.append(f"    and carry over reservation {reservation.id} of GPU {labels} for {holder}{terms}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        """Warnings about what is not carried over."""
        warnings = []
        if self._job_count:
            warnings.append(
                f"The cooperative queue has {counted(self._job_count, 'job')}. Running jobs will continue as unmanaged "
                "processes: they keep the GPUs that they have open, but cannot open any more, and gpuctl history "
                "will not list them. Waiting jobs will join the queue again with new ids, or be cancelled if they are "
                "waiting with --after for another job."
            )
        for path, destination in self._policy_files.items():
            warnings.append(
                f"The policy in {printable(path)} will no longer apply. To keep it, check what it says, and then run: "
                f"sudo install -D -m 644 {printable(shlex.join([path, destination]))}"
            )
        return warnings

    def apply(self, changes: Transaction) -> None:
        if not os.path.isdir(paths.ENFORCED_LEDGER):
            changes.on_failure(lambda: shutil.rmtree(paths.ENFORCED_LEDGER))
        enforced = open_ledger(paths.ENFORCED_LEDGER, lenient=True)
        with locks.mutex(enforced.folder) as mutex:
            if self._cooperative:
                _continue_job_ids(mutex, self._cooperative, enforced)
            if self._drains:
                drains.save_overrides(mutex, enforced.folder, [drain._replace(serial=0) for drain in self._drains])
            for reservation in self._reservations:
                reservations.write(mutex, enforced.folder, reservation)


def to_cooperative(enforced: Machine, changes: Transaction) -> None:
    """Drop the drains and reservations of root's ledger, and let the cooperative ledger continue its job ids."""
    for name in filter(drains.is_hold, enforced.folder.names()):
        changes.remove(os.path.join(enforced.folder.path, name))
    history_import.note_fence_removed(changes)
    if history_import.has_own_history():
        cooperative = open_ledger(files.DEFAULT_LEDGER, lenient=True)
        with locks.mutex(cooperative.folder) as mutex:
            _continue_job_ids(mutex, enforced, cooperative)


def _continue_job_ids(mutex: locks.HeldMutex, old: Machine, new: Machine) -> None:
    """Keep the new ledger from reusing the old one's job ids, because their histories are shown as one."""
    last_id = max(old.accounts.last_id(), new.accounts.last_id())
    new.accounts.save(mutex, new.accounts.own()._replace(last_id=last_id))
