"""Cutting a forked process loose from what it inherited."""

import fcntl
import gc
import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from gpurun import log
from gpurun.host.system import read_small_file


def above_stdio(fd: int, lowest: int = 3) -> int:
    """`fd`, moved up: where the caller closed a standard stream, a new descriptor lands on it."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(fd)
    return moved


def fork(main: Callable[[], object]) -> int:
    """Run `main` in a child that never returns to our caller, and runs none of its clean-up."""
    pid = os.fork()
    if pid == 0:
        status = 125
        try:
            gc.freeze()  # Collecting an inherited object would copy its page, or close a descriptor that we reuse.
            main()
            status = 0
        except Exception as error:
            log.error("a helper process failed", error)
        finally:
            os._exit(status)
    return pid


def fork_detached(main: Callable[[], object], *, own_session: bool = True) -> None:
    """Run `main` in a grandchild with a session of its own, out of reach of our terminal and of our wait()."""

    def intermediate() -> None:
        if own_session:
            os.setsid()
        fork(main)

    pending = signal.SIGCHLD in signal.sigpending()
    pid = fork(intermediate)
    with suppress(ChildProcessError):  # The caller ignores SIGCHLD.
        os.waitpid(pid, 0)
    if not pending:  # The caller blocks SIGCHLD, and ours would survive the exec.
        signal.sigtimedwait([signal.SIGCHLD], 0)


def enable_gc() -> None:
    """After the imports of a process that may live long: collect garbage from here on, but not among those."""
    gc.freeze()
    gc.enable()


def close_all_except(fds: Collection[int]) -> None:
    """Close every other descriptor, and put /dev/null on standard streams that are not kept."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in fds:
            with suppress(OSError):
                os.close(fd)
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)


def default_signals() -> None:
    """Undo what the caller ignored or blocked, and stop the timers that it set."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def reap_children() -> None:
    """From now on, as each ends: a process that sleeps for hours would otherwise keep zombies."""

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    signal.signal(signal.SIGCHLD, reap)


def restore_hidden_signals() -> None:
    """Before an exec. Python ignores these two, and keeps no record of what they were."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def set_title(title: str) -> None:
    """Show as `title` in ps, so that `pkill python` and `pkill -f train.py` miss us.

    Also blank RUNNER_TRACKING_ID, by which GitHub's runner finds processes to kill after a CI job.
    """
    with suppress(OSError):
        with open("/proc/self/comm", "w") as file:
            file.write(title)
        fields = read_small_file("/proc/self/stat").rpartition(b")")[2].split()
        arguments, arguments_end, environment, environment_end = map(int, fields[45:49])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            room = arguments_end - arguments
            os.pwrite(memory.fileno(), title.encode()[: room - 1].ljust(room, b"\0"), arguments)
            block = os.pread(memory.fileno(), environment_end - environment, environment)
            at = (b"\0" + block).find(b"\0RUNNER_TRACKING_ID=")
            if at >= 0:
                os.pwrite(memory.fileno(), bytes(block.index(b"\0", at) - at), environment + at)
