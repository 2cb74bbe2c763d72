"""The sentences about a job that has ended, which `gpuctl show`, `gpuctl why` and messages share."""

import shlex

from gpurun.model.ticket import DEPENDENCY
from gpurun.report.documents import Details, FailedLine


def next_steps(details: Details) -> list[str]:
    """Why the job has failed, and how to run it again."""
    lines, result = list(details["advice"]), details["result"]
    sweep = result["sweep"] if result else None
    if details["retried_as"]:
        lines.append(f"{'Its sweep' if sweep else 'It'} has since been retried as job {details['retried_as']}.")
    elif details["retry"] and (sweep or details["lines"]):
        lines.append(f"To run the lines again that did not succeed: {details['retry']}")
    elif details["retry"]:
        lines.append(f"To run it again: {details['retry']}")
    elif details["suggested_options"]:
        lines.append(f"Next time, try: {' '.join(details['suggested_options'])}")
    return lines


def retry_command(job_id: int, details: Details) -> str | None:
    """None for a job whose dependency has failed, since it is that job that must be retried."""
    if details["result"] and details["result"]["cause"] == DEPENDENCY:
        return None
    return shlex.join(["gpuctl", "retry", str(job_id), *details["suggested_options"]])


def failed_line(line: FailedLine) -> str:
    """For example: `Line 7 (job 48): exit 1 (out of GPU memory)`."""
    return f"Line {line['line']} (job {line['id']}): {line['outcome'].removeprefix('ended by gpurun: ')}"
