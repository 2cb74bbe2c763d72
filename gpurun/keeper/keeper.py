"""The keeper of all the tickets of one user and context."""

from gpurun import log
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import events as on
from gpurun.keeper import transitions
from gpurun.keeper.clients import Client, ClientMessage, NoClient, Receiver
from gpurun.keeper.files import OwnFiles
from gpurun.keeper.gpus import Gpus
from gpurun.keeper.job import KeptJob
from gpurun.keeper.mutex import Mutex
from gpurun.keeper.passes import Passes
from gpurun.keeper.refusals import as_refusal
from gpurun.keeper.spooled import Places
from gpurun.keeper.standby import Standby
from gpurun.keeper.states import QUEUED
from gpurun.keeper.takeover import Takeovers
from gpurun.ledger import sockets
from gpurun.protocol import wire
from gpurun.protocol.messages import LeaseRequest, Refused
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller


class Keeper(Receiver):
    """Routes what clients send to their jobs, and holds the parts that all the jobs share."""

    def __init__(self, loop: Loop, machine: Machine, poller: GpuPoller, *, resident: bool) -> None:
        """A `resident` keeper expects further requests, and looks after its user's jobs that lose their keeper."""
        self.loop = loop
        self.machine = machine
        self.jobs: dict[KeptJob, None] = {}  # An ordered set.
        self._by_client: dict[Client, KeptJob] = {}
        self.mutex = Mutex(machine.folder)
        self.gpus = Gpus(loop, poller, keep_reader=resident)
        self.files = OwnFiles(self)
        self.passes = Passes(self)
        self.places = Places(machine)
        self.standby = Standby(self)
        self.takeovers = Takeovers(self, repeat=resident)

    def successor(self) -> "Keeper":
        """A keeper for the same user and ledger that shares no descriptor with this one, for a forked process."""
        old = self.machine
        machine = Machine(old.folder.path, old.caller, type(old.confinement)(), lenient=True, create=False)
        return Keeper(Loop(), machine, GpuPoller(machine), resident=False)

    @property
    def is_idle(self) -> bool:
        return not self.jobs and self.takeovers.is_idle

    def job(self, job_id: int) -> KeptJob | None:
        if job_id not in self.machine.scanner.own:
            return None
        return next((job for job in reversed(self.jobs) if job.ticket.id == job_id), None)

    def wake(self, job_id: int) -> None:
        """Tell a job, whoever keeps it, that a plan concerns it."""
        if job := self.job(job_id):
            job.wake()
        else:
            sockets.wake(self.machine.folder, job_id)

    def receive(self, client: Client, message: ClientMessage) -> None:
        if client in self._by_client or client in self.takeovers.returning:
            self.forward(client, message)
        elif isinstance(message, LeaseRequest):
            self._accept(client, message)

    def forward(self, client: Client, message: ClientMessage) -> None:
        """Pass on a message that is not a client's first."""
        if client in self.takeovers.returning:
            self.takeovers.keep_for_later(client, message)
        elif job := self._by_client.get(client):
            job.receive(message)

    def disconnect(self, client: Client) -> None:
        if client in self.takeovers.returning:
            self.takeovers.drop(client)
        elif job := self._by_client.get(client):
            job.handle(on.Disconnected())

    def lose(self, client: Client) -> None:
        """The agent that relayed for this client has died. A waiter keeps its ticket, as it will ask another keeper.

        During its job_start hook, a job needs a new ticket instead, because this one holds the GPUs for the hooks.
        """
        job = self._by_client.get(client)
        if job and job.life.state in QUEUED:
            job.hand_over()
        else:
            self.disconnect(client)

    def _accept(self, client: Client, asked: LeaseRequest) -> None:
        if asked.debug:
            log.enable_debugging()
        log.debug(f"request for pid {asked.pid}: {asked.request}")
        try:
            self.machine.require_valid_policy()
            # The process is opened at once, or a short job's exit status would be gone before we asked for it.
            asked, process = self.machine.confinement.accept(self.machine, asked)
        except Exception as error:
            refuse(client, error)
            return
        if not asked.dry_run and (asked.resumed or client.version < wire.AGENT_VERSION):
            self.takeovers.add(client, asked, process)
        else:
            self.enter(client, asked, process)

    def enter(self, client: Client, asked: LeaseRequest, process: ProcessHandle) -> None:
        """Take a request that has no ticket yet."""
        arrived = min(asked.arrived, system.now())
        try:
            asked = self.places.checked(asked)
            job = KeptJob(self, client, asked, process, transitions.new_ticket(self.machine, asked, process.start))
        except Exception as error:
            process.close()
            refuse(client, error)
            return
        self.add(job)
        self.passes.request(arrived, urgent=True)

    def add(self, job: KeptJob) -> None:
        self.jobs[job] = None
        if not isinstance(job.client, NoClient):
            self._by_client[job.client] = job
        self.files.begin()

    def reconnect(self, client: Client, job: KeptJob, asked: LeaseRequest) -> None:
        self._by_client.pop(job.client, None)
        self._by_client[client] = job
        job.reconnect(client, asked)
        self.passes.note_change()

    def forget(self, job: KeptJob) -> None:
        self.jobs.pop(job, None)
        self._by_client.pop(job.client, None)
        if job.ticket.suspension:
            self.standby.update()


def refuse(client: Client, error: Exception) -> None:
    """Answer a request that has not become a job."""
    refusal = as_refusal(error)
    log.debug(f"refused the request: {refusal}")
    client.send(Refused.of(refusal))
    client.close()
