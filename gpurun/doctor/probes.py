"""The small CUDA programs that `gpuctl doctor` runs, and running them."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gpurun.driver import cuda
from gpurun.errors import DriverError, GpurunError, Unavailable
from gpurun.host import interpreter, system
from gpurun.host.system import ready
from gpurun.install import guard_files

Answer = dict[str, Any]
_TIME_LIMIT = 180
_NOTICE_EVERY = 20.0


class ProbeFailed(GpurunError):
    """The first line is in gpurun's own words. Any others quote the job, and may name users."""


class NoFreeGpu(ProbeFailed):
    """The probe asked for a lease, and did not get one."""


def cuda_probe() -> None:
    """Say what CUDA shows. Inside a lease, hold a context there until stdin closes."""
    signal.alarm(_TIME_LIMIT)
    try:
        cuda.start()
        if "GPURUN_JOB" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
            cuda.occupy()
    except DriverError as error:
        _answer({"error": str(error)})
        return
    _answer({"seen": cuda.visible_uuids(), "job": _job(), "mask": os.environ.get("CUDA_VISIBLE_DEVICES")})


def nvml_probe() -> None:
    """Use NVML as a monitor would, with the guard on, and say what that led to."""
    signal.alarm(_TIME_LIMIT)
    _use_nvml()
    with open("/proc/self/maps", "rb") as maps:
        guard_called = os.fsencode(guard_files.LIBRARY) in maps.read()
    _answer({"guard_called": guard_called, "cuda_started": cuda.visible_uuids() is not None, "job": _job()})


def nvml_then_cuda_probe() -> None:
    signal.alarm(_TIME_LIMIT)
    _use_nvml()
    cuda_probe()


def _use_nvml() -> None:
    from gpurun.driver import nvml

    nvml.try_call("nvmlInit")  # Not nvml.init, which turns the guard off.
    nvml.try_call("nvmlSystemGetCudaDriverVersion")


def _job() -> int:
    return int(os.environ.get("GPURUN_JOB", 0))


def _answer(answer: Answer) -> None:
    signal.alarm(0)
    print(json.dumps(answer), flush=True)
    os.read(0, 1)


def command(function: str) -> list[str]:
    """The command line that runs one of the probes above."""
    return interpreter.calling(__name__, function)


@contextmanager
def running(words: Sequence[str], settings: Mapping[str, str]) -> Iterator[tuple["subprocess.Popen[bytes]", Answer]]:
    """Start a probe, and give its process and its answer. It ends with the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen(words, env={**os.environ, **settings}, stdin=pipe, stdout=pipe, stderr=pipe) as job:
        line, complaints = _first_line(job)
        if not line.startswith(b"{"):
            job.communicate()
            raise _failure(job.returncode, complaints)
        answer = json.loads(line)
        if "error" in answer:
            raise ProbeFailed(answer["error"])
        yield job, answer


def _first_line(job: "subprocess.Popen[bytes]") -> tuple[bytes, list[str]]:
    """Its answer, if it gives one, and its stderr. Whatever it waits for in the meantime, the user is told."""
    assert job.stdout and job.stderr
    output, errors, began = job.stdout.fileno(), job.stderr.fileno(), system.now()
    watched, complaints = [output, errors], []
    while watched:
        readable = ready(watched, _NOTICE_EVERY)
        if not readable:
            _say(f"the test job has not answered for {system.now() - began:.0f}s. Ctrl-C ends the test.")
        if errors in readable:
            data = os.read(errors, 1 << 16)
            for line in data.decode(errors="replace").splitlines():
                if "waiting" in line:
                    _say(line.removeprefix("gpurun: "))
                else:
                    complaints.append(line.removeprefix("gpurun: "))
            if not data:
                watched.remove(errors)
        if output in readable:
            if line_read := job.stdout.readline():
                return line_read, complaints
            watched.remove(output)
    return b"", complaints


def _failure(status: int, complaints: list[str]) -> ProbeFailed:
    cause = "".join(complaints[:1])
    if status == Unavailable.status:
        return NoFreeGpu(f"no GPU is free for it.\n{cause} To wait for one: GPURUN_WAIT=1 gpuctl doctor --self-test")
    if status == -signal.SIGALRM:
        return ProbeFailed(f"the test job did not get through CUDA's start in {_TIME_LIMIT}s.")
    return ProbeFailed(f"the test job ended with status {status}.\n{cause}")


def _say(text: str) -> None:
    print(f"gpuctl: {text}", file=sys.stderr, flush=True)
