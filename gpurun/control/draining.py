"""Taking GPUs out of service, and putting them back."""

import re
from collections.abc import Sequence

from gpurun.client.root_queue import Visitor
from gpurun.control.reserving import _check_administrator
from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.keeper.wakeups import Wakeups
from gpurun.ledger import drains, locks
from gpurun.ledger.drains import Drain
from gpurun.model.gpu import Reading
from gpurun.protocol import root_calls
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once

_FULL_UUID = r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def set_drained(machine: Machine, words: Sequence[str], drained: bool, reason: str = "") -> list[str]:
    """Returns the labels of the GPUs. A full UUID need not be of a GPU that is there now."""
    if isinstance(machine, Visitor):
        return list(machine.ask(root_calls.SetDrained(tuple(words), drained, reason), root_calls.Drained).labels)
    _check_administrator(machine, "drain and resume GPUs")
    reading = read_once(machine)
    everything = list(words) == ["all"]
    known = {gpu.uuid: gpu.label for gpu in reading.gpus}
    absent = [word for word in words if re.fullmatch(_FULL_UUID, word) and word not in known]
    gpus = reading.gpus if everything else devices.named([word for word in words if word not in absent], reading.gpus)
    if drained and (nameless := [gpu for gpu in gpus if not gpu.identified]) and not everything:
        raise UsageError(
            f"GPU {devices.labels(nameless)} does not tell its UUID, and indices can change at a reboot.\n"
            "Give its full UUID: see gpuctl history --json, or /proc/driver/nvidia/gpus/*/information."
        )
    with locks.mutex(machine.folder):
        standing = drains.overrides(machine.folder, machine.folder.names(), machine.is_administrator).drains
        uuids = [gpu.uuid for gpu in gpus if gpu.identified] + absent
        uuids += [
            uuid
            for uuid, drain in standing.items()
            if everything and drain.drained and not drained and uuid not in uuids
        ]
        serial = max((drain.serial for drain in standing.values()), default=0) + 1
        drains.save_overrides(machine.folder, [Drain(uuid, serial, drained, reason) for uuid in uuids])
    wake_queue(machine, reading)
    return [known.get(uuid, uuid) for uuid in uuids]


def wake_queue(machine: Machine, reading: Reading) -> None:
    snapshot = machine.snapshot(reading)
    Wakeups(machine).wake_others(snapshot, snapshot.plan(), 0)
