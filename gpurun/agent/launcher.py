"""Enforced mode: reaching root's keeper through the setuid launcher."""

import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from gpurun import paths
from gpurun.errors import LedgerError
from gpurun.host.daemon import above_stdio, hiding_sigchld
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Refused

# Root never touches the caller's stderr: notices come down a socket, and a process of the caller's copies them there.
_RELAY = ("/bin/sh", "-c", "exec 3<&0; cat <&3 3<&- &")


def launch(stderr: int | None) -> Channel:
    """Start root's keeper, and return the channel to it. This is safe in a process with threads.

    If the launcher fails, the channel's first message is a refusal that gives the reason.
    """
    ours, theirs = Channel.pair()
    notices, keeper_stderr = (socket.socket(fileno=above_stdio(end.detach())) for end in socket.socketpair())
    with notices, keeper_stderr, hiding_sigchld():
        if failure := _run_launcher(theirs, keeper_stderr, notices):
            theirs.send(Refused.of(LedgerError(f"{failure}\nFor the fix: gpuctl doctor")))
        elif stderr is not None:
            with suppress(OSError):  # stderr may be closed.
                _call(_RELAY, notices.fileno(), stderr, subprocess.DEVNULL)
    theirs.close()
    return ours


def _run_launcher(channel: Channel, keeper_stderr: socket.socket, notices: socket.socket) -> str:
    """Run the launcher. Returns why it failed, or an empty string. What it writes to stderr arrives on `notices`."""
    failure = ""
    try:
        _call([paths.LAUNCHER], channel.fileno(), subprocess.DEVNULL, keeper_stderr.fileno())
    except OSError as error:
        failure = f"cannot run {paths.LAUNCHER}: {error.strerror}."
    with suppress(BlockingIOError):  # It wrote nothing.
        failure = notices.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace").strip().removeprefix("gpurun: ")
    return failure


def _call(words: Sequence[str], stdin: int, stdout: int, stderr: int) -> None:
    subprocess.call(words, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", env={}, start_new_session=True)
