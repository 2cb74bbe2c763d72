"""Forking helper processes, and resetting the descriptors, signals and title that they inherit."""

import errno
import fcntl
import gc
import os
import signal
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from gpurun import log
from gpurun.host import linux
from gpurun.host.system import read_small_file

# The fields of /proc/self/stat, counted from after the name, that give where these start. The next gives their end.
_ARGUMENTS = 45
_ENVIRONMENT = 47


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
        try:
            fork(main)
        except OSError as error:
            os._exit(error.errno or errno.EAGAIN)

    with hiding_sigchld(), suppress(ChildProcessError):  # That is raised if the caller ignores SIGCHLD.
        status = os.waitstatus_to_exitcode(os.waitpid(fork(intermediate), 0)[1])
        if status in (errno.EAGAIN, errno.ENOMEM):
            raise OSError(status, os.strerror(status))


@contextmanager
def hiding_sigchld() -> Iterator[None]:
    """If the caller blocks SIGCHLD, the one from a child that ends in this block would stay pending after an exec."""
    was_pending = signal.SIGCHLD in signal.sigpending()
    try:
        yield
    finally:
        if not was_pending:
            signal.sigtimedwait([signal.SIGCHLD], 0)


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
    with suppress(OSError), open("/proc/self/comm", "w") as file:  # Some sandboxes forbid it.
        file.write(title)
    _overwrite(_ARGUMENTS, lambda old: title.encode()[: len(old) - 1])
    _overwrite(_ENVIRONMENT, lambda old: b"\0".join(map(_blank_if_tracking_id, old.split(b"\0"))))


def hide_argument(secret: str) -> None:
    """Show stars in ps in place of this text."""
    data = os.fsencode(secret)
    _overwrite(_ARGUMENTS, lambda old: old.replace(data, b"*" * len(data)))


def replace_environment(variables: Mapping[bytes, bytes]) -> None:
    """Keep only these variables, and erase the environment that this process was started with."""
    os.environb.clear()
    linux.libc.clearenv()  # For the entries that Python does not list, such as those with no name.
    os.environb.update(variables)
    _overwrite(_ENVIRONMENT, lambda _: b"")


def _blank_if_tracking_id(entry: bytes) -> bytes:
    return bytes(len(entry)) if entry.startswith(b"RUNNER_TRACKING_ID=") else entry


def _overwrite(field: int, change: Callable[[bytes], bytes]) -> None:
    """Change what /proc shows as our arguments or environment. The new contents are padded with zeros."""
    try:
        start, end = map(int, read_small_file("/proc/self/stat").rpartition(b")")[2].split()[field : field + 2])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            old = os.pread(memory.fileno(), end - start, start)
            os.pwrite(memory.fileno(), change(old).ljust(len(old), b"\0"), start)
    except OSError as error:  # This is routine in sandboxes and on hardened kernels, each with its own errno.
        log.debug(f"cannot change the process's title or environment: {error}")
