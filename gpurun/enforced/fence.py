"""The fence: a cgroup device filter that lets a process open only the GPUs that its own cgroup has been given."""

import ctypes
import errno
import os
import resource
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpurun import log
from gpurun.enforced import bpf, fence_program
from gpurun.enforced.fence_program import EVERY_GPU
from gpurun.host import cgroups, linux

_NAME = "gpurun_fence"
_KEY = struct.Struct("=QQ")
_CAPACITY = 1 << 16
_MAX_EXEMPTION_DEPTH = 8

DeviceRule = tuple[int, int]  # A cgroup's id, and a minor that it may open.


class Fence:
    """The filter on one cgroup. It lives in the kernel, so it needs no process, and is gone after a reboot."""

    def __init__(self, rules: int) -> None:
        self._rules = rules

    def __del__(self) -> None:
        os.close(self._rules)

    @classmethod
    def find(cls, scope: str) -> "Fence | None":
        """The fence that is attached to the cgroup `scope`, or None."""
        with suppress(FileNotFoundError), _filters(scope) as (_, programs):
            return cls(bpf.map_of(programs[-1])) if programs else None
        return None

    @classmethod
    def new(cls) -> "Fence":
        """A fence with no rules, which is not attached yet."""
        # Before Linux 5.11, maps count against this limit. If it cannot be raised and is too low, creating one fails.
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        return cls(bpf.new_set(_NAME, _KEY.size, _CAPACITY))

    def attach(self, scope: str, first_user: int) -> None:
        """Attach the filter to `scope`. An older one is detached only afterwards, so the GPUs are never unfenced."""
        depth = _MAX_EXEMPTION_DEPTH if self.can_exempt() else 0
        program = bpf.load(_NAME, fence_program.assemble(self._rules, first_user, depth))
        try:
            with _filters(scope) as (cgroup, older):
                bpf.attach(cgroup, program)
                for older_program in older:
                    bpf.detach(cgroup, older_program)
        finally:
            os.close(program)

    def can_exempt(self) -> bool:
        """Whether a device filter can ask for a cgroup's ancestors, as exemptions need. It can from Linux 6.1 on."""
        try:
            os.close(bpf.load(_NAME, fence_program.assemble(self._rules, first_user=1, depth=1)))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
        return True

    def allow(self, rules: Iterable[DeviceRule]) -> None:
        for rule in rules:
            bpf.add(self._rules, _KEY.pack(*rule))

    def revoke(self, rules: Iterable[DeviceRule]) -> None:
        """Remove rules. The filter acts only at open(2), so a descriptor that is already open goes on working."""
        for rule in rules:
            bpf.discard(self._rules, _KEY.pack(*rule))

    def rules(self) -> set[DeviceRule]:
        return set(map(_KEY.unpack, bpf.keys(self._rules, _KEY.size)))

    def exempts(self, cgroup: str) -> bool:
        """Whether `cgroup` or one of its ancestors may open every GPU."""
        keys = (_KEY.pack(identity(ancestor), EVERY_GPU) for ancestor in cgroups.lineage(cgroup))
        return any(bpf.contains(self._rules, key) for key in keys) and self.can_exempt()


def detach(scope: str) -> None:
    """Detach the fence from the cgroup `scope`, if that exists and has one."""
    with suppress(FileNotFoundError), _filters(scope) as (cgroup, programs):
        for program in programs:
            bpf.detach(cgroup, program)


def identity(cgroup: str) -> int:
    """The id by which the filter knows a cgroup. Ids are never reused. It is 0, which matches none, on failure."""
    # A struct file_handle with room for 8 bytes, which for a cgroup are its id.
    handle = ctypes.create_string_buffer(struct.pack("=IiQ", 8, 0, 0))
    mount_id = ctypes.c_int()
    if linux.libc.name_to_handle_at(-1, os.fsencode(cgroups.folder(cgroup)), handle, ctypes.byref(mount_id), 0):
        code = ctypes.get_errno()
        if code != errno.ENOENT:
            log.warning(f"cannot find the id of the cgroup {cgroup}: {os.strerror(code)}")
        return 0
    return int(struct.unpack_from("=Q", handle, 8)[0])


@contextmanager
def _filters(scope: str) -> Iterator[tuple[int, list[int]]]:
    """Yield descriptors of the cgroup `scope` and of gpurun's filters on it, the oldest first."""
    with ExitStack() as stack:
        cgroup = os.open(cgroups.folder(scope), os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, cgroup)
        programs = bpf.attached(cgroup, _NAME)
        for program in programs:
            stack.callback(os.close, program)
        yield cgroup, programs
