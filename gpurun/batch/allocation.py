"""Finding the GPUs that a batch system has given this job on this host."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from gpurun import log
from gpurun.driver import names
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.model.request import Allocation
from gpurun.text import printable, shorten
from gpurun.units import whole

Environment = Mapping[str, str]
_MAX_FILE_SIZE = 4 << 20
_NODE_COUNT_VARIABLES = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES", "NHOSTS", "_CONDOR_NPROCS")
_NO_GPU = ("NoDevFiles", "-1")  # What batch systems write in a list of GPUs to say that there are none.


class _BatchSystem(NamedTuple):
    """How to recognize one batch system's jobs, and find their GPUs."""

    name: str
    signs: tuple[set[str], ...]  # Its jobs have all the variables of at least one of these sets.
    read_gpus: Callable[[Environment], list[str]]
    example_request: str  # How a user asks it for one GPU.

    def is_in_charge(self, environment: Environment) -> bool:
        return any(variables <= environment.keys() for variables in self.signs)


def find(environment: Environment) -> Allocation | None:
    """The job's allocation, or None outside a batch job.

    A job with no GPUs, or with GPUs whose names are unclear, is an error. It never gets all the machine's GPUs.
    """
    for system in _SYSTEMS:
        if system.is_in_charge(environment):
            return _allocation(system, environment)
    return None


def has_several_nodes(environment: Environment) -> bool:
    """Whether the batch job spans more than one machine."""
    counts = [whole(environment.get(name, "")) or 0 for name in _NODE_COUNT_VARIABLES]
    hosts = set(environment.get("LSB_MCPU_HOSTS", "").split()[::2])  # Pairs of a host and its number of slots.
    if path := environment.get("PBS_NODEFILE"):
        # The file may exist only on the job's first node.
        with log.on_failure("cannot read PBS_NODEFILE", OSError), suppress(FileNotFoundError):
            hosts.update(_words_in_file(path))
    return max(*counts, len(hosts)) > 1


def _allocation(system: _BatchSystem, environment: Environment) -> Allocation:
    gpus = [_index_or_uuid(system, word) for word in system.read_gpus(environment)]
    if not gpus:
        raise UsageError(
            f"this {system.name} job was given no GPU on this host.\n"
            f"Ask for one when you submit the job: {system.example_request}. If {system.name} hands out "
            "only CPU slots here, the administrator can set cpu_slots = true under [batch]."
        )
    return Allocation(system.name, tuple(dict.fromkeys(gpus)))


def _index_or_uuid(system: _BatchSystem, word: str) -> str:
    gpu = names.from_batch_system(word)
    if gpu is None:
        raise UsageError(
            f"{system.name} calls one of this job's GPUs {shorten(printable(word), 60)}, "
            f"a name with no index or UUID in it.\n{names.BATCH_NAMING_ADVICE}"
        )
    return gpu


def _words_in_file(path: str) -> list[str]:
    """The file's words. It is opened without blocking, in case it is a FIFO."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return (file.read(_MAX_FILE_SIZE) or b"").decode("utf-8-sig", "replace").split()


def _split_gpu_list(text: str) -> list[str]:
    return [word for word in text.replace(",", " ").split() if word not in _NO_GPU]


def _gpus_in_mask(environment: Environment) -> list[str]:
    return _split_gpu_list(environment.get(MASK, ""))


def _slurm_gpus(environment: Environment) -> list[str]:
    """The GPUs by Slurm's own ids, which are safer than the mask because scripts overwrite that.

    A mask of UUIDs is preferred, because Slurm's ids do not identify the parts of a partitioned GPU.
    """
    on_compute_node = "SLURMD_NODENAME" in environment or "SLURM_NODEID" in environment
    if "SLURM_NODELIST" in environment and not on_compute_node:
        raise UsageError("this is salloc's shell, and its GPUs are on other nodes.\nUse: srun gpurun ...")
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEP_GPUS" in environment
    ids = _split_gpu_list(environment.get("SLURM_STEP_GPUS" if in_step else "SLURM_JOB_GPUS", ""))
    mask = _gpus_in_mask(environment)
    if mask and not mask[0].isdigit():
        return mask
    return ids or mask


def _pbs_gpus(environment: Environment) -> list[str]:
    """This host's GPUs in Torque's file, which lists `host-gpuN` for every host. PBS Pro sets only the mask."""
    path = environment.get("PBS_GPUFILE")
    if path is None:
        return _gpus_in_mask(environment)
    try:
        entries = _words_in_file(path)
    except OSError as error:
        raise UsageError(
            f"cannot read PBS_GPUFILE, {printable(path)}: {error.strerror}.\nDid the job ask for GPUs?"
        ) from None
    this_host = _short_hostname(os.uname().nodename)
    gpus = []
    for entry in entries:
        host, separator, index = entry.rpartition("-gpu")
        if not separator or _short_hostname(host) == this_host:
            gpus.append(index)
    return gpus


def _short_hostname(host: str) -> str:
    return host.partition(".")[0].lower()


def _grid_engine_gpus(environment: Environment) -> list[str]:
    """The GPUs granted to this task, or else those granted to the whole job, or else those in the mask."""
    grants = sorted(name for name in environment if name.startswith("SGE_HGR_") and names.is_gpu_resource(name))
    if not grants:
        return _gpus_in_mask(environment)
    task_grants = [name for name in grants if name.startswith("SGE_HGR_TASK_")]
    return [word for name in task_grants or grants for word in _split_gpu_list(environment[name])]


def _condor_gpus(environment: Environment) -> list[str]:
    assigned = environment.get("_CONDOR_AssignedGPUs")
    return _gpus_in_mask(environment) if assigned is None else _split_gpu_list(assigned)


# HTCondor comes first, because it may run inside a job of another batch system.
_SYSTEMS = (
    _BatchSystem("HTCondor", ({"_CONDOR_AssignedGPUs"}, {"_CONDOR_JOB_AD"}), _condor_gpus, "request_gpus = 1"),
    _BatchSystem("Slurm", ({"SLURM_JOB_ID"},), _slurm_gpus, "--gres=gpu:1"),
    _BatchSystem("PBS", ({"PBS_JOBID"}, {"PBS_GPUFILE"}), _pbs_gpus, "-l nodes=1:gpus=1, or -l select=1:ngpus=1"),
    _BatchSystem(
        "Grid Engine", ({"SGE_TASK_ID"}, {"SGE_ROOT", "JOB_ID"}, {"SGE_HGR_gpu"}), _grid_engine_gpus, "-l gpu=1"
    ),
    _BatchSystem("LSF", ({"LSB_JOBID"},), _gpus_in_mask, "-gpu num=1"),
)
