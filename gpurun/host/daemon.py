"""Forking helper processes, and resetting the descriptors, signals and title that they inherit."""

import fcntl
import gc
import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from gpurun import log
from gpurun.host.system import read_small_file


def above_stdio(fd: int, lowest: int = 3) -> int:
    """Move `fd` to `lowest` or above, and return its new number.

    If the caller has closed a standard stream, a new descriptor would otherwise take that stream's place.
    """
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(fd)
    return moved


def fork(main: Callable[[], object]) -> int:
    """Run `main` in a child, and return its pid. The child never returns, and runs none of the parent's clean-up."""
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
    """Run `main` in a grandchild, which our wait() never sees. With `own_session`, it leaves our terminal too."""

    def intermediate() -> None:
        if own_session:
            os.setsid()
        fork(main)

    was_pending = signal.SIGCHLD in signal.sigpending()
    pid = fork(intermediate)
    with suppress(ChildProcessError):  # The caller ignores SIGCHLD.
        os.waitpid(pid, 0)
    if not was_pending:  # If the caller blocks SIGCHLD, the one from our child would stay pending after exec.
        signal.sigtimedwait([signal.SIGCHLD], 0)


def enable_gc() -> None:
    """Start collecting garbage, except among the objects that exist now. A long-lived process does so after imports."""
    gc.freeze()
    gc.enable()


def close_all_except(fds: Collection[int]) -> None:
    """Close every other descriptor, and put /dev/null on standard streams that are not kept."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in fds:
            with suppress(OSError):  # The listing's own descriptor is closed already. Any other is freed regardless.
                os.close(fd)
    null = os.open(os.devnull, os.O_RDWR)
    while null <= 2:  # Each open takes the lowest free number.
        os.set_inheritable(null, True)
        null = os.open(os.devnull, os.O_RDWR)
    os.close(null)


def default_signals() -> None:
    """Unblock every signal, and restore the default action of those that our helpers rely on."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def reap_children() -> None:
    """From now on, reap each child when it ends. A process that sleeps for hours would otherwise keep zombies."""

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    signal.signal(signal.SIGCHLD, reap)


def restore_hidden_signals() -> None:
    """Restore SIGPIPE and SIGXFSZ before an exec. Python ignores both, and keeps no record of what they were."""
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)


def set_title(title: str) -> None:
    """Show as `title` in ps, so that `pkill python` and `pkill -f train.py` miss us.

    Also blank RUNNER_TRACKING_ID, by which GitHub's runner finds processes to kill after a CI job.
    """
    try:
        with open("/proc/self/comm", "w") as file:
            file.write(title)
        fields = read_small_file("/proc/self/stat").rpartition(b")")[2].split()
        arguments_start, arguments_end, environment_start, environment_end = map(int, fields[45:49])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            size = arguments_end - arguments_start
            os.pwrite(memory.fileno(), title.encode()[: size - 1].ljust(size, b"\0"), arguments_start)
            _blank_variable(memory.fileno(), environment_start, environment_end, b"RUNNER_TRACKING_ID")
    except OSError as error:  # This is routine in sandboxes and on hardened kernels, each with its own errno.
        log.debug(f"cannot set the process title: {error}")


def _blank_variable(memory_fd: int, start: int, end: int, name: bytes) -> None:
    """Overwrite a variable with zeros in the initial environment, which lies between these two addresses."""
    environment = os.pread(memory_fd, end - start, start)
    offset = (b"\0" + environment).find(b"\0" + name + b"=")
    if offset >= 0:
        length = environment.index(b"\0", offset) - offset
        os.pwrite(memory_fd, bytes(length), start + offset)
