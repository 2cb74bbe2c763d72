"""Which processes can be stopped with SIGSTOP without anybody else reacting to that."""

import signal

from gpurun.host import processes
from gpurun.host.processes import Process

_STOP_WITH_THEIR_CHILD = ("su", "sudo", "runuser")


def is_harmless(process: Process, command: int) -> bool:
    """`command` is the pid of the job's command."""
    return not is_watched(process) and not _may_be_hung_up(process, command)


def is_watched(process: Process) -> bool:
    """Whether its parent would react. A shell takes the terminal back and runs its next command, and tmux undoes it."""
    parent = processes.process(process.parent)
    if parent is None:
        return False
    if processes.program(parent.pid) in _STOP_WITH_THEIR_CHILD:
        return True
    if process.pid == process.session:
        return process.foreground is not None
    return parent.session == process.session and parent.group != process.group


def _may_be_hung_up(process: Process, command: int) -> bool:
    """The kernel sends SIGHUP to a process group that has a stopped member, when its leader or the shell exits.

    A session's own group is exempt. A command in the foreground would end with either of those anyway.
    """
    if process.group == process.session or process.group == process.foreground == command:
        return False
    ignored = (processes.read_proc_file(process.pid, "status") or b"").partition(b"\nSigIgn:")[2].split()
    return not (ignored and int(ignored[0], 16) >> (signal.SIGHUP - 1) & 1)
