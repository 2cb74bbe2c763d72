"""The job's environment: the caller's, plus the mask and what goes with it."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

from gpurun.driver.variables import INDEX_ORDER, MASK
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted

UNBUFFERED = "PYTHONUNBUFFERED"
TORCH_PORT = "PET_MASTER_PORT"
_PORT = "GPURUN_PORT"  # Tells a nested call that PET_MASTER_PORT is not the caller's own.
_THREADS = "GPURUN_THREADS"  # Likewise for OMP_NUM_THREADS.
_PORTS = range(20000, 29500)  # Below those that the kernel hands out, and below torchrun's own.
_FRACTION = "GPURUN_MEMORY_FRACTION"


def inherited() -> dict[str, str]:
    """As it was before Python started, which adds LC_CTYPE in the C locale."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ)
    found: dict[str, str] = {}
    for name, equals, value in entries:
        if name and equals:
            found.setdefault(name, value)
    return found


def mask(granted: Granted, ids: str | None) -> str:
    by_uuid = ids == "uuid" or (ids is None and granted.index_risk is not None)
    return ",".join(granted.uuids if by_uuid else granted.ordinals)


def for_job(caller: Mapping[str, str], granted: Granted, request: Request, words: Sequence[str] = ()) -> dict[str, str]:
    environment = dict(caller)
    if (outer := environment.pop(_FRACTION, None)) is not None:  # The hints of a job around us are not the caller's.
        for name, value in _hints(outer).items():
            if environment.get(name) == value:
                del environment[name]
    environment |= {
        MASK: mask(granted, request.ids),
        **INDEX_ORDER,
        "GPURUN_JOB": str(granted.id),
        "GPURUN_UUIDS": ",".join(granted.uuids),
    }
    if granted.cpus and environment.get("OMP_NUM_THREADS") == environment.get(_THREADS):
        environment["OMP_NUM_THREADS"] = environment[_THREADS] = str(len(granted.cpus))
    if environment.get(TORCH_PORT) in (None, environment.pop(_PORT, None)):
        environment.pop(TORCH_PORT, None)
        if not request.no_port and (port := _port(environment, granted.id, words)):
            environment |= {TORCH_PORT: port, _PORT: port}
    if granted.memory_fraction is not None:
        fraction = f"{max(int(granted.memory_fraction * 10_000 + 1e-6), 1) / 10_000:g}"
        hints = _hints(fraction)
        if "XLA_CLIENT_MEM_FRACTION" in environment:  # The new name. JAX refuses to start with both.
            del hints["XLA_PYTHON_CLIENT_MEM_FRACTION"]
        environment = hints | environment | {_FRACTION: fraction}
    return environment


def _port(environment: Mapping[str, str], job: int, words: Sequence[str]) -> str | None:
    """Several nodes must agree on a port, so there we choose none."""
    nodes = re.search(r"--nnod(?:es?)?[= ]+(\S+)", " ".join(words))  # torchrun accepts abbreviations.
    if (nodes[1] if nodes else environment.get("PET_NNODES", "1")) not in ("1", "1:1"):
        return None
    if environment.get("MASTER_PORT"):
        return environment["MASTER_PORT"]
    if in_batch_job(environment):
        from gpurun.batch import allocation

        if allocation.has_several_nodes(environment):
            return None
    return _free_port(job)


def in_batch_job(environment: Mapping[str, str]) -> bool:
    """A quick test that spares other launches the import of gpurun.batch."""
    return any(name.startswith(("SLURM_", "PBS_", "SGE_", "LSB_", "_CONDOR_")) for name in environment)


def for_background(caller: Mapping[str, str]) -> dict[str, str]:
    """Python buffers what it prints to a file, so a log would lag behind, and lose its end when the job is killed."""
    return {UNBUFFERED: "1", **caller}


def _free_port(job: int) -> str | None:
    """For torchrun, whose default is the same for everyone. Going by the id, jobs that start together differ too."""
    for attempt in range(20):
        port = _PORTS[(job + attempt * 997) % len(_PORTS)]
        with suppress(OSError), closing(socket.socket()) as probe:
            probe.bind(("", port))
            return str(port)
    return None


def _hints(fraction: str) -> dict[str, str]:
    """None for PyTorch: it grows on demand, and older versions fail on an allocator setting that they do not know."""
    try:
        percent = f"{float(fraction) * 100:g}%"
    except ValueError:
        return {}
    return {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or JAX takes the whole booking, and its CUDA context on top.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": percent,
    }
