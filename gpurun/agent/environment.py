"""The job's environment: the caller's, plus the mask and the variables that go with it."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpurun.driver.variables import INDEX_ORDER, MASK
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted

UNBUFFERED = "PYTHONUNBUFFERED"
TORCH_PORT = "PET_MASTER_PORT"
_THREADS = "OMP_NUM_THREADS"
# Copies of the values that gpurun chose for those two, by which a nested gpurun tells them from the user's own.
_CHOSEN_PORT = "GPURUN_PORT"
_CHOSEN_THREADS = "GPURUN_THREADS"
_MEMORY_FRACTION = "GPURUN_MEMORY_FRACTION"

_PORTS = range(20000, 29500)  # Below those that the kernel hands out, and below torchrun's default.
_PORT_ATTEMPTS = 20
_PORT_STRIDE = 997  # A second attempt must not take the port of the job with the next id.


def inherited() -> dict[str, str]:
    """This process's environment as it was before Python started, since Python adds LC_CTYPE in the C locale."""
    try:
        with open("/proc/self/environ", "rb") as file:
            return parse(file.read())
    except OSError:  # /proc may be missing, or closed to a process that is not dumpable.
        return dict(os.environ)


def parse(data: bytes) -> dict[str, str]:
    """The variables in the contents of a /proc/PID/environ."""
    environment: dict[str, str] = {}
    for entry in os.fsdecode(data).split("\0"):
        name, equals, value = entry.partition("=")
        if name and equals:
            environment.setdefault(name, value)
    return environment


def mask(granted: Granted, ids: str | None) -> str:
    """The mask for the granted GPUs. Unless `ids` (the --ids option) decides, it uses indices where they are safe."""
    by_uuid = ids == "uuid" or (ids is None and granted.index_risk is not None)
    return ",".join(granted.uuids if by_uuid else granted.ordinals)


def lease_variables(job_id: int, uuids: Sequence[str], job_mask: str) -> dict[str, str]:
    """The variables that tell a process which job it is in, and which GPUs it may use."""
    return {MASK: job_mask, **INDEX_ORDER, "GPURUN_JOB": str(job_id), "GPURUN_UUIDS": ",".join(uuids)}


def for_job(caller: Mapping[str, str], granted: Granted, request: Request, words: Sequence[str] = ()) -> dict[str, str]:
    """The whole environment for a job that runs the command `words`."""
    environment = dict(caller)
    _remove_outer_memory_hints(environment)
    environment |= lease_variables(granted.id, granted.uuids, mask(granted, request.ids))
    if granted.cpus and environment.get(_THREADS) == environment.get(_CHOSEN_THREADS):
        environment[_THREADS] = environment[_CHOSEN_THREADS] = str(len(granted.cpus))
    _remove_outer_port(environment)
    if TORCH_PORT not in environment and not request.no_port:
        port = _choose_port(environment, granted.id, words)
        if port is not None:
            environment[TORCH_PORT] = environment[_CHOSEN_PORT] = port
    if granted.memory_fraction is not None:
        environment = _with_memory_hints(environment, granted.memory_fraction)
    return environment


def for_background(caller: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment, with Python's output unbuffered unless the caller chose otherwise.

    Python buffers what it prints to a file, so a log would lag behind, and lose its end when the job is killed.
    """
    return {UNBUFFERED: "1", **caller}


def in_batch_job(environment: Mapping[str, str]) -> bool:
    """Whether this may be a batch job. It is a quick test, which spares other launches the import of gpurun.batch."""
    return any(name.startswith(("SLURM_", "PBS_", "SGE_", "LSB_", "_CONDOR_")) for name in environment)


def _remove_outer_port(environment: dict[str, str]) -> None:
    """Remove the port that gpurun chose for a job around this one. A port that the user set stays."""
    outer_port = environment.pop(_CHOSEN_PORT, None)
    if environment.get(TORCH_PORT) == outer_port:
        environment.pop(TORCH_PORT, None)


def _choose_port(environment: Mapping[str, str], job_id: int, words: Sequence[str]) -> str | None:
    """A port for torchrun's rendezvous. A job on several nodes gets None, because the nodes must agree on theirs."""
    nodes_option = re.search(r"--nnod(?:es?)?[= ]+(\S+)", " ".join(words))  # torchrun accepts abbreviations.
    nodes = nodes_option[1] if nodes_option else environment.get("PET_NNODES", "1")
    if nodes not in ("1", "1:1"):
        return None
    if environment.get("MASTER_PORT"):
        return environment["MASTER_PORT"]
    if in_batch_job(environment):
        from gpurun.batch import allocation

        if allocation.has_several_nodes(environment):
            return None
    return _free_port(job_id)


def _free_port(job_id: int) -> str | None:
    """An unused port, in place of torchrun's default, which is the same for everyone.

    The search starts from the job's id, so that jobs which start at the same moment get different ports.
    """
    for attempt in range(_PORT_ATTEMPTS):
        port = _PORTS[(job_id + attempt * _PORT_STRIDE) % len(_PORTS)]
        with suppress(OSError), socket.socket() as probe:  # The port may be in use, or a sandbox may allow no sockets.
            probe.bind(("", port))
            return str(port)
    return None


def _remove_outer_memory_hints(environment: dict[str, str]) -> None:
    """Remove the hints that gpurun set for a job around this one. Values that the user set stay."""
    outer_fraction = environment.pop(_MEMORY_FRACTION, None)
    if outer_fraction is None:
        return
    for name, value in _memory_hints(outer_fraction).items():
        if environment.get(name) == value:
            del environment[name]


def _with_memory_hints(environment: dict[str, str], memory_fraction: float) -> dict[str, str]:
    """The environment plus the hints for this fraction of the GPU's memory. Values that the user set stay."""
    ten_thousandths = int(memory_fraction * 10_000 + 1e-6)  # It rounds down, except for floating-point error.
    fraction = f"{max(ten_thousandths, 1) / 10_000:g}"
    hints = _memory_hints(fraction)
    if "XLA_CLIENT_MEM_FRACTION" in environment:  # This is the newer name, and JAX refuses to start with both.
        del hints["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    return hints | environment | {_MEMORY_FRACTION: fraction}


def _memory_hints(fraction: str) -> dict[str, str]:
    """Variables that ask JAX, TensorFlow and CuPy to stay within a fraction of the GPU's memory.

    PyTorch gets none: it allocates on demand, and older versions fail on an allocator setting that they do not know.
    """
    try:
        percent = f"{float(fraction) * 100:g}%"
    except ValueError:  # An inherited value can be any text.
        return {}
    return {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction,
        # Otherwise JAX takes the whole booking at once, and its CUDA context comes on top of that.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": percent,
    }
