"""A process's context: all that must be the same for it to share an agent with another.

A context is a list of entries, separated by NUL. The first is what the kernel says of the process, and the second is
this copy of gpurun. The others are variables, which make up the agent's whole environment. The thin client imports
this at every launch, so it imports nothing slow.
"""

import os
import sys

from gpurun import __version__, paths

_STATUS_FIELDS = (b"Uid:", b"Gid:", b"Groups:", b"Cap", b"NoNewPrivs:", b"Seccomp")
NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts")
_HARD_LIMIT = slice(47, 68)  # The columns of /proc/PID/limits.
_PATH_VARIABLES = (b"GPURUN_STATE_DIR", b"GPURUN_CONFIG", b"HOME", b"XDG_STATE_HOME")
ALLOCATION_VARIABLES = (  # These name a batch job or a container's image.
    *(b"SLURM_JOB_ID", b"SLURM_STEP_ID", b"PBS_JOBID", b"LSB_JOBID", b"JOB_ID", b"SGE_TASK_ID", b"_CONDOR_JOB_AD"),
    *(b"APPTAINER_CONTAINER", b"SINGULARITY_CONTAINER"),
)
_OTHER_VARIABLES = (
    *(b"GPURUN_SANDBOX", b"GPURUN_DEBUG", b"LD_LIBRARY_PATH", b"LD_PRELOAD", b"PYTHONPATH"),
    *ALLOCATION_VARIABLES,
)
_MODULUS = 2**127 - 25  # A prime.
_pinned: tuple[bytes, bool] | None = None  # With the mode for which it holds.


def pin(context: bytes) -> None:
    """Keep this as our context, so that we and our children find the same agent after an upgrade on disk."""
    global _pinned
    _pinned = context, paths.is_enforced()


def own() -> bytes:
    if _pinned and _pinned[1] == paths.is_enforced():
        return _pinned[0]
    entries = [of_process(os.getpid()), _copy()]
    for name in _PATH_VARIABLES:
        if value := os.environb.get(name):
            entries.append(name + b"=" + os.path.abspath(value))
    entries += [name + b"=" + os.environb[name] for name in _OTHER_VARIABLES if name in os.environb]
    return b"\0".join(entries)


def number(context: bytes) -> int:
    """A hash, for which no module has to be loaded."""
    return int.from_bytes(context, "little") % _MODULUS


def admits(context: bytes, pid: int) -> bool:
    """Whether the kernel says the same of this process as of the one that `context` is from."""
    return pid > 0 and of_process(pid) == context.partition(b"\0")[0]


def variables(context: bytes) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (entry.partition(b"=") for entry in context.split(b"\0")[2:])}


def of_process(pid: int) -> bytes:
    """What a process cannot undo or hide: its ids, privileges, hard limits, namespaces, root folder and cgroups."""
    lines = [*status_lines(pid), limits_and_niceness(pid), read(pid, "attr/current").rstrip(b"\0")]
    for line in read(pid, "cgroup").split(b"\n"):  # A job's own cgroups are left out, since its agent leaves them.
        lines.append(line.partition(b"/" + paths.JOB_CGROUP.encode())[0].rstrip(b"/"))
    lines += [_identity(f"/proc/{pid}/{name}") for name in ("root", *(f"ns/{kind}" for kind in NAMESPACES))]
    return b"\n".join(lines)


def status_lines(pid: int) -> list[bytes]:
    return [line for line in read(pid, "status").split(b"\n") if line.startswith(_STATUS_FIELDS)]


def limits_and_niceness(pid: int) -> bytes:
    limits = b"".join(line[_HARD_LIMIT] for line in read(pid, "limits").split(b"\n")).replace(b"  ", b"")
    return limits + b"\nnice " + b"".join(read(pid, "stat").rpartition(b")")[2].split()[16:17])


def _copy() -> bytes:
    """This copy of gpurun and, in enforced mode, root's. An upgrade in place replaces their files."""
    files = [__file__, paths.LAUNCHER] if paths.is_enforced() else [__file__]
    stamps = [_identity(path, dated=True) for path in files]
    return b" ".join([os.fsencode(f"{__version__} {__file__} {sys.getfilesystemencoding()}"), *stamps])


def read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # The kernel lacks this, or hides it. If it does so for one process only, the contexts differ.
        return b""


def _identity(path: str, *, dated: bool = False) -> bytes:
    try:
        status = os.stat(path)
    except OSError:
        return b""
    return b"%d:%d:%d" % (status.st_dev, status.st_ino, status.st_mtime_ns if dated else 0)
