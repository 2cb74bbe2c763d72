"""The exceptions that only an executor raises."""

from gpurun.errors import GpurunError


class CallFailed(GpurunError):
    """A call gave neither a result nor an exception of its own that could be passed back.

    `cause` is set if gpurun ended the call, and is as in `gpuctl history --json`, such as "time-limit".
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class RemoteTraceback(Exception):
    """The traceback of an exception in a call's process. It is attached to that exception as its `__cause__`."""
