"""Which GPUs were faulty when the `gpu_fault` hook last ran, so that each fault is reported once."""

from typing import NamedTuple

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex

VERSION = 1
_KIND = "faults"


class _Faults(NamedTuple):
    """One user's file. Nobody can remove another's, so the one with the highest serial counts."""

    serial: int = 0
    labels: tuple[str, ...] = ()


def reported(folder: Folder) -> set[str]:
    return set(_latest(folder).labels)


def update(mutex: HeldMutex, folder: Folder, labels: set[str]) -> set[str]:
    """Store the labels of the GPUs that are faulty now, and return those that were not before."""
    latest = _latest(folder)
    if labels != set(latest.labels):
        with folder.explained("write to"):
            data = codec.stored(_Faults(latest.serial + 1, tuple(sorted(labels))), VERSION)
            folder.write(folder.own_name(_KIND), data)
    return labels - set(latest.labels)


def _latest(folder: Folder) -> _Faults:
    loaded = (folder.load(name, _Faults) for name in folder.names() if name.startswith(f"{_KIND}."))
    return max((each[0] for each in loaded if each), default=_Faults())
