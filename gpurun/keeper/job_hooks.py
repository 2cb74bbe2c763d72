"""The administrator's hooks around one run of a job. The job holds its GPUs from the first until after the second."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.host import system, users
from gpurun.keeper import events as on
from gpurun.keeper.hook_process import Hook, HookRun
from gpurun.keeper.states import State
from gpurun.model import ticket as causes
from gpurun.model.settings import JOB_END, JOB_START, MachineHooks
from gpurun.model.ticket import JobEnd, Ticket
from gpurun.protocol.messages import Granted, Refused
from gpurun.state import outcomes

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

_SLOW = 0.5  # After this long, the client is told what it waits for.


def apply_to(ticket: Ticket, hooks: MachineHooks) -> bool:
    """A nested job is a part of its parent, and a hook that checks the GPU must not stop the test of a drained one."""
    is_ordinary = bool(ticket.gpus) and ticket.parent is None and not ticket.request.drained
    return is_ordinary and bool(hooks.job_start or hooks.job_end)


class JobHooks:
    """Runs `job_start` before the job gets its grant, and `job_end` before it is recorded."""

    def __init__(self, job: "KeptJob") -> None:
        self._job = job
        self._loop = job.keeper.loop
        self._run: HookRun | None = None

    def prepare(self, granted: Granted) -> None:
        """Run `job_start`, and start the job if that succeeds."""
        self._job.handle(on.Preparing())
        self._loop.schedule(self._say_slow, system.now() + _SLOW)
        self._start(JOB_START, {}, lambda problem: self._prepared(granted, problem))

    def clean_up(self) -> None:
        """Run `job_end`. If the job has left while `job_start` runs, this is called again when that has finished."""
        job, life, registration = self._job, self._job.life, self._job.registration
        if self._run or registration is None:
            return
        cause, status = life.cause or causes.EXITED, life.run.status if life.run else None
        if life.run:  # If we are killed during the hook, others make the job's record from this.
            runs_again = life.run.respooled or (cause == causes.PREEMPTED and life.run.asked_again)
            ended = JobEnd(registration.released or system.now(), cause, status, life.detail, runs_again)
            registration.update(job.ticket._replace(ended=ended))
        registration.released = None  # The next grant needs a reading from after the hook.
        variables = {"GPURUN_END_CAUSE": cause, "GPURUN_EXIT_STATUS": str(outcomes.exit_status(cause, status))}
        self._start(JOB_END, variables, self._cleaned_up)

    def close(self) -> None:
        self._loop.forget(self._say_slow)
        if self._run:
            self._run.close()
            self._run = None

    def _prepared(self, granted: Granted, problem: str | None) -> None:
        job = self._job
        self.close()
        if job.life.state is not State.PREPARING:
            self.clean_up()
        elif problem:
            refusal = Refused.of(UsageError(f"{problem}.\nThe job was not started. {log.HINT}"))
            job.handle(on.Rejected(causes.HOOK, problem, refusal))
        elif job.registration:
            job.registration.update(self._started_now(job.ticket))
            job.try_start(granted)

    def _started_now(self, ticket: Ticket) -> Ticket:
        """The time that the hook took counts against neither the job's time limit nor its owner."""
        now = system.now()
        took = now - (ticket.started or 0)
        return ticket._replace(
            started=now,
            ends=None if ticket.ends is None else ticket.ends + took,
            hook=JOB_END if self._job.keeper.machine.config.hooks.job_end else None,
        )

    def _cleaned_up(self, problem: str | None) -> None:
        job = self._job
        self.close()
        if problem:
            job.notices.say(f"warning: after job {job.ticket.id}, {problem}.")
        if job.registration:
            job.registration.update(job.ticket._replace(hook=None) if job.life.run else job.ticket.without_grant())
        job.handle(on.CleanedUp())

    def _say_slow(self) -> None:
        if self._job.life.state is State.PREPARING:
            self._job.waiter.tell_reason(f"the administrator's {JOB_START} hook is running")

    def _start(self, name: str, variables: dict[str, str], on_end: Callable[[str | None], None]) -> None:
        machine, ticket = self._job.keeper.machine, self._job.ticket
        hooks = machine.config.hooks
        if command := getattr(hooks, name):
            subject, as_root = f"job {ticket.id}", machine.folder.root_only
            hook = Hook(name, command, hooks.timeout, subject, _variables(ticket) | variables, as_root)
            self._run = HookRun(self._loop, hook, on_end)
        else:
            on_end(None)


def _variables(ticket: Ticket) -> dict[str, str]:
    return {
        "GPURUN_JOB": str(ticket.id),
        "GPURUN_JOB_NAME": ticket.request.name or ticket.request.command,
        "GPURUN_USER": users.name_of(ticket.uid),
        "GPURUN_UID": str(ticket.uid),
        "GPURUN_UUIDS": ",".join(ticket.gpus),
        "GPURUN_LOG": ticket.request.log or "",
        MASK: ",".join(ticket.gpus),
    }
