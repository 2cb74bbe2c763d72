"""The lines of `gpuctl show`, which `gpuctl top` also shows."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rich.text import Text

from gpurun.cli.views import names, why
from gpurun.cli.views.parts import busy, cell, duration, local_time, log_line, percent, size
from gpurun.report import summaries
from gpurun.report.documents import Details, HistoryRow, Lines, Why, seconds_waited
from gpurun.text import gpu_range

_LABEL_WIDTH = 11
_MAX_FAILED_LINES = 20
_MAX_RUNS = 10
_MAX_PIDS = 16
_Field = tuple[str, object]


def lines(details: Details, width: int) -> list[Text]:
    """Long lines are left for the terminal to wrap, so that commands and paths can be copied."""
    status, result = details["status"], details["result"]
    job = status or result
    assert job is not None
    fields: list[_Field] = [
        ("User", job["user"]),
        ("Name", job["name"] if job["name"] != job["command"] else None),
        ("Command", details["command"]),
        ("Directory", details["directory"]),
        ("Options", shlex.join(details["options"])),
        ("Lines", _counts(details["lines"], has_ended=result is not None) if details["lines"] else None),
        ("GPUs", gpu_range(job["labels"]) if job["labels"] else None),
        ("Processes", _pids(details["pids"])),
        *(_live_fields(status, details["time"]) if status else ()),
        *(_ended_fields(result) if result else ()),
        *_attempts(details),
        ("Log", details["log"]),
    ]
    blocks = [
        [cell(details["summary"], "bold"), *(_field(label, value) for label, value in fields if value)],
        list(map(cell, why.live(status))) if status and status["state"] in ("waiting", "held", "suspended") else [],
        _failed_lines(details, width) or _log_tail(details),
        list(map(cell, summaries.next_steps(details))),
    ]
    return [line for block in blocks if block for line in (Text(), *block)][1:]


def _field(label: str, value: object) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "dim"), cell(value))


def _counts(counts: Lines, *, has_ended: bool) -> str:
    text = f"{counts['total']}: {counts['done']} done, {counts['failed']} failed"
    if has_ended:
        return f"{text}, {counts['left']} not run" if counts["left"] else text
    return f"{text}, {counts['running']} running, {counts['left']} waiting"


def _pids(pids: Sequence[int]) -> str:
    more = f" and {len(pids) - _MAX_PIDS} more" if len(pids) > _MAX_PIDS else ""
    return " ".join(map(str, pids[:_MAX_PIDS])) + more


def _live_fields(job: Why, now: float) -> Iterator[_Field]:
    started = job["started"]
    if job["submitted"] is not None:
        yield "Submitted", local_time(job["submitted"])
    if started is None:
        return
    earlier = job["ran_before"] or 0
    waited = duration(max(seconds_waited(job, started) - earlier, 0))
    yield "Resumed" if earlier else "Started", f"{local_time(started)}, after waiting {waited}"
    limit = "" if job["ends"] is None else f", and its time limit is at {local_time(job['ends'])}"
    yield "Running", f"for {duration(earlier + max(now - started, 0))}{limit}"
    if job["labels"]:
        booked = "" if job["memory_booked"] is None else f", of {size(job['memory_booked'])} booked"
        yield "Memory", size(job["memory_used"]) + booked
        yield (
            "Load now",
            _for_each_gpu(job["labels"], ["?" if each is None else percent(each) for each in job["utilization"]]),
        )
        yield "Busy", _busy(job)
    if not job["lines"]:
        yield "Note", job["reason"]


def _ended_fields(job: HistoryRow) -> Iterator[_Field]:
    yield "Submitted", local_time(job["submitted"])
    if job["started"] is None:
        yield "Ended", local_time(job["ended"])
        return
    earlier = job["ran_before"]
    if job["labels"] or not earlier:  # Otherwise it has ended while it was suspended.
        yield (
            "Resumed" if earlier else "Started",
            f"{local_time(job['started'])}, after waiting {duration(job['waited'])}",
        )
    yield "Ended", f"{local_time(job['ended'])}, after running {duration(earlier + (job['ran'] or 0))}"
    if job["labels"]:
        yield "Memory", f"{size(job['peak_memory'])} at most, in its samples" if job["peak_memory"] else None
        yield "Busy", _busy(job)


def _busy(job: Why | HistoryRow) -> str:
    overall = "unknown" if job["busy"] is None else f"{busy(job['busy'])} of its GPU time"
    if len(job["labels"]) == 1:
        return overall
    return f"{overall} ({_for_each_gpu(job['labels'], list(map(busy, job['gpu_busy'])))})"


def _for_each_gpu(labels: Sequence[str], values: Sequence[str]) -> str:
    """For example: `100% on GPU 0, 0% on GPU 1-7`."""
    labels_by_value: dict[str, list[str]] = {}
    for label, value in zip(labels, values, strict=False):
        labels_by_value.setdefault(value, []).append(label)
    return ", ".join(f"{value} on GPU {gpu_range(each)}" for value, each in labels_by_value.items())


def _attempts(details: Details) -> Iterator[_Field]:
    runs = details["runs"]
    if not any(run["requeued"] for run in runs):
        return
    numbers = accumulate(not run["ran_before"] for run in runs)  # A resumed job goes on with the same attempt.
    for number, run in list(zip(map(int, numbers), runs, strict=True))[-_MAX_RUNS:]:
        where = f" on GPU {gpu_range(run['labels'])}" if run["labels"] else ""
        label = "Resumed" if run["ran_before"] else f"Attempt {number}"
        yield label, f"{local_time(run['started'] or 0)}, {duration(run['ran'])}{where}: {run['outcome']}"


def _failed_lines(details: Details, width: int) -> list[Text]:
    shown = details["failed_lines"][:_MAX_FAILED_LINES]
    if not shown or details["lines"] is None:
        return []
    commands = names.shortened((line["command"] for line in shown), width - 2)
    block = []
    for line in shown:
        block += [cell(summaries.failed_line(line), "yellow"), Text(f"  {commands[line['command']]}")]
        block += [cell(f"  {sentence}") for sentence in line["advice"]]
    if more := details["lines"]["failed"] - len(shown):
        block.append(cell(f"and {more} more. To list all: gpuctl history --failed --sweep {details['id']}"))
    return [*block, cell(f"For the end of a line's log: gpuctl show {shown[0]['id']}", "dim")]


def _log_tail(details: Details) -> list[Text]:
    if not details["log_tail"]:
        return []
    return [cell("The log ends with:", "dim"), *(Text(f"  {log_line(line)}") for line in details["log_tail"])]
