"""The entry points of gpurun and gpuctl, which turn every failure into a message and an exit status.

Every launch runs this file, so it imports what only a failure needs when there is one.
"""

import _signal
import errno
import os
import sys

from gpurun.errors import GpurunError
from gpurun.host import limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)


def gpurun() -> "NoReturn":
    _run_and_exit("gpurun", _gpurun_main)


def gpuctl() -> "NoReturn":
    _run_and_exit("gpuctl", _gpuctl_main)


def _gpurun_main() -> int:
    """An ordinary launch ends in the thin client. For anything else, and for any mistake, the agent sends it back."""
    from gpurun.client import thin

    status = thin.run(sys.argv[1:])
    if isinstance(status, bytes):
        from gpurun.background import submit

        status = submit.send(status)
    if status is not None:
        return status
    from gpurun.cli import run

    return run.main()


def _gpuctl_main() -> int:
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)  # End silently in a pipeline such as `gpuctl history | head`.
    _open_closed_streams()
    from gpurun.cli import gpuctl

    return gpuctl.main()


def _open_closed_streams() -> None:
    """Put /dev/null in place of each standard stream that the caller has closed.

    gpurun must not do this, because its command inherits the caller's streams unchanged.
    """
    # `open` takes the lowest free descriptor, so in this order each stream gets its usual one.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, errors="backslashreplace")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def _run_and_exit(program: str, main: "Callable[[], int]") -> "NoReturn":
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Ctrl-C kills the process, as a shell expects: no traceback.
    try:
        status = main()
        if sys.stdout is not None:
            sys.stdout.flush()
    except Exception as error:
        _flush_or_discard("stdout")
        message = _describe(program, error)
        status = error.status if isinstance(error, GpurunError) else GpurunError.status
        _flush_or_discard("stderr")
        try:  # noqa: SIM105
            os.write(2, f"{program}: {message}\n".encode(errors="backslashreplace"))
        except OSError:  # There is nowhere left to report a failure of stderr.
            pass
    sys.exit(status)


def _flush_or_discard(name: str) -> None:
    """Flush a standard stream, or else close it. Python would flush it again at exit, print the error and exit 120."""
    stream = getattr(sys, name)
    if stream is None or stream.closed:
        return
    try:
        stream.flush()
    except OSError:
        try:  # noqa: SIM105
            stream.close()
        except OSError:  # Closing repeats the failed flush, but still closes the stream.
            pass


def _describe(program: str, error: Exception) -> str:
    """The message for the user. An exception that no code expected is also logged, with its traceback."""
    if isinstance(error, GpurunError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS and not error.filename:
        return f"cannot write the output: {error.strerror or error}."
    if exhausted := limits.explain(error):
        return str(exhausted)
    from gpurun import log

    log.error(f"{program} failed", error)
    if isinstance(error, OSError):
        cause = error.strerror or error
        return f"{error.filename!r}: {cause}." if error.filename else f"{cause}."
    return f"internal error ({type(error).__name__}).\nThis is a bug in gpurun. {log.HINT}"
