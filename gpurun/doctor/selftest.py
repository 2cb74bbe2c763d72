"""`gpuctl doctor --self-test`: what only a real driver can confirm, tried with real jobs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpurun.doctor import guard_checks, probes
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.doctor.probes import Answer, ProbeFailed
from gpurun.driver import devices
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.errors import GpurunError
from gpurun.host import interpreter
from gpurun.install import guard_files
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.state.snapshot import Snapshot

_PATIENCE = 30.0
_REPORT = "Please report it, with the file from: gpuctl doctor --report FILE"
# Whatever the user's defaults say, the test jobs run here and now, and say when they wait.
_SETTINGS = {"GPURUN_NAME": "self-test"} | dict.fromkeys(
    ("GPURUN_DETACH", "GPURUN_DRY_RUN", "GPURUN_QUIET", "GPURUN_SLURM"), "0"
)


def examine(machine: Machine, wait: bool) -> Iterator[Finding]:
    """Each job takes a lease like any other. Unless told to `wait`, the first needs a free GPU.

    Messages go into reports, so only cures may quote other programs.
    """
    # The driver can list a killed process for a moment longer, so the later jobs always wait a little.
    later = _SETTINGS | ({} if wait else {"GPURUN_WAIT": "1", "GPURUN_WAIT_TIMEOUT": f"{_PATIENCE}s"})
    try:
        if all(gpu.fault or gpu.partitioned for gpu in _snapshot(machine).gpus):
            raise ProbeFailed("every GPU is out of service, so it cannot run.\nTo see why: gpuctl status")
        with probes.running(_through_gpurun(), _SETTINGS) as (job, answer):
            snapshot = _snapshot(machine)
            ticket = snapshot.tickets[answer["job"]]
            yield _masked("mask", answer, snapshot)
            yield _visibility(machine, ticket.id)
            job.kill()
            yield _release(machine, ticket.id)
        again = ("--devices", ticket.gpus[0])
        with probes.running(_through_gpurun(*again, "--ids", "uuid"), later) as (_, answer):
            yield _masked("mask by UUID", answer, _snapshot(machine))
        spare = sum(gpu.instance is None and not gpu.processes and not gpu.fault for gpu in snapshot.gpus)
        two = ticket.renumbered and spare and len(snapshot.tickets) == 1
        yield _order(machine, ["-g", "2"] if two else again, later)
        yield from _guard(machine, later | {"GPURUN_DEVICES": ticket.gpus[0]})
    except ProbeFailed as error:
        yield failure("self-test", error)
    except GpurunError as error:
        yield Finding("self-test", PROBLEM, "it could not be completed", " ".join(str(error).splitlines()))


def _through_gpurun(*options: str, env: Sequence[str] = ()) -> list[str]:
    gpurun = interpreter.calling("gpurun.cli.entry", "gpurun")
    return [*gpurun, *options, "env", "-u", GUARD_VARIABLE, *env, *probes.command("cuda_probe")]


def _snapshot(machine: Machine) -> Snapshot:
    return machine.snapshot(read_once(machine))


def _soon(machine: Machine, condition: Callable[[Snapshot], bool]) -> float | None:
    """After how long it held, or None."""
    began = time.monotonic()
    while not condition(_snapshot(machine)):
        if time.monotonic() - began > _PATIENCE:
            return None
        time.sleep(0.05)
    return time.monotonic() - began


def _named(seen: Sequence[str], snapshot: Snapshot) -> str:
    labels = {gpu.uuid[4:]: gpu.label for gpu in snapshot.gpus}
    return ",".join(labels.get(uuid, uuid) for uuid in seen)


def _masked(check: str, answer: Answer, snapshot: Snapshot) -> Finding:
    leased, seen = ",".join(snapshot.tickets[answer["job"]].labels), _named(answer["seen"], snapshot)
    if seen == leased:
        return Finding(
            check, OK, f"with CUDA_VISIBLE_DEVICES={answer['mask']}, CUDA shows just the leased GPU {leased}"
        )
    return Finding(check, PROBLEM, f"the job has GPU {leased}, but CUDA shows it GPU {seen}", _REPORT)


def _is_on_gpu(snapshot: Snapshot, number: int) -> bool:
    return any(process.job == number for gpu in snapshot.gpus for process in gpu.processes)


def _visibility(machine: Machine, number: int) -> Finding:
    if _is_on_gpu(_snapshot(machine), number):
        return Finding("processes", OK, "the driver lists the job's process, and gpurun matches it to the job")
    message = "the driver does not list the job's process by a pid that is known here, so use is judged by memory alone"
    return Finding("processes", WARNING, message, "That is usual in containers and WSL2. Leases work all the same.")


def _release(machine: Machine, number: int) -> Finding:
    took = _soon(machine, lambda snapshot: number not in snapshot.tickets)
    if took is None:
        return Finding("release", PROBLEM, f"job {number} still has its GPU {_PATIENCE:.0f}s after SIGKILL", _REPORT)
    return Finding("release", OK, f"the GPU was free within {took:.2f}s of SIGKILL")


def _order(machine: Machine, options: Sequence[str], settings: Mapping[str, str]) -> Finding:
    """With no mask, CUDA only lists the GPUs here, and puts nothing on them."""
    with probes.running(_through_gpurun(*options, env=["-u", "CUDA_VISIBLE_DEVICES"]), settings) as (_, answer):
        snapshot = _snapshot(machine)
    ticket, seen = snapshot.tickets[answer["job"]], _named(answer["seen"], snapshot)
    expected = devices.labels(gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus or not ticket.renumbered)
    if seen == expected:
        inside = ", and behind the fence it has only the job's" * ticket.renumbered
        return Finding("order", OK, f"CUDA counts the GPUs as nvidia-smi does{inside}: {seen}")
    if ticket.by_uuid:
        return Finding("order", OK, f"CUDA counts the GPUs as {seen}, and jobs rightly get UUIDs here")
    fix = f'Set ids = "uuid" under [defaults]. {_REPORT}'
    return Finding("order", PROBLEM, f"CUDA counts the GPUs as {seen}, where gpurun expects {expected}", fix)


def _guard(machine: Machine, settings: Mapping[str, str]) -> Iterator[Finding]:
    if machine.config.guard.action != "lease":
        yield Finding("guard", OK, f"not tried, as it is set to {machine.config.guard.action}")
        return
    try:
        settings = {**settings, GUARD_VARIABLE: str(guard_files.build())}
    except (GpurunError, OSError) as error:
        yield Finding("guard", WARNING, "not tried, as it could not be built", " ".join(str(error).splitlines()))
        return
    with probes.running(probes.command("cuda_probe"), settings) as (_, answer):
        if answer["job"]:
            yield _masked("guard", answer, _snapshot(machine))
        else:
            yield Finding(
                "guard", PROBLEM, "CUDA did not call it, so a program without the prefix takes no lease", _REPORT
            )
    yield (with_nvml := guard_checks.examine(settings[GUARD_VARIABLE]))
    if with_nvml.level == PROBLEM:
        return
    with probes.running(probes.command("nvml_then_cuda_probe"), settings) as (_, answer):
        if answer["job"]:
            yield _masked("guard after NVML", answer, _snapshot(machine))
        else:
            message = "a program that used NVML and then CUDA took no lease"
            yield Finding("guard after NVML", WARNING, message, guard_checks.USE_THE_PREFIX)
