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

Call = dict[str, Any]  # "call", "gpu" and "arguments", with "answer" or "error". One that never returned has neither.
_FIELDS = ("pid", "usedGpuMemory", "total", "reserved", "free", "used", "gpu", "state", "status")


class Recording(NamedTuple):
    """What one reading of the driver asked, and what came of it."""

    calls: list[Call]
    crashed: bool
    reading: Reading | None
    nvml_starts_cuda: bool | None


def record(timeout: float) -> Recording:
    """`timeout` is the policy's `driver_timeout`."""
    with tempfile.TemporaryFile() as output:
        words = [*interpreter.calling(__name__, "read_and_print"), str(timeout)]
        child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output)
        if not _ends_within(child, SLOW):
            print(f"gpuctl: {SLOW_NOTICE}", file=sys.stderr)
            if not _ends_within(child, timeout * MAX_ANSWER_FACTOR):
                child.kill()  # It is not waited for: in a hung driver it may never die.
        output.seek(0)
        lines = [json.loads(line) for line in output if line.endswith(b"\n")]
    # Each call is printed before it is made and again with its result, which replaces the first line.
    calls = {json.dumps([line["call"], line["gpu"], line["arguments"]]): line for line in lines if "call" in line}
    result: dict[str, Any] = next((line for line in lines if "reading" in line), {})
    reading = codec.build(Reading, result["reading"]) if result else None
    return Recording(
        sorted(calls.values(), key=_gpu_order), bool(child.returncode), reading, result.get("nvml_starts_cuda")
    )


def _ends_within(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _gpu_order(call: Call) -> tuple[list[int], list[Any]]:
    """Threads read the GPUs side by side, so the order in which calls were made differs from run to run."""
    if call["gpu"] is None:
        return [], call["arguments"]
    return [int(part) for part in call["gpu"].split(":")], []


def read_and_print() -> None:
    """The child. It prints as it goes, so that a hang or a crash loses nothing."""
    from gpurun.driver import nvml
    from gpurun.driver.query import Driver

    def observe(name: str, arguments: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        plain = [each.label if isinstance(each, nvml.Device) else each for each in arguments]
        gpu = plain.pop(0) if arguments and isinstance(arguments[0], nvml.Device) else None
        line = {"call": name, "gpu": gpu, "arguments": plain}
        _print(line)
        try:
            answer = call()
        except nvml.Error as error:
            _print(line | {"error": error.value})
            raise
        except UnicodeDecodeError:
            _print(line | {"error": nvml.UNKNOWN})
            raise
        _print(line | {"answer": "handle" if "Handle" in name else _plain(answer)})
        return answer

    nvml.observer = observe
    try:
        reading = Driver().read(float(sys.argv[1]), None, detailed=True)
    except DriverError:
        return  # The calls show what went wrong.
    _print({"reading": codec.plain(reading), "nvml_starts_cuda": cuda.visible() is not None})


def _print(line: dict[str, Any]) -> None:
    os.write(1, json.dumps(line).encode() + b"\n")  # One write, so that threads do not mix their lines.


def _plain(answer: Any) -> Any:
    """The answer as JSON can hold it. Of a structure, only the fields that gpurun reads are kept."""
    if answer is None or isinstance(answer, int | str):
        return answer
    if isinstance(answer, list | tuple | ctypes.Array):
        return [_plain(each) for each in answer]
    return {name: getattr(answer, name) for name in _FIELDS if hasattr(answer, name)}
