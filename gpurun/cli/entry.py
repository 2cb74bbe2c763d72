"""The two programs. Each starts its slow helper first, and imports the rest while that gets ready."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpurun.deferral import deferring
from gpurun.errors import GpurunError


def gpurun() -> NoReturn:
    def main() -> int:
        gc.disable()  # Importing makes no garbage, only work for the collector. Whatever lives long turns it on again.
        from gpurun.client.start import start_keeper
        from gpurun.host import system

        arrived = system.now()
        keeper = start_keeper()
        with deferring("inspect"):  # click needs it for help alone.
            from gpurun.cli import run

        return run.main(keeper, arrived)

    _guarded("gpurun", main)


def gpuctl() -> NoReturn:
    def main() -> int:
        from gpurun.cli import gpuctl

        return gpuctl.main()

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `gpuctl history | head`
    _guarded("gpuctl", main)


def _guarded(program: str, main: Callable[[], int]) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Die of it, as a shell expects, with no traceback.
    try:
        sys.exit(main())
    except GpurunError as error:
        message, status = str(error), error.status
    except OSError as error:
        where = f"{error.filename!r}: " if error.filename else ""
        message, status = f"{where}{error.strerror or error}.", GpurunError.status
    with suppress(OSError):
        os.write(2, f"{program}: {message}\n".encode(errors="backslashreplace"))
    sys.exit(status)
