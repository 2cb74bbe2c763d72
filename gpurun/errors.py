"""Failures that are told to the user, each with its exit status."""


class GpurunError(Exception):
    """The first line of the message names the cause; later lines give the fix."""

    status = 125
    # Whether the fault is the machine's, so that the same request may work later. `passing` is its name in 0.1.0.
    transient = passing = False


class UsageError(GpurunError):
    """The request is malformed, or can never be granted."""


class BadValue(UsageError):
    """A size, duration or the like cannot be read.

    `example` is a value that can, as near to it as we can guess. `other` is a second one, if the text is ambiguous.
    """

    def __init__(self, problem: str, example: str, other: str | None = None) -> None:
        super().__init__(f"{problem}. Write it like {example}.")
        self.problem = problem
        self.example = example
        self.other = other


class ConfigError(GpurunError):
    """A configuration file is wrong."""

    transient = passing = True


class DriverError(GpurunError):
    """The NVIDIA driver cannot be read."""

    transient = passing = True

    @classmethod
    def hung(cls, seconds: float) -> "DriverError":
        return cls(
            f"the NVIDIA driver has not answered for {seconds:g}s.\n"
            "If nvidia-smi is only slow, an administrator can turn on persistence mode (nvidia-smi -pm 1) or raise "
            "driver_timeout. If it hangs too, they must reset the GPU or reboot."
        )


class LedgerError(GpurunError):
    """The shared folder cannot be used."""

    transient = passing = True


class Unavailable(GpurunError):
    """No GPU now, or none in time."""

    status = 75


class CudaInitialized(GpurunError):
    """CUDA has already read another mask in this process."""


class Cancelled(GpurunError):
    """Somebody cancelled the request while it waited."""


class NotRunnable(GpurunError):
    status = 126


class NotFound(GpurunError):
    status = 127


def named(kind: str) -> type[GpurunError]:
    """The class with this name, for an error that crossed from another process."""
    return next((known for known in GpurunError.__subclasses__() if known.__name__ == kind), GpurunError)
