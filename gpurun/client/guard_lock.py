"""A lock on one user's guard decisions, so that workers that start CUDA together do not each take a lease.

The lock is the name of an abstract socket, which needs no file. Homes are often on NFS, and in enforced mode users
cannot write to the ledger.
"""

import os
import socket
import time
import zlib
from contextlib import suppress

from gpurun import log
from gpurun.host import processes, system
from gpurun.host.system import ready
from gpurun.ledger.sockets import peer_of


def take(ledger: str, timeout: float) -> socket.socket:
    """Take the lock, which is held until the returned socket is closed.

    After `timeout`, or if the holder is stopped, the socket is returned without the lock, so that the caller goes on.
    """
    name = f"\0gpurun-guard-{os.geteuid()}-{zlib.crc32(os.fsencode(ledger))}"
    lock = socket.socket(socket.AF_UNIX)
    deadline = system.now() + timeout
    while True:
        with suppress(OSError):  # Usually, another process has the name.
            lock.bind(name)
            lock.listen(socket.SOMAXCONN)  # Waiters connect, to learn who holds the lock and when it is released.
            return lock
        if system.now() > deadline or not _wait_for_holder(name, deadline):
            log.debug("the guard goes on without its lock")
            return lock


def _wait_for_holder(name: str, deadline: float) -> bool:
    """Wait for the lock's release. Returns False at the deadline, or if its holder is stopped or is another user."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        if connection.connect_ex(name):  # The holder is not listening yet, or has just released the lock.
            time.sleep(0.02)
            return True
        pid, uid = peer_of(connection)
        while uid == os.geteuid() and system.now() < deadline:
            if ready([connection.fileno()], 0.5):
                return True
            if (holder := processes.process(pid)) and holder.stopped:
                break
    return False
