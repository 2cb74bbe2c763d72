"""Sending a submission to the dispatcher. The thin client imports this, so it imports nothing slow."""

import _socket
import os
import sys

from gpurun.client import agent_socket
from gpurun.client.agent_socket import Connection
from gpurun.errors import GpurunError
from gpurun.host import limits
from gpurun.protocol import words

_MAX_STARTS = 3


def connect() -> Connection:
    """A connection to this context's dispatcher, which is started by a fork if there is none."""
    for _ in range(_MAX_STARTS):
        try:
            return agent_socket.connect_to("dispatcher", _start)
        except EOFError:
            continue
    from gpurun import log
    from gpurun.host import limits

    raise limits.low_memory() or GpurunError(f"the dispatcher dies as soon as it starts.\n{log.HINT}")


def _start(first: int, listener: int | None, own_context: bytes) -> None:
    from gpurun.background import start

    start.by_fork(first, listener, own_context)


def send(submission: bytes, fds: "list[int] | None" = None) -> int | None:
    """Submit, show the answer, and return the exit status. None means that root's copy has no backlog."""
    umask = os.umask(0)
    os.umask(umask)
    connection = connect()
    try:
        packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds or ())
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if packed else []
        connection.socket.sendmsg([words.encode(words.SUBMIT, b"%d" % umask)], rights)
        connection.socket.sendall(submission)
        return follow(connection)
    except (EOFError, ConnectionError):
        raise limits.low_memory() or GpurunError(
            "the dispatcher died before it answered.\nBefore you submit the job again, look for it in: gpuctl status"
        ) from None
    finally:
        connection.close()


def follow(connection: Connection) -> int | None:
    """Do what the dispatcher says, until it gives the exit status."""
    while True:
        verb, given = connection.receive()
        if verb == words.WRITE:
            try:
                if sys.stderr is not None:
                    os.write(2, given[0])
            except OSError:  # A full stderr must not keep the id from being printed.
                pass
        elif verb == words.QUEUED:
            print_job_id(given[0].decode())
        else:
            return int(given[0]) if verb == words.EXIT else None


def print_job_id(job_id: str) -> None:
    """Write a submitted job's id to stdout. If that fails, raise an error that gives the id, so that it is not lost."""
    if sys.stdout is None:  # The caller closed stdout, so descriptor 1 may now be some other file.
        return
    try:
        os.write(1, f"{job_id}\n".encode())
    except OSError as error:
        raise GpurunError(
            f"job {job_id} was submitted, but its id cannot be written to standard output: {error.strerror}.\n"
            "The job is not affected, so do not submit it again."
        ) from None
