"""Past jobs as a trace that `benchmarks/policy.py` can replay. It has no names, commands or dates."""

from collections.abc import Iterable, Iterator

from gpurun.model.ticket import EXPIRED, RELEASED, Record

COLUMNS = ("submit_s", "duration_s", "gpus", "user", "fraction")
_SMALLEST_FRACTION = 0.001


def rows(records: Iterable[Record]) -> Iterator[dict[str, object]]:
    """One row for each run of a job that held GPUs, in order of submission. A nested job is part of its parent."""
    runs = [
        (record, record.started)
        for record in sorted(records, key=lambda record: (record.submitted, record.id))
        if record.started is not None and record.gpus and record.parent is None
        if record.cause not in (EXPIRED, RELEASED)
    ]
    aliases: dict[int, str] = {}
    for record, started in runs:
        part = round(record.weight / len(record.gpus), 4)
        yield {
            "submit_s": round(record.submitted - runs[0][0].submitted, 3),
            "duration_s": round(max(record.ended - started, 0), 3),
            "gpus": len(record.gpus),
            "user": aliases.setdefault(record.uid, f"u{len(aliases) + 1}"),
            "fraction": max(part, _SMALLEST_FRACTION) if part < 1 else 1,
        }
