"""Running the driver's checkpoint calls for one job in a helper process."""

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gpurun import codec
from gpurun.driver import checkpoints
from gpurun.driver.checkpoints import ON_GPU, UNKNOWN, Outcome
from gpurun.host import processes
from gpurun.keeper.helpers import Helper, Work
from gpurun.ledger import tickets
from gpurun.model.ticket import SAVING, Suspension

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob


def start(job: "KeptJob", on_end: Callable[[Outcome], None]) -> Helper | None:
    """Save or restore the job's process, as the step in its ticket says. Raises LedgerError.

    Returns None while a helper of an earlier keeper is still at work, since their calls must not be mixed.
    """
    machine, ticket = job.keeper.machine, job.ticket
    suspension = ticket.suspension
    assert suspension is not None
    lock = tickets.helper_lock(machine.folder, ticket.id)
    if lock is None:
        return None
    memory = dict(zip(ticket.gpus, suspension.memory, strict=False))
    process = checkpoints.Process(suspension.pid, memory, machine.policy.driver_timeout)
    work = Work("gpurun-suspend", partial(_work, process, suspension, ticket.uid), [lock])
    try:
        return Helper(job.keeper.loop, work, process.longest + 1, lambda answer: on_end(_outcome(answer)))
    finally:
        os.close(lock)


def _work(process: checkpoints.Process, suspension: Suspension, uid: int) -> str:
    signal.alarm(int(process.longest) + 1)
    become_owner = partial(_become, uid, suspension.pid)
    if processes.process(suspension.pid, suspension.start) is None:
        outcome = Outcome(ON_GPU, "its process on the GPU has ended")  # The rest of the job can run.
    else:
        outcome = process.save(become_owner) if suspension.step == SAVING else process.restore(become_owner)
    return codec.dumps(outcome).decode()


def _become(uid: int, pid: int) -> None:
    """The driver's library opens descriptors that the job's process chooses, so root must not make the calls."""
    if os.geteuid() != uid:
        status = processes.read_proc_file(pid, "status") or b""
        gid = int((status.partition(b"\nGid:")[2].split() or [b"65534"])[0])
        if set(processes.uids(pid)) != {uid}:  # It may have executed a setuid program.
            gid = 65534
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)


def _outcome(answer: str | None) -> Outcome:
    if answer is None:
        return Outcome(UNKNOWN, "the process that calls the driver did not answer")
    return codec.build(Outcome, codec.parse(answer.encode()))
