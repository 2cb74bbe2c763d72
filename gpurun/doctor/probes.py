"""Running the programs of `gpurun.driver.probe_programs`, and reading their answers."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gpurun.driver import probe_programs
from gpurun.driver.probe_programs import TIME_LIMIT
from gpurun.driver.variables import GUARD_VARIABLE, MASK
from gpurun.errors import GpurunError, Unavailable
from gpurun.host import interpreter, system

Answer = dict[str, Any]
PLEASE_REPORT = "Please report it, with the file from: gpuctl doctor --report FILE"
_NOTICE_INTERVAL = 20.0


class Probe(NamedTuple):
    """A probe program that has answered and is still running."""

    process: subprocess.Popen[bytes]
    answer: Answer


class ProbeFailed(GpurunError):
    """A probe that gave no usable answer.

    The first line of the message is gpurun's own. Any other lines quote the job, and may name users.
    """


class NoFreeGpu(ProbeFailed):
    """A probe that asked for a lease, and did not get one."""


@contextmanager
def running(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Probe]:
    """Start a probe with these extra environment variables, and wait for its answer. It exits when the block ends."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env={**os.environ, **variables}, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        yield Probe(process, _next_answer(process))


def ask_again(probe: Probe) -> Answer:
    """The second answer of a probe that has one."""
    assert probe.process.stdin
    with suppress(BrokenPipeError):  # It has ended, which is reported next.
        os.write(probe.process.stdin.fileno(), b"\n")
    return _next_answer(probe.process)


def _next_answer(process: subprocess.Popen[bytes]) -> Answer:
    line, error_lines = _read_answer(process)
    if not line.startswith(b"{"):
        process.communicate()
        raise _failure(process.returncode, error_lines)
    answer: Answer = json.loads(line)
    if "error" in answer:
        raise ProbeFailed(answer["error"])
    return answer


def _read_answer(process: subprocess.Popen[bytes]) -> tuple[bytes, list[str]]:
    """The probe's first line of output, which is empty if it gives none, and the lines of its stderr so far.

    Meanwhile, this tells the user why the probe is taking long.
    """
    assert process.stdout and process.stderr
    stdout, stderr = process.stdout.fileno(), process.stderr.fileno()
    began = system.now()
    open_pipes = [stdout, stderr]
    error_lines: list[str] = []
    while open_pipes:
        readable = system.ready(open_pipes, _NOTICE_INTERVAL)
        if not readable:
            _say(f"the test job has not answered for {system.now() - began:.0f}s. Ctrl-C ends the test.")
        if stderr in readable:
            data = os.read(stderr, 1 << 16)
            error_lines += _relay_wait_notices(data)
            if not data:
                open_pipes.remove(stderr)
        if stdout in readable:
            if line := process.stdout.readline():
                return line, error_lines
            open_pipes.remove(stdout)
    return b"", error_lines


def _relay_wait_notices(stderr: bytes) -> list[str]:
    """Show the user the lines that say that the probe is waiting in the queue, and return the other lines."""
    others = []
    for line in stderr.decode(errors="replace").splitlines():
        text = line.removeprefix("gpurun: ")
        if "waiting" in text:
            _say(text)
        else:
            others.append(text)
    return others


def _failure(status: int, error_lines: list[str]) -> ProbeFailed:
    cause = error_lines[0] if error_lines else ""
    if status == Unavailable.status:
        advice = "To wait for one: GPURUN_WAIT=1 gpuctl doctor --self-test"
        return NoFreeGpu(f"no GPU is free for the test job.\n{cause} {advice}")
    if status == -signal.SIGALRM:
        return ProbeFailed(f"the test job could not start CUDA within {TIME_LIMIT}s.")
    return ProbeFailed(f"the test job ended with status {status}.\n{cause}")


def through_gpurun(program: Callable[[], None], *options: str, with_mask: bool = True) -> list[str]:
    """The command line that runs a probe as a job, with the guard off."""
    env = ["env", "-u", GUARD_VARIABLE, *([] if with_mask else ["-u", MASK])]
    return [*interpreter.calling("gpurun.cli.entry", "gpurun"), *options, *env, *probe_programs.command(program)]


def _say(text: str) -> None:
    print(f"gpuctl: {text}", file=sys.stderr, flush=True)
