"""Making users' text safe to show, and small pieces of wording."""

import json
from collections.abc import Iterable
from itertools import groupby

_MAX_RUNS_SHOWN = 20


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if 0xDC80 <= ord(char) <= 0xDCFF:  # How Python carries a byte that is not UTF-8.
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def decoded(data: bytes, errors: str) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte order mark, and with every line ending as a newline."""
    text = data.decode(json.detect_encoding(data), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 3, 0)] + "..."


def first_sentence(error: Exception) -> str:
    """The line of an error that names its cause, without the full stop."""
    return str(error).partition("\n")[0].rstrip(".")


def counted(number: int, noun: str) -> str:
    """`1 job` or `2 jobs`, for example."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ordinal(number: int) -> str:
    """`1st`, `12th` or `22nd`, for example."""
    if 10 <= number % 100 <= 20:
        return f"{number}th"
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    import difflib

    choices = sorted(known)
    if near := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def gpu_range(labels: list[str]) -> str:
    """The labels joined by commas, or a range such as `0-3` if they are three or more consecutive indices."""
    if len(labels) > 2 and labels[0].isdecimal():
        first = int(labels[0])
        if labels == [str(index) for index in range(first, first + len(labels))]:
            return f"{labels[0]}-{labels[-1]}"
    return ",".join(labels) or "-"


def job_list(job_ids: Iterable[int]) -> str:
    """For example: `job 41` or `jobs 41,43,50-59`."""
    ordered = sorted(job_ids)
    runs = [[job_id for _, job_id in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}{',' if len(run) == 2 else '-'}{run[-1]}" for run in runs]
    more = sum(map(len, runs[_MAX_RUNS_SHOWN:]))
    listed = ",".join(texts[:_MAX_RUNS_SHOWN]) + (f" and {more} more" if more else "")
    return f"job {listed}" if len(ordered) == 1 else f"jobs {listed}"


def with_reason(text: str, reason: str) -> str:
    """For example: `cancelled by root (disk repair)`."""
    return f"{text} ({printable(reason)})" if reason else text
