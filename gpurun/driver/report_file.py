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
_MAX_SIZE = 8 << 20


def write(path: str, recording: Recording, self_test: Sequence[Mapping[str, str]]) -> None:
    """Save the driver's recorded answers and the self-test's results, with the versions of the software."""
    bindings_version = None
    with suppress(metadata.PackageNotFoundError):  # Root's copy has no package metadata.
        bindings_version = metadata.version("nvidia-ml-py")
    values = {
        "version": VERSION,
        "gpurun": __version__,
        "python": platform.python_version(),
        "nvidia-ml-py": bindings_version,
        "kernel": f"{os.uname().release} {os.uname().machine}",
        "enforced": paths.is_enforced(),
        "crashed": recording.crashed,
        "nvml_starts_cuda": recording.nvml_starts_cuda,
    }
    members = [f'"{name}": {json.dumps(value)}' for name, value in values.items()]
    members.append(f'"self_test": {_json_list(self_test)}')
    members.append(f'"calls": {_json_list(recording.calls)}')
    try:
        with open(path, "w") as file:
            file.write("{\n " + ",\n ".join(members) + "\n}\n")
    except OSError as error:
        raise UsageError(f"cannot write {printable(path)}: {error.strerror}.\nName another file.") from None


def _json_list(items: Sequence[object]) -> str:
    """A JSON list with one item on each line, so that people can read and compare reports."""
    return "[" + ",".join(f"\n  {json.dumps(item)}" for item in items) + "\n ]"


def read(path: str) -> dict[str, Any]:
    """The contents of a report. The caller checks the individual calls."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise invalid(path, error.strerror or "it cannot be read") from None
    if len(data) > _MAX_SIZE:
        raise invalid(path, f"it is larger than the limit of {_MAX_SIZE >> 20} MiB")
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
    """The error for a report that cannot be used."""
    return UsageError(f"cannot replay {printable(path)}: {reason}.\nTo write a report: gpuctl doctor --report FILE")
