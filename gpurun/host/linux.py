"""Kernel interfaces that some builds of Python leave out.

Python offers only what the C library and headers of its build machine had, and conda's are old on purpose. So gpurun
uses these definitions on every Python. The numbers are the same on x86-64, Arm, POWER and RISC-V.
"""

import ctypes
import os

CLOCK_BOOTTIME = 7
F_OFD_GETLK = 36
F_OFD_SETLK = 37
O_PATH = 0o10000000

_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_Limits = ctypes.c_int64 * 2  # Signed, so that "unlimited" reads as resource.RLIM_INFINITY, which is -1.

libc = ctypes.CDLL(None, use_errno=True)


def syscall(number: int, *arguments: "int | ctypes.Array[ctypes.c_char]") -> int:
    """Make a system call, and raise OSError if it fails."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in (number, *arguments)]
    return _checked(libc.syscall(*words))


def pidfd_open(pid: int) -> int:
    return syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, signum: int) -> None:
    syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signum, 0, 0)


def prlimit(pid: int, resource: int, limits: tuple[int, int] | None = None) -> tuple[int, int]:
    """Return a process's soft and hard limit, and replace them if `limits` is given."""
    old = _Limits()
    _checked(libc.prlimit64(pid, resource, None if limits is None else _Limits(*limits), old))
    return old[0], old[1]


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
