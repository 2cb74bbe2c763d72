"""Enforced mode: making a booking a hard limit, before the job can open its GPUs."""

import signal
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.driver.timeouts import DRIVER_START_FACTOR
from gpurun.errors import GpurunError
from gpurun.host import cgroups
from gpurun.keeper import events as on
from gpurun.keeper.helpers import Helper, Work
from gpurun.keeper.states import HOLDING
from gpurun.model.ticket import CANCELLED, Ticket
from gpurun.text import first_sentence

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob


def start_setting(job: "KeptJob") -> Helper:
    """Set the limits of a job whose ticket has them pending. Then give it its device rules, and its grant."""
    timeout = job.keeper.machine.policy.driver_timeout * DRIVER_START_FACTOR
    work = Work("gpurun-limit", partial(_set, job.ticket, timeout))
    return Helper(job.keeper.loop, work, timeout, partial(_open_gpus, job))


def _set(ticket: Ticket, timeout: float) -> str:
    signal.alarm(int(timeout) + 1)
    from gpurun.driver import memory_limits

    cgroup = ticket.job.cgroup or ""
    try:
        cgroups.enable_controller(cgroups.DEVICE_MEMORY, cgroup)
    except OSError as error:
        return f"the kernel's dmem controller cannot be turned on for its cgroup ({error.strerror})"
    return memory_limits.apply(cgroups.folder(cgroup), dict(zip(ticket.gpus, ticket.memory_limits, strict=True)))


def _open_gpus(job: "KeptJob", problem: str | None) -> None:
    """A job whose limit cannot be set runs as on a driver that has no limits."""
    if job.registration is None or job.life.state not in HOLDING:
        return
    machine, ticket = job.keeper.machine, job.ticket._replace(limits_pending=False)
    if problem != "":
        text = f"the booking of job {ticket.id} is not a hard limit, because {problem or 'the driver did not answer'}"
        log.warning(text)
        job.notices.say(f"warning: {text}.")
        ticket = ticket._replace(memory_limits=())
    job.registration.update(ticket)
    try:
        with closing(machine.confinement.confine(machine, ticket, None)):
            job.late_grant.send_soon()
    except GpurunError as error:
        job.handle(on.Evicted(CANCELLED, first_sentence(error)))
