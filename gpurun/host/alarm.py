"""A deadline for system calls that take no timeout."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT = 0.05  # An alarm that goes off just before the system call begins does not interrupt it.


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise TimeoutError in the block once `seconds` have passed. This works only in the main thread."""

    def expire(*_: object) -> None:
        raise TimeoutError

    previous_handler = signal.signal(signal.SIGALRM, expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:  # A separate step, because the alarm can still go off just before the timer is stopped.
        signal.signal(signal.SIGALRM, previous_handler)
