"""Keeps the waiters of gpurun 0.1.0 working after an upgrade in place.

Such a waiter forks a reader whenever it needs the driver, and that child imports this module only then. The child has
the old modules in memory, so it must start a fresh Python before it can run the new reader.
"""

import os
from typing import TYPE_CHECKING, NoReturn

from gpurun.host import interpreter

if TYPE_CHECKING:
    from gpurun.protocol.channel import Channel


class Readings:
    """The class that a reader of 0.1.0 creates and runs."""

    def __init__(self, keeper: "Channel") -> None:
        self._keeper = keeper

    def run(self) -> NoReturn:
        os.dup2(self._keeper.fileno(), 0)
        command = interpreter.calling("gpurun.driver.reader", "serve_stdin")
        os.execv(command[0], command)
