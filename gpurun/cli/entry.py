"""The entry points of gpurun and gpuctl, which turn every failure into a message and an exit status."""

import errno
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpurun import log
from gpurun.deferral import deferring
from gpurun.errors import GpurunError

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)


def gpurun() -> NoReturn:
    _run_and_exit("gpurun", _gpurun_main)


def gpuctl() -> NoReturn:
    _run_and_exit("gpuctl", _gpuctl_main)


def _gpurun_main() -> int:
    """Start the keeper first, so that it gets ready while the rest is being imported."""
    gc.disable()  # Imports make no garbage, so collecting only slows them. Long-lived processes enable it again.
    from gpurun.client.start import start_keeper
    from gpurun.host import system

    arrived = system.now()
    keeper = start_keeper()
    with deferring("inspect"):  # click needs this module only to print help.
        from gpurun.cli import run

    return run.main(keeper, arrived)


def _gpuctl_main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End silently in a pipeline such as `gpuctl history | head`.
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


def _run_and_exit(program: str, main: Callable[[], int]) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C kills the process, as a shell expects: no traceback.
    try:
        status = main()
        if sys.stdout is not None:
            sys.stdout.flush()
    except Exception as error:
        _flush_or_discard("stdout")
        message = _describe(program, error)
        status = error.status if isinstance(error, GpurunError) else GpurunError.status
        _flush_or_discard("stderr")
        with suppress(OSError):  # There is nowhere left to report a failure of stderr.
            os.write(2, f"{program}: {message}\n".encode(errors="backslashreplace"))
    sys.exit(status)


def _flush_or_discard(name: str) -> None:
    """Flush a standard stream, or else close it. Python would flush it again at exit, print the error and exit 120."""
    stream = getattr(sys, name)
    if stream is None or stream.closed:
        return
    try:
        stream.flush()
    except OSError:
        with suppress(OSError):  # Closing repeats the failed flush, but still closes the stream.
            stream.close()


def _describe(program: str, error: Exception) -> str:
    """The message for the user. An exception that no code expected is also logged, with its traceback."""
    if isinstance(error, GpurunError):
        return str(error)
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS and not error.filename:
        return f"cannot write the output: {error.strerror or error}."
    log.error(f"{program} failed", error)
    if isinstance(error, OSError):
        cause = error.strerror or error
        return f"{error.filename!r}: {cause}." if error.filename else f"{cause}."
    return f"internal error ({type(error).__name__}).\nThis is a bug in gpurun. {log.HINT}"
