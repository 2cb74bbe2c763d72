"""As sitecustomize: the process that takes the CRASH_AT'th step of a ledger write is killed instead. Steps are counted
across processes, in the file CRASH_COUNT. A write is torn in half. In root's keeper, the changes to cgroups and to the
fence are steps too."""

import os
import signal
import socket
import sys

import gpurun.agent.server
import gpurun.agent.start
import gpurun.enforced.fence
import gpurun.host.cgroups

gpurun.agent.server.IDLE_EXIT = 0  # Each run then has an agent of its own.
gpurun.agent.start.in_fresh_python = gpurun.agent.start.by_fork  # A fresh one would not run this file.
_COUNT, _AT = os.environ["CRASH_COUNT"], int(os.environ["CRASH_AT"])
_write, _open = os.write, os.open


def _fatal():
    caller = sys._getframe(2).f_code.co_filename
    if "gpurun/ledger/" not in caller and "gpurun/enforced/" not in caller:
        return False
    fd = _open(_COUNT, os.O_WRONLY | os.O_APPEND)
    _write(fd, b".")
    count = os.lseek(fd, 0, os.SEEK_CUR)
    os.close(fd)
    return count == _AT


def _watch(owner, name):
    real = getattr(owner, name)

    def step(*arguments, **options):
        if (name != "open" or arguments[1] & os.O_CREAT) and _fatal():
            if name == "write":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    setattr(owner, name, step)


for _name in ("open", "write", "fsync", "rename", "link", "unlink", "mkdir", "chmod", "fchmod"):
    _watch(os, _name)
_watch(socket.socket, "bind")
_watch(socket.socket, "listen")
for _name in ("make", "move", "remove"):
    _watch(gpurun.host.cgroups, _name)
for _name in ("allow", "revoke"):
    _watch(gpurun.enforced.fence.Fence, _name)
