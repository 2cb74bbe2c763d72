"""What `gpuctl doctor` reports."""

from typing import NamedTuple

from gpurun.errors import GpurunError

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    """The result of one check, and what to do about it."""

    check: str  # Scripts read this name from `--json`, so it must not change.
    level: str
    message: str
    fix: str | None = None

    def to_json(self) -> dict[str, str | None]:
        """The finding as `--json` prints it. Scripts rely on the key `cure`, so it keeps that name."""
        return {"check": self.check, "level": self.level, "message": self.message, "cure": self.fix}


def failure(check: str, error: GpurunError) -> Finding:
    """An error as a problem: its first line is the message, and the rest is the fix."""
    message, _, fix = str(error).partition("\n")
    # Many errors advise running gpuctl doctor, which is of no use to someone who has just run it.
    advises_plain_doctor = "gpuctl doctor" in fix and "--self-test" not in fix and "--log" not in fix
    if not fix or advises_plain_doctor:
        fix = "Correct it, and run gpuctl doctor again."
    return Finding(check, PROBLEM, message, fix)
