"""Past jobs as a trace that `benchmarks/policy.py` can replay. It has no names, commands or dates."""

from collections.abc import Iterable, Iterator

from gpurun.model.ticket import EXPIRED, RELEASED, Record

COLUMNS = ("submit_s", "duration_s", "gpus", "user", "fraction")
_SMALLEST_FRACTION = 0.001


def rows(records: Iterable[Record]) -> Iterator[dict[str, object]]:
    """One row for each run of a job that held GPUs, in order of submission. `records` are sorted by their ends."""
    runs = sorted(_runs(records), key=lambda run: run[0])
    aliases: dict[int, str] = {}
    for submitted, duration, record in runs:
        part = round(record.weight / len(record.gpus), 4)
        yield {
            "submit_s": round(submitted - runs[0][0], 3),
            "duration_s": round(duration, 3),
            "gpus": len(record.gpus),
            "user": aliases.setdefault(record.uid, f"u{len(aliases) + 1}"),
            "fraction": max(part, _SMALLEST_FRACTION) if part < 1 else 1,
        }


def _runs(records: Iterable[Record]) -> Iterator[tuple[float, float, Record]]:
    """When each run was submitted, and its length. A job's later run is submitted when the one before has ended."""
    last_ends: dict[int, float] = {}
    for record in records:
        is_reservation = record.cause in (EXPIRED, RELEASED)
        is_nested = record.parent is not None  # It counts as part of its parent.
        if not is_reservation and not is_nested and record.started is not None and record.gpus:
            yield max(record.submitted, last_ends.get(record.id, 0)), max(record.ended - record.started, 0), record
            last_ends[record.id] = record.ended
