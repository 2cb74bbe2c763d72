"""Between cooperative and enforced mode: what one ledger takes over from the other."""

import os
import shlex
import shutil
import time

from gpurun import paths
from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.install.transaction import Transaction
from gpurun.ledger import drains, history, locks, reservations
from gpurun.ledger.drains import Drain
from gpurun.model.ticket import Reservation
from gpurun.state import explain
from gpurun.state.machine import Machine
from gpurun.text import counted, printable


class Handover:
    """Any user could have written these, so the administrator is shown each before it becomes binding."""

    def __init__(self) -> None:
        self._drains: list[Drain] = []
        self._reservations: list[Reservation] = []
        self._old: Machine | None = None
        self._jobs = 0
        self._policy: dict[str, str] = {}  # Each policy file in the ledger, and where it belongs in /etc.
        if os.path.isdir(files.DEFAULT_LEDGER):
            old = self._old = open_ledger(files.DEFAULT_LEDGER, lenient=True)
            names = old.folder.names()
            overrides = old.overrides(names)
            self._drains = [drain for drain in overrides.drains.values() if drain.drained]
            self._reservations = [
                held for held in reservations.load(old.folder, names) if overrides.end_of(held) > time.time()
            ]
            self._jobs = len(old.scan().live)
            for path in files.policy_files(old.folder.path, None):
                if path.startswith(f"{old.folder.path}/"):
                    self._policy[path] = os.path.dirname(files.MACHINE_FILE) + path.removeprefix(old.folder.path)

    def description(self) -> str:
        carried = [f"the drain of {printable(drain.uuid)}" for drain in self._drains]
        carried += [
            f"reservation {held.id} of GPU {printable(','.join(held.labels))} for {explain.holder_of(held)}"
            for held in self._reservations
        ]
        return f"make root's ledger, {paths.ENFORCED_LEDGER}" + "".join(f"\n    with {each}" for each in carried)

    def warnings(self) -> list[str]:
        found = []
        if self._jobs:
            found.append(
                f"The cooperative queue has {counted(self._jobs, 'job')}. Those that run will go on as unmanaged use: "
                "they keep the GPUs that they have open, and can open no more. Those that wait will queue again under "
                "new ids, or be cancelled if they wait --after another."
            )
        for path, destination in self._policy.items():
            found.append(
                f"The policy in {printable(path)} will no longer apply. To keep it, read it, and then: "
                f"sudo install -D -m 644 {printable(shlex.join([path, destination]))}"
            )
        return found

    def carry_out(self, changes: Transaction) -> None:
        if not os.path.isdir(paths.ENFORCED_LEDGER):
            changes.on_failure(lambda: shutil.rmtree(paths.ENFORCED_LEDGER))
        new = open_ledger(paths.ENFORCED_LEDGER, lenient=True)
        with locks.mutex(new.folder) as mutex:
            if self._old:
                _continue_ids(mutex, self._old, new)
            if self._drains:
                drains.save_overrides(mutex, new.folder, [drain._replace(serial=0) for drain in self._drains])
            for held in self._reservations:
                reservations.write(mutex, new.folder, held)


def hand_back(enforced: Machine, changes: Transaction) -> None:
    for name in filter(drains.is_hold, enforced.folder.names()):
        changes.remove(os.path.join(enforced.folder.path, name))
    if history.files(enforced.folder):
        cooperative = open_ledger(files.DEFAULT_LEDGER, lenient=True)
        with locks.mutex(cooperative.folder) as mutex:
            _continue_ids(mutex, enforced, cooperative)


def _continue_ids(mutex: locks.HeldMutex, old: Machine, new: Machine) -> None:
    """The two histories are shown as one."""
    new.accounts.save(mutex, new.accounts.own()._replace(last_id=max(old.accounts.last_id(), new.accounts.last_id())))
