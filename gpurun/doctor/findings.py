"""What `gpuctl doctor` reports."""

from typing import NamedTuple

from gpurun.errors import GpurunError

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    check: str
    level: str
    message: str
    fix: str | None = None

    def to_json(self) -> dict[str, str | None]:
        """The key `cure` is a released name."""
        return {"check": self.check, "level": self.level, "message": self.message, "cure": self.fix}


def failure(check: str, error: GpurunError) -> Finding:
    message, _, fix = str(error).partition("\n")
    if not fix or ("gpuctl doctor" in fix and "--self-test" not in fix):
        fix = "Correct it, and run gpuctl doctor again."
    return Finding(check, PROBLEM, message, fix)
