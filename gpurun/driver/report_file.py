"""The file that `gpuctl doctor --report` writes and `gpuctl sandbox --from` reads."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from gpurun import __version__, codec, paths
from gpurun.driver.recording import Recording
from gpurun.errors import UsageError
from gpurun.text import decoded, printable

VERSION = 1
_SIZE_LIMIT = 8 << 20


def write(path: str, recording: Recording, self_test: Sequence[Mapping[str, str]]) -> None:
    bindings = None
    with suppress(metadata.PackageNotFoundError):  # Root's copy has no package metadata.
        bindings = metadata.version("nvidia-ml-py")
    values = {
        "version": VERSION,
        "gpurun": __version__,
        "python": platform.python_version(),
        "nvidia-ml-py": bindings,
        "kernel": f"{os.uname().release} {os.uname().machine}",
        "enforced": paths.is_enforced(),
        "crashed": recording.crashed,
        "nvml_starts_cuda": recording.nvml_starts_cuda,
    }
    lists = {
        "self_test": self_test,
        "calls": recording.calls,
    }
    members = [f'"{name}": {json.dumps(value)}' for name, value in values.items()]
    for name, items in lists.items():  # One item on each line, so that people can read and compare reports.
        members.append(f'"{name}": [' + ",".join(f"\n  {json.dumps(item)}" for item in items) + "\n ]")
    try:
        with open(path, "w") as file:
            file.write("{\n " + ",\n ".join(members) + "\n}\n")
    except OSError as error:
        raise UsageError(f"cannot write {printable(path)}: {error.strerror}.\nName another file.") from None


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_SIZE_LIMIT + 1)
    except OSError as error:
        raise invalid(path, error.strerror or "it cannot be read") from None
    if len(data) > _SIZE_LIMIT:
        raise invalid(path, f"it is larger than the limit of {_SIZE_LIMIT >> 20} MiB")
    try:
        report = codec.parse(decoded(data, errors="strict").encode())
    except ValueError as error:
        raise invalid(path, f"it is not a JSON object ({error})") from None
    if not isinstance(report.get("calls"), list):
        raise invalid(path, "it has no list of calls")
    if report.get("version") != VERSION:
        raise invalid(path, f"this gpurun reads only version {VERSION} of the format")
    return report


def invalid(path: str, reason: str) -> UsageError:
    return UsageError(f"cannot replay {printable(path)}: {reason}.\nTo write a report: gpuctl doctor --report FILE")
