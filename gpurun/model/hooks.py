"""What a user wants done when a job starts or ends. It holds secrets, so it is never a part of a request."""

from typing import NamedTuple

# The choices of --notify-on.
START = "start"
END = "end"
FAIL = "fail"
# What else a user is told of.
HELD = "held"  # A sweep has stopped before its end.
IDLE = "idle"


class Hooks(NamedTuple):
    """The values of --on-end, --notify and --notify-on."""

    on_end: str = ""
    urls: tuple[str, ...] = ()
    notify_on: tuple[str, ...] = (END,)

    def notifies(self, event: str, *, succeeded: bool = False) -> bool:
        """Whether a message is to be sent. A job whose exit status is unknown has not `succeeded`."""
        if event in (END, HELD):
            return bool(self.urls) and (END in self.notify_on or (FAIL in self.notify_on and not succeeded))
        return bool(self.urls) and (event == IDLE or event in self.notify_on)
