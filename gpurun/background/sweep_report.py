"""What a sweep says about its progress and its end."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from gpurun.background import conditions, job_logs, lines
from gpurun.background.lines import Line, Template
from gpurun.background.sweep_lines import SweepLines
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.model.ticket import EXITED, Progress
from gpurun.spool.rows import Row
from gpurun.spool.transitions import Result
from gpurun.state import outcomes
from gpurun.text import counted, printable, shorten

_MAX_FAILURES_SHOWN = 10
_BAR_WIDTH = 20
_TAIL_SIZE = 4096


def totals(counts: Progress) -> str:
    return f"{counts.done} of {counted(counts.total, 'line')} done, {counts.failed} failed"


def bar(counts: Progress, activity: str) -> str:
    done = _BAR_WIDTH * counts.done // counts.total
    failed = math.ceil(_BAR_WIDTH * counts.failed / counts.total)  # Rounded up, so that even one failure shows.
    drawn = ("#" * done + "x" * failed).ljust(_BAR_WIDTH, ".")[:_BAR_WIDTH]
    return f"[{drawn}] {counts.done}/{counts.total} done, {counts.failed} failed, {activity}"


def time_left(counts: Progress, average: float, elapsed: Sequence[float]) -> float:
    """An estimate of the seconds until the end. `elapsed` has the time so far of each running line.

    It is 0 if there is no estimate, because the last lines have all run for longer than the average.
    """
    remaining = [max(average - seconds, 0) for seconds in elapsed]
    evenly_spread = (sum(remaining) + counts.left * average) / len(elapsed)
    return max(evenly_spread, average if counts.left else max(remaining))


def failure(result: Result) -> str:
    """For example: `exit 1`, `exit 1, out of GPU memory` or `time limit`."""
    if result.cause != EXITED:
        return result.cause.replace("-", " ")
    return ", ".join(filter(None, (outcomes.status_words(result.status), result.detail)))


def failed(counts: Progress) -> Result:
    """The result of a sweep that has no more lines to run, and has some that failed."""
    return Result(EXITED, 1, totals(counts))


def all_failing(count: int, labels: Sequence[str], log_path: str, how_to_stop: str) -> str:
    """The warning that the first lines have all failed at once."""
    last_line = ""
    with suppress(OSError), open(log_path, "rb") as file:
        last_line = system.tail(file.fileno(), _TAIL_SIZE).strip().rpartition("\n")[2]
    where = f", on GPU {' and '.join(labels)}" if any(labels) else ""
    text = [f"*** WARNING: the first {count} lines have all failed at once{where}. ***"]
    text.append("  The command itself is probably wrong, as with an import error.")
    if last_line:
        text.append(f"  The last one ended with: {shorten(printable(last_line), 200)}")
    text.append(f"  To stop the rest: {how_to_stop}")
    return "\n".join(text)


def ending(sweep: Row, counts: Progress, source: SweepLines, retype: Callable[..., str] | None) -> Callable[[], str]:
    """A function that saves the lines which have not succeeded, and returns the report on them."""
    not_run = f", {counts.left} not run" if counts.left else ""
    report = [f"{totals(counts)}{not_run}."]
    for line, row in source.failed(_MAX_FAILURES_SHOWN):
        text = shorten(printable(lines.label(line, source.template)), 100)
        report.append(f"  line {line.number} ({failure(conditions.result_in(row))}): {text}")
    if counts.failed > _MAX_FAILURES_SHOWN:
        report.append(f"  and {counts.failed - _MAX_FAILURES_SHOWN} more")
    folder, unfinished = sweep.handling.folder, source.unfinished()
    report.append(f"Each line's log is in {printable(folder)}")
    if counts.failed:
        report.append(f"For the causes, and what to change: gpuctl show {sweep.id}")
    if sweep.stored:
        report.append(f"To retry the sweep in the background, with the same options: gpuctl retry {sweep.id}")

    def finish() -> str:
        path = _save(unfinished(), source.template, folder)
        if path and retype:
            return "\n".join([*report, f"To run what did not succeed: {retype('--each-line', path)}"])
        return "\n".join([*report, f"Those lines are in {printable(path)}"] if path else report)

    return finish


def _save(unfinished: Iterable[Line], template: Template, folder: str) -> str | None:
    """Write a sweep file with these lines, and return its path. None if that is not possible."""
    path, contents = os.path.join(folder, "failed.txt"), lines.as_file(unfinished, template)
    if contents is None:
        return None
    try:
        with open(job_logs.open_log(path), "wb") as file:
            file.truncate(0)
            file.writelines(contents)
    except (GpurunError, OSError):  # The spool has the same lines.
        return None
    return path
