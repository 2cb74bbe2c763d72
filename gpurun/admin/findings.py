"""What `gpuctl doctor` reports."""

from typing import NamedTuple

from gpurun.errors import GpurunError

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    check: str
    level: str
    message: str
    cure: str | None = None


def failure(check: str, error: GpurunError) -> Finding:
    message, _, cure = str(error).partition("\n")
    if not cure or ("gpuctl doctor" in cure and "--self-test" not in cure):
        cure = "Correct it, and run gpuctl doctor again."
    return Finding(check, PROBLEM, message, cure)
