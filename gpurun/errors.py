"""The errors that are reported to the user, each with its exit status."""


class GpurunError(Exception):
    """The base of gpurun's errors. The first line of the message names the cause, and later lines give the fix."""

    status = 125
    # Whether the fault is the machine's, so that the same request may work later. `passing` is its name in 0.1.0.
    transient = passing = False


class UsageError(GpurunError):
    """The request is malformed, or can never be granted."""


class BadValue(UsageError):
    """A size, duration or similar value cannot be parsed.

    `example` is a valid value, as near to the given one as we can guess. `other` is a second, if the text is ambiguous.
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
        """The error for a driver that has not answered in time."""
        return cls(
            f"the NVIDIA driver has not answered for {seconds:g}s.\n"
            "If nvidia-smi is only slow, an administrator can turn on persistence mode (nvidia-smi -pm 1) or raise "
            "driver_timeout. If it hangs too, they must reset the GPU or reboot."
        )


class LedgerError(GpurunError):
    """The shared folder cannot be used."""

    transient = passing = True


class Unavailable(GpurunError):
    """No GPU is free now, or none became free in time."""

    status = 75


class CudaInitialized(GpurunError):
    """CUDA has already started in this process, so the GPUs that it sees can no longer be changed."""


class Cancelled(GpurunError):
    """Somebody cancelled the request while it waited."""


class NotRunnable(GpurunError):
    """The command exists, but cannot be executed."""

    status = 126


class NotFound(GpurunError):
    """The command does not exist."""

    status = 127


def named(kind: str) -> type[GpurunError]:
    """The class with this name, for an error that was sent by another process."""
    return next((known for known in GpurunError.__subclasses__() if known.__name__ == kind), GpurunError)
