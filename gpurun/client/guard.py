"""The guard's helper process. `native/guard.c` runs it when a program starts CUDA, and carries out its answer."""

import json
import os
import socket
import sys
from contextlib import suppress

from gpurun import log
from gpurun.agent import display, environment
from gpurun.client.guard_decision import Verdict, decide
from gpurun.errors import GpurunError
from gpurun.ledger.sockets import peer_of


def main() -> None:
    """Decide about the program that started this process, and answer on stdout, which is a socket that it made."""
    program = socket.socket(fileno=1)
    pid, _ = peer_of(program)
    if _has_died(pid):
        return
    try:
        verdict = decide(pid, environment.inherited(), too_late="too-late" in sys.argv)
    except GpurunError as error:
        if _has_died(pid):
            return
        verdict = _report(error)
    except Exception as error:
        log.error(f"the guard failed for process {pid}", error)
        display.say(f"the guard hit an internal error, so this program runs without a lease. {log.HINT}")
        verdict = Verdict()
    log.debug(f"the guard answers process {pid} with status {verdict.status} and settings {dict(verdict.settings)}")
    _send(verdict, program)


def _has_died(pid: int) -> bool:
    """Whether the program has died, in which case another process has become our parent."""
    return pid != os.getppid()


def _report(error: GpurunError) -> Verdict:
    """Tell the user of an error. It ends the program, unless the fault is the machine's."""
    if error.transient:
        display.say(f"{error}\nThe program runs without a lease.")
        return Verdict()
    display.say(str(error))
    return Verdict(status=error.status)


def _send(verdict: Verdict, program: socket.socket) -> None:
    """Send the verdict as the records that `native/guard.c` describes."""
    records = [f"E{name}={value}" for name, value in verdict.settings.items()]
    if verdict.settings:
        records.append(f"P__import__('os').environ.update({json.dumps(dict(verdict.settings))})")
    records.append(f"X{verdict.status}")
    data = b"".join(os.fsencode(record) + b"\0" for record in records)
    fds = [] if verdict.lock is None else [verdict.lock]
    # A ConnectionError only means that the program has died or was interrupted.
    with program, log.on_failure("cannot send the guard's answer", OSError), suppress(ConnectionError):
        socket.send_fds(program, [data], fds)
