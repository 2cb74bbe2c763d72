"""Resource limits: lifting them in gpurun's own processes, and naming the one that has caused an error.

The thin client imports this, since nothing can be imported once a limit has been reached.
"""

import errno
import resource

from gpurun.errors import GpurunError

_LIFTED = (
    resource.RLIMIT_AS,
    resource.RLIMIT_CPU,
    resource.RLIMIT_DATA,
    resource.RLIMIT_FSIZE,
    resource.RLIMIT_NOFILE,
    resource.RLIMIT_NPROC,
)
# By resource: what it counts, its flag in `ulimit`, and the size of that flag's unit.
_NAMES = {
    resource.RLIMIT_NOFILE: ("open files", "-n", 1),
    resource.RLIMIT_NPROC: ("processes", "-u", 1),
    resource.RLIMIT_AS: ("address space", "-v", 1024),
    resource.RLIMIT_DATA: ("data", "-d", 1024),
}
_MEMORY = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
_AMPLE_MEMORY = 2 << 30
_MIN_OPEN_FILES = 32
_SPARE_FILES = 64  # For everything that a keeper opens apart from its jobs' files.


def lift() -> None:
    """Raise the soft limits to the hard ones. The soft ones were meant for the caller's job."""
    for kind in _LIFTED:
        hard = resource.getrlimit(kind)[1]
        if hard != resource.RLIM_INFINITY or kind != resource.RLIMIT_NOFILE:  # Open files cannot be unlimited.
            resource.setrlimit(kind, (hard, hard))


def require_open_files() -> None:
    """Raise GpurunError if so few files may be open that gpurun would fail in the middle of its work."""
    if max_open_files() < _MIN_OPEN_FILES:
        raise _exceeded(resource.RLIMIT_NOFILE)


def max_open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def has_room(job_count: int, files_for_each: int) -> bool:
    """Whether a keeper with this many jobs can take another. Without descriptors, it could miss a time limit."""
    return job_count * files_for_each + _SPARE_FILES < max_open_files()


def explain(error: BaseException) -> GpurunError | None:
    """An error for the user if `error` means that a resource has run out, and otherwise None."""
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.EMFILE, errno.ENFILE) or "Too many open files" in str(error):
        return _exceeded(resource.RLIMIT_NOFILE)
    if isinstance(error, MemoryError) or code == errno.ENOMEM or "failed to map segment" in str(error):
        return low_memory() or GpurunError("the machine is out of memory.\nFree some, and try again.")
    if "can't start new thread" in str(error):
        return low_memory() or _exceeded(resource.RLIMIT_NPROC)
    if code == errno.EAGAIN:  # gpurun lets this through only from fork.
        return _exceeded(resource.RLIMIT_NPROC)
    return None


def low_memory() -> GpurunError | None:
    """An error for the user if a limit on memory is so low that it is the likely cause of a failure."""
    for kind in _MEMORY:
        if 0 <= resource.getrlimit(kind)[0] < _AMPLE_MEMORY:
            return _exceeded(kind)
    return None


def _exceeded(kind: int) -> GpurunError:
    what, flag, unit = _NAMES[kind]
    soft = resource.getrlimit(kind)[0]
    if soft == resource.RLIM_INFINITY:
        return GpurunError(f"the machine or this cgroup has reached its limit on {what}.\nEnd some, and try again.")
    least = f" to {_MIN_OPEN_FILES} or more" if kind == resource.RLIMIT_NOFILE and soft < _MIN_OPEN_FILES else ""
    return GpurunError(
        f"the limit on {what} (ulimit {flag} {soft // unit}) is too low for gpurun.\n"
        f"Raise it{least}. To limit only the job: gpurun sh -c 'ulimit {flag} {soft // unit}; exec COMMAND'"
    )
