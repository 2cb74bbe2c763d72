"""The options of a background job that are no concern of the scheduler's."""

from typing import NamedTuple


class Handling(NamedTuple):
    """How the dispatcher treats a background job or a sweep."""

    retries: int = 0
    max_parallel: int | None = None
    max_failures: int | None = None
    quiet: bool = False
    debug: bool = False
    outer_uuids: tuple[str, ...] = ()  # The GPUs of the job in which it was submitted, whose mask it has inherited.
    named_log: bool = False  # Its log was named with -o.
    has_hooks: bool = False  # They hold secrets, so they are in the payload.
    folder: str = ""  # For the logs of a sweep's lines.
    summary: str = ""  # A sweep's command, as listings show it.
    directory: str = ""  # Where it runs. Unlike the payload, this is kept after it has succeeded.
