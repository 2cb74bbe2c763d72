"""A lock on one user's guard decisions, so that workers that start CUDA together do not each take a lease.

The lock is the name of an abstract socket, which needs no file. Homes are often on NFS, and in enforced mode users
cannot write to the ledger.
"""

import os
import socket
import struct
import time
import zlib
from contextlib import suppress

from gpurun.host import processes, system
from gpurun.host.system import ready


def take(ledger: str, patience: float) -> socket.socket:
    """The lock is held until the socket is closed. Go on without it after `patience`, or if its holder is stopped."""
    name = f"\0gpurun-guard-{os.geteuid()}-{zlib.crc32(os.fsencode(ledger))}"
    turn, deadline = socket.socket(socket.AF_UNIX), system.now() + patience
    while True:
        with suppress(OSError):
            turn.bind(name)
            turn.listen(socket.SOMAXCONN)  # Waiters connect, to learn who holds the lock and when it is released.
            return turn
        if system.now() > deadline or not _wait_for_holder(name, deadline):
            return turn


def _wait_for_holder(name: str, deadline: float) -> bool:
    """Whether to try again."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        if connection.connect_ex(name):  # The holder has just come or gone.
            time.sleep(0.02)
            return True
        pid, uid = struct.unpack("iI", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
        while uid == os.geteuid() and system.now() < deadline:
            if ready([connection.fileno()], 0.5):
                return True
            if (holder := processes.process(pid)) and holder.stopped:
                break
    return False
