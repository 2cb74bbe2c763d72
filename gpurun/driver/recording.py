"""Reading the driver once, in a process of its own and without the ledger, and recording every answer."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from gpurun import codec
from gpurun.driver import cuda
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR, SLOW, SLOW_NOTICE
from gpurun.errors import DriverError
from gpurun.host import interpreter
from gpurun.model.gpu import Reading

# The keys are "call", "gpu" and "arguments", and either "answer" or "error" unless the call never returned.
Call = dict[str, Any]
_RECORDED_FIELDS = (
    *("pid", "usedGpuMemory", "total", "reserved", "free", "used", "gpu", "state", "status"),
    *("smUtil", "memUtil", "encUtil", "decUtil"),
)


class Recording(NamedTuple):
    """The calls that one reading of the driver made, and its result."""

    calls: list[Call]
    crashed: bool
    reading: Reading | None
    nvml_starts_cuda: bool | None


def record(timeout: float) -> Recording:
    """Read the driver in a child process, and return all that it asked. `timeout` is the policy's `driver_timeout`."""
    lines, crashed = _run_child(timeout)
    calls: dict[str, Call] = {}
    reading = nvml_starts_cuda = None
    for line in lines:
        if "call" in line:
            # Each call is printed before it is made and again with its result, which replaces the first line.
            calls[json.dumps([line["call"], line["gpu"], line["arguments"]])] = line
        elif "reading" in line:
            reading = codec.build(Reading, line["reading"])
            nvml_starts_cuda = line.get("nvml_starts_cuda")
    return Recording(sorted(calls.values(), key=_gpu_order), crashed, reading, nvml_starts_cuda)


def _run_child(timeout: float) -> tuple[list[dict[str, Any]], bool]:
    """The complete lines of JSON that the child printed, and whether it crashed."""
    with tempfile.TemporaryFile() as output:
        words = [*interpreter.calling(__name__, "read_and_print"), str(timeout)]
        child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output)
        if not _ends_within(child, SLOW):
            print(f"gpuctl: {SLOW_NOTICE}", file=sys.stderr)
            if not _ends_within(child, timeout * MAX_ANSWER_FACTOR):
                child.kill()  # It is not waited for: in a hung driver it may never die.
        output.seek(0)
        lines = [json.loads(line) for line in output if line.endswith(b"\n")]
    return lines, bool(child.returncode)


def _ends_within(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _gpu_order(call: Call) -> tuple[list[int], list[Any]]:
    """A key that sorts calls by GPU. Threads read the GPUs in parallel, so the original order differs between runs."""
    if call["gpu"] is None:
        return [], call["arguments"]
    return [int(part) for part in call["gpu"].split(":")], []


def read_and_print() -> None:
    """The child's entry point. It prints each call as it goes, so that a hang or a crash loses nothing."""
    from gpurun.driver import nvml
    from gpurun.driver.query import Driver

    def observe(name: str, arguments: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        gpu = None
        if arguments and isinstance(arguments[0], nvml.Device):
            gpu, arguments = arguments[0].label, arguments[1:]
        values = [argument.label if isinstance(argument, nvml.Device) else argument for argument in arguments]
        line = {"call": name, "gpu": gpu, "arguments": values}
        _print_line(line)
        try:
            answer = call()
        except nvml.Error as error:
            _print_line(line | {"error": error.value})
            raise
        except UnicodeDecodeError:
            _print_line(line | {"error": nvml.UNKNOWN})
            raise
        _print_line(line | {"answer": "handle" if "Handle" in name else _as_json(answer)})
        return answer

    nvml.observer = observe
    try:
        reading = Driver().read(float(sys.argv[1]), None, detailed=True)
    except DriverError:
        return  # The calls show what went wrong.
    _print_line({"reading": codec.plain(reading), "nvml_starts_cuda": cuda.visible_uuids() is not None})


def _print_line(line: dict[str, Any]) -> None:
    os.write(1, json.dumps(line).encode() + b"\n")  # One write, so that threads do not mix their lines.


def _as_json(answer: Any) -> Any:
    """The answer in a form that JSON can hold. Of a structure, only the fields that gpurun reads are kept."""
    if answer is None or isinstance(answer, int | str):
        return answer
    if isinstance(answer, list | tuple | ctypes.Array):
        return [_as_json(item) for item in answer]
    return {name: getattr(answer, name) for name in _RECORDED_FIELDS if hasattr(answer, name)}
