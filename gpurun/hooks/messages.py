"""The texts that --notify sends. They have only what every user of the machine can see, and never a job's output."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpurun.model.ticket import CANCELLED, Record
from gpurun.report import summaries
from gpurun.report.documents import Details
from gpurun.text import gpu_range, printable, shorten
from gpurun.units import format_duration

_MAX_FAILED_LINES = 10
_MAX_NAME_LENGTH = 200
# Even in plain text, chat services would take these for a link, or notify a person or a whole channel.
_CHAT_MARKUP = r"@(?=\w)|<(?=[@!#]|\w+:)"


class Message(NamedTuple):
    """`kind` is one of Apprise's types: info, success, warning or failure. The title has none of the user's text."""

    title: str
    body: str
    kind: str


def started(subject: str, name: str, labels: Sequence[str]) -> Message:
    """`subject` is a text such as `job 41`."""
    where = f" on GPU {gpu_range(list(labels))}" if labels else ""
    return _message(f"{subject} has started", name, [f"{subject.capitalize()} has started{where}."], "info")


def ended(record: Record, details: Details) -> Message:
    subject = f"{'sweep' if details['lines'] else 'job'} {record.id}"
    lines = [details["summary"]]
    if record.started is not None:
        where = f" on GPU {gpu_range(list(record.labels))}" if record.labels else ""
        lines.append(f"It ran for {format_duration(record.ran_before + record.ended - record.started)}{where}.")
    for line in details["failed_lines"][:_MAX_FAILED_LINES]:
        lines += [summaries.failed_line(line), *(f"  {sentence}" for sentence in line["advice"])]
    if details["lines"] and (more := details["lines"]["failed"] - _MAX_FAILED_LINES) > 0:
        lines.append(f"and {more} more")
    lines += [*summaries.next_steps(details), f"For the details: gpuctl show {record.id}"]
    if not record.failed:
        verb, kind = ("succeeded", "success") if record.succeeded else ("ended", "info")
        return _message(f"{subject} has {verb}", record.name or record.command, lines, kind)
    verb = "was cancelled" if record.cause == CANCELLED else "has failed"
    return _message(f"{subject} {verb}", record.name or record.command, lines, "failure")


def held(job_id: int, name: str, why: str) -> Message:
    lines = [
        f"Sweep {job_id} has stopped, because {why}.",
        f"For the details: gpuctl show {job_id}",
        f"To go on with the rest: gpuctl release {job_id}",
    ]
    return _message(f"sweep {job_id} is held", name, lines, "warning")


def idle(job_id: int, name: str, warning: str) -> Message:
    return _message(f"job {job_id} leaves GPUs idle", name, [warning[:1].upper() + warning[1:]], "warning")


def _message(title: str, name: str, lines: Sequence[str], kind: str) -> Message:
    body = "\n".join(map(printable, (f"Name: {shorten(name, _MAX_NAME_LENGTH)}", *lines)))
    inert = re.sub(_CHAT_MARKUP, "\\g<0>\u200b", body)  # That is a space with no width.
    return Message(f"gpurun on {printable(os.uname().nodename)}: {title}", inert, kind)
