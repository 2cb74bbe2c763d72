"""Whether a running job can be suspended. Each reason is worded to follow "because"."""

from gpurun.driver import checkpoints
from gpurun.host import memory, processes
from gpurun.model import signals
from gpurun.model.ticket import SAVING, Suspension, Ticket
from gpurun.scheduler.activity import unlisted_memory
from gpurun.scheduler.job_use import family
from gpurun.state.snapshot import Snapshot
from gpurun.units import GIB, format_size

_HOST_RESERVE = GIB  # What a suspension must leave to the other processes.


def lasting_obstacle(ticket: Ticket, snapshot: Snapshot, driver: str | None) -> str:
    """What the job or the machine is like that rules it out, or nothing."""
    for gpu in snapshot.gpus:
        if gpu.uuid in ticket.gpus and (problem := checkpoints.obstacle(gpu, driver)):
            return problem
    if ticket.parent is not None or len(family(ticket, snapshot.tickets.values())) > 1:
        return "it runs inside another job" if ticket.parent else "other jobs run inside it"
    if ticket.guest:
        return "it must end with the reservation that lets it use its pool"
    if ticket.request.container:
        return "it runs in a container"
    return _obstacle_in_processes(ticket, snapshot)


def _obstacle_in_processes(ticket: Ticket, snapshot: Snapshot) -> str:
    listed = [process for gpu in snapshot.gpus for process in gpu.processes if process.job == ticket.id]
    if len(pids := {process.pid for process in listed}) > 1:
        return f"{len(pids)} of its processes use the GPU, and only one can be saved"
    if any(each.job == ticket.id for gpu in snapshot.gpus if gpu.uuid not in ticket.gpus for each in gpu.processes):
        return "it uses a GPU outside its lease"
    if any(process.graphics for process in listed):
        return "it draws graphics on the GPU"
    if any(process.uid not in (None, ticket.uid) for process in listed):
        return "its process on the GPU is another user's"
    if any(process.memory is None for process in listed):
        return "the driver does not tell how much memory it uses"
    return ""


def check(ticket: Ticket, snapshot: Snapshot) -> Suspension | str:
    """The first step of suspending a job that has no lasting obstacle, or else why that must wait."""
    by_gpu = {gpu.uuid: [each for each in gpu.processes if each.job == ticket.id] for gpu in snapshot.gpus}
    if any(gpu.is_lost for gpu in snapshot.gpus if gpu.uuid in ticket.gpus) or not by_gpu.keys() >= set(ticket.gpus):
        return "its GPU cannot be read"
    process = next((processes.process(each.pid) for listed in by_gpu.values() for each in listed), None)
    if process is None:
        return "the driver lists no process of it on the GPU"
    if process.stopped:
        return "it is stopped"
    sizes = tuple(sum(each.memory or 0 for each in by_gpu[uuid]) for uuid in ticket.gpus)
    if _is_signalled_by(ticket, snapshot.now + 2 * checkpoints.slowest_copy(sum(sizes))):
        return "it is near its time limit, and needs the GPU to save its work"
    if sum(sizes) + _being_saved(snapshot) + _HOST_RESERVE > memory.available_to(process.pid):
        return f"the host has too little free memory for its {format_size(sum(sizes))}"
    return Suspension(SAVING, snapshot.now, process.pid, process.start, sizes)


def _is_signalled_by(ticket: Ticket, moment: float) -> bool:
    request, limit = ticket.request, ticket.limit_at
    if request.signal is None or limit is None:
        return False
    return limit - signals.lead_within(request.time or 0, request.signal_lead) <= moment


def _being_saved(snapshot: Snapshot) -> int:
    """The bytes of host memory that other suspensions are about to take."""
    begun = (ticket.suspension for ticket in snapshot.tickets.values() if ticket.suspension)
    return sum(sum(suspension.memory) for suspension in begun if suspension.step == SAVING)


def unlisted_on(ticket: Ticket, snapshot: Snapshot) -> int:
    """The bytes in use on the job's GPUs that belong to no listed process."""
    return sum(unlisted_memory(gpu, snapshot.policy) for gpu in snapshot.gpus if gpu.uuid in ticket.gpus)


def has_left_gpus(ticket: Ticket, snapshot: Snapshot, unlisted_before: int | None) -> bool:
    """Whether the driver can read the job's GPUs, and shows nothing of the job on any.

    Memory that it left behind would count as unmanaged work, and keep both the next job and this one off the GPU.
    """
    if unlisted_before is not None and unlisted_on(ticket, snapshot) - unlisted_before >= max(
        snapshot.policy.idle_memory, 1
    ):
        return False
    readable = {gpu.uuid for gpu in snapshot.gpus if gpu.capacity}
    remains = any(each.job == ticket.id for gpu in snapshot.gpus for each in gpu.processes)
    return readable >= set(ticket.gpus) and not remains
