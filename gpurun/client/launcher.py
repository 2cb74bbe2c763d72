"""Enforced mode: reaching root's keeper through the setuid launcher."""

import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from gpurun import paths
from gpurun.errors import LedgerError
from gpurun.host.daemon import above_stdio
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Refused

# Root never touches the caller's stderr: notices come down a socket, and a process of the caller's copies them there.
_RELAY = ("/bin/sh", "-c", "exec 3<&0; cat <&3 3<&- &")


def launch(stderr: int | None) -> Channel:
    """If the launcher fails, the reason is the channel's first message. Safe in a process with threads."""
    ours, theirs = Channel.pair()
    heard, told = (socket.socket(fileno=above_stdio(end.detach())) for end in socket.socketpair())
    pending = signal.SIGCHLD in signal.sigpending()
    with heard, told:
        complaint = ""
        try:
            _call([paths.LAUNCHER], theirs.fileno(), subprocess.DEVNULL, told.fileno())
        except OSError as error:
            complaint = f"cannot run {paths.LAUNCHER}: {error.strerror}."
        with suppress(BlockingIOError):
            complaint = heard.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace").strip().removeprefix("gpurun: ")
        if complaint:
            theirs.send(Refused.of(LedgerError(f"{complaint}\nFor the fix: gpuctl doctor")))
        elif stderr is not None:
            with suppress(OSError):  # stderr may be closed.
                _call(_RELAY, heard.fileno(), stderr, subprocess.DEVNULL)
    theirs.close()
    if not pending:  # The caller blocks SIGCHLD, and ours would survive the exec.
        signal.sigtimedwait([signal.SIGCHLD], 0)
    return ours


def _call(words: Sequence[str], stdin: int, stdout: int, stderr: int) -> None:
    subprocess.call(words, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", env={}, start_new_session=True)
