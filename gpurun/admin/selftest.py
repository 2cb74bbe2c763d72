"""`gpuctl doctor --self-test`: what only a real driver can confirm, tried with real jobs."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gpurun.admin import guard_files
from gpurun.admin.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.admin.overview import read_once
from gpurun.errors import GpurunError
from gpurun.host import cuda, interpreter
from gpurun.keeper.machine import Machine, Survey
from gpurun.policy import devices

_GUARD = "CUDA_INJECTION64_PATH"
_PATIENCE = 30.0
_REPORT = "Please report it, with the output of nvidia-smi."
Answer = dict[str, Any]


def probe() -> None:
    """The job. It says what CUDA shows it, and holds a context there until its stdin closes."""
    try:
        cuda.start()
        if "GPURUN_JOB" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
            cuda.occupy()
    except GpurunError as error:
        raise SystemExit(str(error)) from None
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    print(json.dumps({"seen": cuda.visible(), "job": int(os.environ.get("GPURUN_JOB", 0)), "mask": mask}), flush=True)
    os.read(0, 1)


def examine(machine: Machine) -> Iterator[Finding]:
    """Each job takes a lease like any other, and none waits unless the defaults say so."""
    try:
        with _job(_through_gpurun()) as (job, answer):
            survey = _survey(machine)
            ticket = survey.tickets[answer["job"]]
            yield _masked("mask", answer, survey)
            yield _visibility(machine, ticket.id)
            job.kill()
            yield _release(machine, ticket.id)
        again = ("--devices", ticket.gpus[0])
        with _job(_through_gpurun(*again, "--ids", "uuid")) as (_, answer):
            yield _masked("mask by UUID", answer, _survey(machine))
        spare = sum(gpu.instance is None and not gpu.processes and not gpu.fault for gpu in survey.gpus)
        yield _order(machine, ["-g", "2"] if ticket.renumbered and spare and len(survey.tickets) == 1 else again)
        yield _guard(machine, ticket.gpus[0])
    except GpurunError as error:
        yield failure("self-test", error)


def _through_gpurun(*options: str, env: Sequence[str] = ()) -> list[str]:
    gpurun = interpreter.calling("gpurun.cli.entry", "gpurun")
    return [
        *gpurun,
        "-q",
        "-n",
        "self-test",
        *options,
        "env",
        "-u",
        _GUARD,
        *env,
        *interpreter.calling(__name__, "probe"),
    ]


@contextmanager
def _job(words: Sequence[str], **settings: str) -> Iterator[tuple["subprocess.Popen[str]", Answer]]:
    pipes: Mapping[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, env=os.environ | settings, text=True, errors="replace", **pipes) as job:
        line = job.stdout.readline() if job.stdout else ""
        if not line.startswith("{"):
            cause = job.communicate()[1].strip().removeprefix("gpurun: ").partition("\n")[0] or "the test job failed."
            raise GpurunError(
                cause + "\nTo wait for a GPU: GPURUN_WAIT=1 gpuctl doctor --self-test" * (job.returncode == 75)
            )
        yield job, json.loads(line)


def _survey(machine: Machine) -> Survey:
    return machine.survey(read_once(machine))


def _soon(machine: Machine, condition: Callable[[Survey], bool]) -> float | None:
    """After how long it held, or None."""
    began = time.monotonic()
    while not condition(_survey(machine)):
        if time.monotonic() - began > _PATIENCE:
            return None
        time.sleep(0.05)
    return time.monotonic() - began


def _named(seen: Sequence[str], survey: Survey) -> str:
    labels = {gpu.uuid[4:]: gpu.label for gpu in survey.gpus}
    return ",".join(labels.get(uuid, uuid) for uuid in seen)


def _masked(check: str, answer: Answer, survey: Survey) -> Finding:
    leased, seen = ",".join(survey.tickets[answer["job"]].labels), _named(answer["seen"], survey)
    if seen == leased:
        return Finding(
            check, OK, f"with CUDA_VISIBLE_DEVICES={answer['mask']}, CUDA shows just the leased GPU {leased}"
        )
    return Finding(check, PROBLEM, f"the job has GPU {leased}, but CUDA shows it GPU {seen}", _REPORT)


def _is_on_gpu(survey: Survey, number: int) -> bool:
    return any(process.job == number for gpu in survey.gpus for process in gpu.processes)


def _visibility(machine: Machine, number: int) -> Finding:
    if _is_on_gpu(_survey(machine), number):
        return Finding("processes", OK, "the driver lists the job's process, and gpurun knows it for the job's")
    message = "the driver does not list the job's process by a pid that is known here, so use is judged by memory alone"
    return Finding("processes", WARNING, message, "That is usual in containers and WSL2. Leases work all the same.")


def _release(machine: Machine, number: int) -> Finding:
    took = _soon(machine, lambda survey: number not in survey.tickets)
    if took is None:
        return Finding("release", PROBLEM, f"job {number} still has its GPU {_PATIENCE:.0f}s after SIGKILL", _REPORT)
    return Finding("release", OK, f"the GPU was free within {took:.2f}s of SIGKILL")


def _order(machine: Machine, options: Sequence[str]) -> Finding:
    """With no mask, CUDA only lists the GPUs here, and puts nothing on them."""
    with _job(_through_gpurun(*options, env=["-u", "CUDA_VISIBLE_DEVICES"])) as (_, answer):
        survey = _survey(machine)
    ticket, seen = survey.tickets[answer["job"]], _named(answer["seen"], survey)
    expected = devices.labels(gpu for gpu in survey.gpus if gpu.uuid in ticket.gpus or not ticket.renumbered)
    if seen == expected:
        inside = ", and behind the fence it has only the job's" * ticket.renumbered
        return Finding("order", OK, f"CUDA counts the GPUs as nvidia-smi does{inside}: {seen}")
    if ticket.by_uuid:
        return Finding("order", OK, f"CUDA counts the GPUs as {seen}, and jobs rightly get UUIDs here")
    cure = f'Set ids = "uuid" under [defaults]. {_REPORT}'
    return Finding("order", PROBLEM, f"CUDA counts the GPUs as {seen}, where gpurun expects {expected}", cure)


def _guard(machine: Machine, uuid: str) -> Finding:
    if machine.config.guard.action != "lease":
        return Finding("guard", OK, f"not tried, as it is set to {machine.config.guard.action}")
    try:
        library = str(guard_files.build())
    except GpurunError as error:
        return failure("guard", error)._replace(level=WARNING)
    settings = {_GUARD: library, "GPURUN_DEVICES": uuid, "GPURUN_NAME": "self-test"}
    with _job(interpreter.calling(__name__, "probe"), **settings) as (_, answer):
        if not answer["job"]:
            return Finding(
                "guard", PROBLEM, "CUDA did not call it, so a program without the prefix takes no lease", _REPORT
            )
        return _masked("guard", answer, _survey(machine))
