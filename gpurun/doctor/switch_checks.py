"""The self-test's checks of suspending a job, and of the hard limit on a booking."""

import time
from collections.abc import Mapping

from gpurun.client.mode import open_queue
from gpurun.doctor import probes
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding
from gpurun.doctor.probes import PLEASE_REPORT, ProbeFailed
from gpurun.driver import checkpoints, probe_programs
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.model.gpu import Gpu
from gpurun.model.settings import HARD_LIMIT
from gpurun.state import bookings
from gpurun.state.machine import Machine
from gpurun.text import first_sentence
from gpurun.units import MIB, format_size

_RESUME_WITHIN = 30.0
_ONLY_SUSPENDABLE = "This concerns only jobs with --suspendable, which then run on when their GPU is needed."


def suspend(gpu: Gpu, driver: str | None, variables: Mapping[str, str]) -> Finding:
    """Suspend a job as `gpuctl suspend` does, release it, and compare its data."""
    if obstacle := checkpoints.obstacle(gpu, driver):
        return Finding("suspend", OK, f"not tested: no job can be suspended, because {obstacle}")
    queue = open_queue()
    command = probes.through_gpurun(probe_programs.keep_data, "--devices", gpu.uuid, "--suspendable")
    with probes.running(command, variables) as probe:
        job_id, began = probe.answer["job"], system.now()
        try:
            queue.set_suspended(job_id, True, "self-test")
            took = system.now() - began
            queue.set_suspended(job_id, False, "self-test")
            if _stays_in_line(queue.machine, job_id):
                return Finding("suspend", WARNING, "not tested, because the GPU was not free again", "Try again later.")
            intact = probes.ask_again(probe)["intact"]
        except ProbeFailed as error:
            return Finding("suspend", PROBLEM, "a suspended job was not resumed", f"{error} {PLEASE_REPORT}")
        except GpurunError as error:
            return Finding("suspend", WARNING, "a job could not be suspended", f"{error} {_ONLY_SUSPENDABLE}")
        finally:
            probe.process.kill()  # If it is still suspended, it would not see its stdin close.
    if not intact:
        return Finding("suspend", PROBLEM, "a job's data were changed by a suspension", PLEASE_REPORT)
    return Finding("suspend", OK, f"a job left the GPU within {took:.1f}s, and resumed with its data intact")


def _stays_in_line(machine: Machine, job_id: int) -> bool:
    """Whether the job is not given its GPU back soon, as when another job has taken that."""
    give_up_at = system.now() + _RESUME_WITHIN
    while (entry := machine.entry(job_id)) and entry.ticket.suspension:
        if system.now() > give_up_at:
            if entry.ticket.suspension.problem:
                raise ProbeFailed(f"It cannot resume, because {entry.ticket.suspension.problem}.")
            if entry.ticket.is_suspended:
                return True
        time.sleep(0.1)
    return False


def memory_limit(machine: Machine, gpu: Gpu, variables: Mapping[str, str]) -> Finding:
    """Check that a job cannot allocate more than it has booked."""
    check, booking = "memory limit", probe_programs.BOOKING
    if bookings.rule_on(gpu, machine.policy, enforced=machine.folder.root_only) != HARD_LIMIT:
        lack = "this driver has no hard limits" if machine.folder.root_only else "hard limits need enforced mode"
        return Finding(check, OK, f"not tested, because {lack}")
    command = probes.through_gpurun(probe_programs.exceed_booking, "--devices", gpu.uuid, "-m", f"{booking // MIB}M")
    try:
        with probes.running(command, variables) as probe:
            answer = probe.answer
    except ProbeFailed as error:
        return Finding(check, WARNING, "not tested, because a job with a booking did not run", first_sentence(error))
    if answer["beyond"]:
        fix = "To see why: gpuctl doctor --log. If the cause is dmem, boot with cgroup_disable=dmem."
        return Finding(check, PROBLEM, f"a job that booked {format_size(booking)} could allocate more", fix)
    if not answer["within"]:
        return Finding(
            check, PROBLEM, f"a job that booked {format_size(booking)} could allocate nothing", PLEASE_REPORT
        )
    return Finding(check, OK, f"a job that booked {format_size(booking)} could not allocate more")
