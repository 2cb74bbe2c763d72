"""What a batch system has given this job on this host."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpurun.errors import UsageError
from gpurun.model.request import Allocation
from gpurun.text import printable, shorten
from gpurun.units import whole

Environment = Mapping[str, str]
_MASK = "CUDA_VISIBLE_DEVICES"
_FILE_LIMIT = 4 << 20
_NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES", "NHOSTS", "_CONDOR_NPROCS")


def find(environment: Environment) -> Allocation | None:
    """None outside a batch job. One with no GPUs, or with unclear ones, is an error and never all of them."""
    for system, signs, read, how in _SYSTEMS:
        if any(all(name in environment for name in names.split()) for names in signs):
            gpus = tuple(dict.fromkeys(_understood(system, word) for word in read(environment)))
            if not gpus:
                raise UsageError(
                    f"this {system} job was given no GPU on this host.\nAsk for some: {how}. If {system} hands out "
                    "only CPU slots here, the administrator can set cpu_slots = true under [batch]."
                )
            return Allocation(system, gpus)
    return None


def has_several_nodes(environment: Environment) -> bool:
    counts = (whole(environment.get(name, "")) or 0 for name in _NODE_COUNTS)
    hosts = set(environment.get("LSB_MCPU_HOSTS", "").split()[::2])  # Pairs of a host and its number of slots.
    with suppress(OSError):
        hosts.update(_words_in_file(environment.get("PBS_NODEFILE", "")))
    return max(*counts, len(hosts)) > 1


def _words_in_file(path: str) -> list[str]:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return (file.read(_FILE_LIMIT) or b"").decode("utf-8-sig", "replace").split()


def _understood(system: str, word: str) -> str:
    if re.fullmatch(r"(GPU|MIG)-[0-9a-fA-F]{4}[0-9a-fA-F-]*", word):
        return word
    if match := re.fullmatch(r"(?:gpu|cuda|(?:/dev/)?nvidia)?_?([0-9]{1,3})", word, re.IGNORECASE):
        return str(int(match[1]))
    raise UsageError(
        f"{system} calls one of this job's GPUs {shorten(printable(word), 60)}, which is no index or UUID.\n"
        "The administrator can name them like gpu0, in nvidia-smi's order."
    )


def _words(text: str) -> list[str]:
    return [word for word in text.replace(",", " ").split() if word not in ("NoDevFiles", "-1")]


def _by_mask(environment: Environment) -> list[str]:
    return _words(environment.get(_MASK, ""))


def _slurm(environment: Environment) -> list[str]:
    """Slurm's own ids come before the mask, which scripts overwrite. They do not tell MIG instances, which UUIDs do."""
    mask = _by_mask(environment)
    if "SLURM_NODELIST" in environment and not {"SLURMD_NODENAME", "SLURM_NODEID"} & environment.keys():
        raise UsageError("this is salloc's shell, and its GPUs are on other nodes.\nUse: srun gpurun ...")
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEP_GPUS" in environment
    ids = _words(environment.get("SLURM_STEP_GPUS" if in_step else "SLURM_JOB_GPUS", ""))
    return mask if not ids or (mask and not mask[0].isdigit()) else ids


def _pbs(environment: Environment) -> list[str]:
    """Torque lists `host-gpuN` for all of the job's hosts. PBS Pro has only the mask."""
    path = environment.get("PBS_GPUFILE")
    if path is None:
        return _by_mask(environment)
    try:
        lines = _words_in_file(path)
    except OSError as error:
        raise UsageError(
            f"cannot read PBS_GPUFILE, {printable(path)}: {error.strerror}.\nDid the job ask for GPUs?"
        ) from None
    here, found = os.uname().nodename.partition(".")[0].lower(), []
    for line in lines:
        host, dash, number = line.rpartition("-gpu")
        if not dash or host.partition(".")[0].lower() == here:
            found.append(number)
    return found


def _grid_engine(environment: Environment) -> list[str]:
    """A task's own grant comes before the whole job's."""
    names = sorted(name for name in environment if name.startswith("SGE_HGR_") and re.search("gpu|cuda", name.lower()))
    names = [name for name in names if name.startswith("SGE_HGR_TASK_")] or names
    return [word for name in names for word in _words(environment[name])] if names else _by_mask(environment)


def _condor(environment: Environment) -> list[str]:
    assigned = environment.get("_CONDOR_AssignedGPUs")
    return _by_mask(environment) if assigned is None else _words(assigned)


# Each system's name, the sets of variables that betray it, where it says what it gave, and how to ask it for a GPU.
_SYSTEMS: tuple[tuple[str, tuple[str, ...], Callable[[Environment], list[str]], str], ...] = (
    ("HTCondor", ("_CONDOR_AssignedGPUs", "_CONDOR_JOB_AD"), _condor, "request_gpus = 1"),  # It may run inside another.
    ("Slurm", ("SLURM_JOB_ID",), _slurm, "--gres=gpu:1"),
    ("PBS", ("PBS_JOBID", "PBS_GPUFILE"), _pbs, "-l nodes=1:gpus=1, or -l select=1:ngpus=1"),
    ("Grid Engine", ("SGE_TASK_ID", "SGE_ROOT JOB_ID", "SGE_HGR_gpu"), _grid_engine, "-l gpu=1"),
    ("LSF", ("LSB_JOBID",), _by_mask, "-gpu num=1"),
)
