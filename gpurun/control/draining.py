"""Taking GPUs out of service, and putting them back."""

from collections.abc import Sequence
from functools import partial

from gpurun.control import auditing
from gpurun.control.permissions import require_administrator
from gpurun.driver import devices, names
from gpurun.keeper.wakeups import Wakeups
from gpurun.ledger import drains, locks, sockets
from gpurun.ledger.drains import Drain
from gpurun.model.gpu import Reading
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once


def set_drained(machine: Machine, words: Sequence[str], drained: bool, reason: str) -> list[str]:
    """Drain or resume the GPUs that `words` name, and return their labels."""
    require_administrator(machine, "drain and resume GPUs")
    reading = read_once(machine)
    everything = list(words) == ["all"]
    uuids = [gpu.uuid for gpu in reading.gpus if gpu.identified] if everything else _named(words, reading, drained)
    with locks.mutex(machine.folder) as mutex:
        current = machine.overrides(machine.folder.names()).drains
        if everything and not drained:  # This also resumes drained GPUs that are no longer there.
            uuids += [uuid for uuid, drain in current.items() if drain.drained and uuid not in uuids]
        serial = max((drain.serial for drain in current.values()), default=0) + 1
        earlier_reasons = {uuid: drain.reason for uuid, drain in current.items() if drain.drained and drained}
        orders = [Drain(uuid, serial, drained, reason or earlier_reasons.get(uuid, "")) for uuid in uuids]
        drains.save_overrides(mutex, machine.folder, orders)
    label_of = {gpu.uuid: gpu.label for gpu in reading.gpus}
    labels = [label_of.get(uuid, uuid) for uuid in uuids]
    auditing.record(machine, "drain" if drained else "resume", f"GPU {','.join(labels)}", reason, gpus=labels)
    snapshot = machine.snapshot(reading)
    Wakeups(machine, partial(sockets.wake, machine.folder)).wake_others(snapshot, snapshot.plan())
    return labels


def _named(words: Sequence[str], reading: Reading, drained: bool) -> list[str]:
    """The UUIDs of these GPUs. A full UUID may be that of a GPU that is not there now."""
    present = {gpu.uuid for gpu in reading.gpus}
    absent = [word for word in words if devices.is_full_uuid(word) and word not in present]
    gpus = devices.named([word for word in words if word not in absent], reading.gpus)
    if drained:
        names.require_uuids(gpus)
    return [gpu.uuid for gpu in gpus if gpu.identified] + absent
