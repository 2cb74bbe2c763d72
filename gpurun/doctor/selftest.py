"""`gpuctl doctor --self-test`, which runs real jobs to check what only a real driver can confirm."""

import time
from collections.abc import Iterator, Mapping, Sequence

from gpurun.doctor import guard_checks, probes, switch_checks
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.doctor.probes import PLEASE_REPORT, Answer, ProbeFailed
from gpurun.driver import admin_advice, devices, probe_programs
from gpurun.driver.variables import GUARD_VARIABLE, MASK
from gpurun.errors import GpurunError
from gpurun.install import guard_files
from gpurun.model.ticket import Ticket
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot

_RELEASE_TIMEOUT = 30.0
# Whatever the user's defaults are, the test jobs run in the foreground on this machine, and say when they wait.
_JOB_VARIABLES = {
    "GPURUN_NAME": "self-test",
    "GPURUN_DETACH": "0",
    "GPURUN_DRY_RUN": "0",
    "GPURUN_QUIET": "0",
    "GPURUN_SLURM": "0",
}


def examine(machine: Machine, wait: bool) -> Iterator[Finding]:
    """Run the test jobs, which take leases like any other job. Unless `wait` is set, the first needs a free GPU.

    The findings' messages are saved in reports, so only their fixes may quote other programs.
    """
    try:
        yield from _run_jobs(machine, wait)
    except ProbeFailed as error:
        yield failure("self-test", error)
    except GpurunError as error:
        yield Finding("self-test", PROBLEM, "it could not be completed", _one_line(error))


def _run_jobs(machine: Machine, wait: bool) -> Iterator[Finding]:
    if all(gpu.fault or gpu.partitioned for gpu in _snapshot(machine).gpus):
        raise ProbeFailed("every GPU is out of service, so the test cannot run.\nTo see why: gpuctl status")
    with probes.running(_job_command(), _JOB_VARIABLES) as probe:
        snapshot = _snapshot(machine)
        ticket = snapshot.tickets[probe.answer["job"]]
        yield _check_mask("mask", probe.answer, snapshot)
        yield _check_process_list(machine, ticket.id)
        probe.process.kill()
        yield _check_release(machine, ticket.id)

    # The driver can list a killed process for a moment longer, so the later jobs always wait a little.
    variables = dict(_JOB_VARIABLES)
    if not wait:
        variables |= {"GPURUN_WAIT": "1", "GPURUN_WAIT_TIMEOUT": f"{_RELEASE_TIMEOUT}s"}
    same_gpu = ["--devices", ticket.gpus[0]]
    with probes.running(_job_command(*same_gpu, "--ids", "uuid"), variables) as probe:
        yield _check_mask("mask by UUID", probe.answer, _snapshot(machine))
    yield _check_order(machine, ["-g", "2"] if _should_try_two_gpus(ticket, snapshot) else same_gpu, variables)
    yield from _check_guard(machine, variables | {"GPURUN_DEVICES": ticket.gpus[0]})
    reading = read_once(machine)
    for gpu in (gpu for gpu in reading.gpus if gpu.uuid == ticket.gpus[0]):
        yield switch_checks.suspend(gpu, reading.driver, variables)
        yield switch_checks.memory_limit(machine, gpu, variables)


def _should_try_two_gpus(first_job: Ticket, snapshot: Snapshot) -> bool:
    """Whether the order is tested with two GPUs.

    Behind the fence a job sees only its own GPUs, so it takes two to show an order. The test takes a second GPU only
    if one is idle and nobody else is in the queue.
    """
    has_idle_gpu = any(gpu.instance is None and not gpu.processes and not gpu.fault for gpu in snapshot.gpus)
    return first_job.renumbered and has_idle_gpu and len(snapshot.tickets) == 1


def _job_command(*options: str, with_mask: bool = True) -> list[str]:
    return probes.through_gpurun(probe_programs.use_cuda, *options, with_mask=with_mask)


def _snapshot(machine: Machine) -> Snapshot:
    return machine.snapshot(read_once(machine))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).splitlines())


def _labels_seen(answer: Answer, snapshot: Snapshot) -> str:
    """The labels of the GPUs that CUDA showed to a probe, in CUDA's order."""
    labels = {devices.bare_uuid(gpu.uuid): gpu.label for gpu in snapshot.gpus}
    return ",".join(labels.get(uuid, uuid) for uuid in answer["seen"])


