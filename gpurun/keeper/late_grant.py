"""Sending a grant some time after it was written: the last keeper died first, or a memory limit had to be set."""

from contextlib import closing
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper import transitions
from gpurun.keeper.states import HOLDING
from gpurun.model.gpu import Reading

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

_RETRY_INTERVAL = 2.0


class LateGrant:
    """Works out the grant again from the job's ticket."""

    def __init__(self, job: "KeptJob") -> None:
        self._job = job

    def send_soon(self) -> None:
        """Send the grant, unless the client has had it."""
        if self._is_due:
            self._job.keeper.gpus.want(self._send, self._job.ticket.arrived)

    @property
    def _is_due(self) -> bool:
        job = self._job
        return job.life.state in HOLDING and not job.asked.granted and not job.ticket.limits_pending

    def _send(self, reading: Reading | GpurunError) -> None:
        job, machine = self._job, self._job.keeper.machine
        if not self._is_due:
            return
        try:
            if isinstance(reading, GpurunError):
                raise reading
            granted = transitions.announcement(machine, job.ticket, job.asked, machine.snapshot(reading))
            with closing(machine.confinement.confine(machine, job.ticket, job.process)) as confined:
                job.send_grant(granted, confined.descriptor)
        except GpurunError as error:
            log.warning(f"cannot send job {job.ticket.id} its grant yet", error)
            job.keeper.loop.schedule(self.send_soon, system.now() + _RETRY_INTERVAL)