def _check_mask(check: str, answer: Answer, snapshot: Snapshot) -> Finding:
    """Check that CUDA shows a job the GPUs of its lease, and no others."""
    leased = ",".join(snapshot.tickets[answer["job"]].labels)
    seen = _labels_seen(answer, snapshot)
    if seen == leased:
        return Finding(check, OK, f"with {MASK}={answer['mask']}, CUDA shows just the leased GPU {leased}")
    return Finding(check, PROBLEM, f"the job has GPU {leased}, but CUDA shows it GPU {seen}", PLEASE_REPORT)


def _check_process_list(machine: Machine, job_id: int) -> Finding:
    if any(process.job == job_id for gpu in _snapshot(machine).gpus for process in gpu.processes):
        return Finding("processes", OK, "the driver lists the job's process, and gpurun matches it to the job")
    message = "the driver does not list the job's process by a pid that is known here, so use is judged by memory alone"
    return Finding("processes", WARNING, message, "That is usual in containers and WSL2. Leases still work.")


def _check_release(machine: Machine, job_id: int) -> Finding:
    """Check that the lease of a job that has just been killed ends."""
    began = time.monotonic()
    while job_id in _snapshot(machine).tickets:
        if time.monotonic() - began > _RELEASE_TIMEOUT:
            message = f"job {job_id} still has its GPU {_RELEASE_TIMEOUT:.0f}s after SIGKILL"
            return Finding("release", PROBLEM, message, PLEASE_REPORT)
        time.sleep(0.05)
    return Finding("release", OK, f"the GPU was free within {time.monotonic() - began:.2f}s of SIGKILL")


def _check_order(machine: Machine, options: Sequence[str], variables: Mapping[str, str]) -> Finding:
    """Check that CUDA numbers the GPUs as gpurun does. The probe has no mask, so it lists GPUs and uses none."""
    with probes.running(_job_command(*options, with_mask=False), variables) as probe:
        snapshot = _snapshot(machine)
    ticket = snapshot.tickets[probe.answer["job"]]
    seen = _labels_seen(probe.answer, snapshot)
    expected = devices.labels(gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus or not ticket.renumbered)
    if seen == expected:
        message = admin_advice.SAME_ORDER
        if ticket.renumbered:
            message += ", and behind the fence it has only the job's"
        return Finding("order", OK, f"{message}: {seen}")
    if ticket.by_uuid:
        return Finding("order", OK, f"CUDA orders the GPUs as {seen}, which is harmless because jobs get UUIDs here")
    fix = f'Set ids = "uuid" under [defaults]. {PLEASE_REPORT}'
    return Finding("order", PROBLEM, f"CUDA orders the GPUs as {seen}, but gpurun expects {expected}", fix)


def _check_guard(machine: Machine, variables: Mapping[str, str]) -> Iterator[Finding]:
    """Check that the guard gives a lease to a CUDA program that was started without gpurun, and none to a monitor."""
    action = machine.config.guard.action
    if action != "lease":
        yield Finding("guard", OK, f"not tested, because its action is set to {action}")
        return
    try:
        library = str(guard_files.build())
    except (GpurunError, OSError) as error:
        yield Finding("guard", WARNING, "not tested, because it could not be built", _one_line(error))
        return
    variables = {**variables, GUARD_VARIABLE: library}

    with probes.running(probe_programs.command(probe_programs.use_cuda), variables) as probe:
        if probe.answer["job"]:
            yield _check_mask("guard", probe.answer, _snapshot(machine))
        else:
            message = "CUDA did not call the guard, so a program that is started without gpurun takes no lease"
            yield Finding("guard", PROBLEM, message, PLEASE_REPORT)

    monitor_finding = guard_checks.examine(library)
    yield monitor_finding
    if monitor_finding.level == PROBLEM:
        return

    check = admin_advice.AFTER_MONITOR_CHECK
    with probes.running(probe_programs.command(probe_programs.monitor_then_use_cuda), variables) as probe:
        if probe.answer["job"]:
            yield _check_mask(check, probe.answer, _snapshot(machine))
        else:
            message = f"{admin_advice.MONITOR_THEN_CUDA} takes no lease"
            yield Finding(check, WARNING, message, admin_advice.AFTER_MONITOR_FIX)
