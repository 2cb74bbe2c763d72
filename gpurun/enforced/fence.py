"""The fence: a cgroup device filter that lets a process open only the GPUs that its own cgroup has been given."""

import ctypes
import errno
import os
import resource
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpurun.driver import nodes
from gpurun.enforced import bpf
from gpurun.host import cgroups, linux

EVERY_GPU = 1 << 32  # In place of a minor: this cgroup, with all that is beneath it, is exempt.
_NAME = "gpurun_fence"
_KEY = struct.Struct("=QQ")
_CAPACITY = 1 << 16
_DEEPEST_EXEMPTION = 8

DeviceRule = tuple[int, int]  # A cgroup's id, and a minor that it may open.

# From linux/bpf.h.
_LOAD32, _LOAD64_IMMEDIATE, _STORE64 = 0x61, 0x18, 0x7B
_SET, _COPY, _COPY32, _ADD, _AND = 0xB7, 0xBF, 0xBC, 0x07, 0x57
_IF_EQUAL, _IF_AT_LEAST, _IF_NOT, _IF_BELOW, _CALL, _EXIT = 0x15, 0x35, 0x55, 0xA5, 0x85, 0x95
_LOOKUP, _UID_AND_GID, _CGROUP, _ANCESTOR = 1, 15, 80, 123
_CHARACTER_DEVICE, _READ_OR_WRITE, _MAP_DESCRIPTOR = 2, 6 << 16, 1


def _program(rules: int, first_user: int, levels: int) -> bytes:
    """Rows are (operation, destination, source, offset, constant). Every jump goes to the `allow` at the end."""
    allow_if_listed = [  # The key is the cgroup in r0, and the minor in r7.
        (_STORE64, 10, 0, -16, 0),
        (_STORE64, 10, 7, -8, 0),
        (_LOAD64_IMMEDIATE, 1, _MAP_DESCRIPTOR, 0, rules),
        (0, 0, 0, 0, 0),
        (_COPY, 2, 10, 0, 0),
        (_ADD, 2, 0, 0, -16),
        (_CALL, 0, 0, 0, _LOOKUP),
        (_IF_NOT, 0, 0, 0, 0),
    ]
    rows = [
        (_LOAD32, 2, 1, 0, 0),  # The access in the upper half, and the kind of device in the lower.
        (_COPY, 3, 2, 0, 0),
        (_AND, 3, 0, 0, 0xFFFF),
        (_IF_NOT, 3, 0, 0, _CHARACTER_DEVICE),
        (_AND, 2, 0, 0, _READ_OR_WRITE),
        (_IF_EQUAL, 2, 0, 0, 0),  # mknod, which the setuid nvidia-modprobe does under the user's real uid.
        (_LOAD32, 2, 1, 4, 0),
        (_IF_NOT, 2, 0, 0, nodes.MAJOR),
        (_LOAD32, 7, 1, 8, 0),
        (_IF_AT_LEAST, 7, 0, 0, nodes.FIRST_CONTROL_MINOR),
        (_CALL, 0, 0, 0, _UID_AND_GID),
        (_COPY32, 0, 0, 0, 0),
        (_IF_BELOW, 0, 0, 0, first_user),
        (_CALL, 0, 0, 0, _CGROUP),
        *allow_if_listed,
        (_LOAD64_IMMEDIATE, 7, 0, 0, 0),
        (0, 0, 0, 0, EVERY_GPU >> 32),
    ]
    for level in range(1, levels + 1):
        rows += [(_SET, 1, 0, 0, level), (_CALL, 0, 0, 0, _ANCESTOR), *allow_if_listed]
    rows += [(_SET, 0, 0, 0, 0), (_EXIT, 0, 0, 0, 0)]
    allow = len(rows)
    rows += [(_SET, 0, 0, 0, 1), (_EXIT, 0, 0, 0, 0)]
    jumps = (_IF_EQUAL, _IF_AT_LEAST, _IF_NOT, _IF_BELOW)
    return b"".join(
        struct.pack("<BBhi", code, source << 4 | target, allow - at - 1 if code in jumps else offset, constant)
        for at, (code, target, source, offset, constant) in enumerate(rows)
    )


class Fence:
    """The filter on one cgroup. It lives in the kernel, so it needs no process, and is gone after a reboot."""

    def __init__(self, rules: int) -> None:
        self._rules = rules

    def __del__(self) -> None:
        os.close(self._rules)

    @classmethod
    def find(cls, scope: str) -> "Fence | None":
        with suppress(FileNotFoundError), _filters(scope) as (_, programs):
            return cls(bpf.map_of(programs[-1])) if programs else None
        return None

    @classmethod
    def new(cls) -> "Fence":
        with suppress(OSError, ValueError):  # Before Linux 5.11, maps count against this limit.
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        return cls(bpf.new_set(_NAME, _KEY.size, _CAPACITY))

    def attach(self, scope: str, first_user: int) -> None:
        """An older filter there is taken down only once this one stands."""
        program = bpf.load(_NAME, _program(self._rules, first_user, _DEEPEST_EXEMPTION * self.can_exempt()))
        try:
            with _filters(scope) as (cgroup, older):
                bpf.attach(cgroup, program)
                for each in older:
                    bpf.detach(cgroup, each)
        finally:
            os.close(program)

    def can_exempt(self) -> bool:
        """Device filters can ask for a cgroup's ancestors from Linux 6.1 on."""
        try:
            os.close(bpf.load(_NAME, _program(self._rules, 1, 1)))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
        return True

    def allow(self, rules: Iterable[DeviceRule]) -> None:
        for rule in rules:
            bpf.add(self._rules, _KEY.pack(*rule))

    def revoke(self, rules: Iterable[DeviceRule]) -> None:
        """The filter acts at open(2) alone, so a descriptor that is open already goes on working."""
        for rule in rules:
            bpf.discard(self._rules, _KEY.pack(*rule))

    def rules(self) -> set[DeviceRule]:
        return set(map(_KEY.unpack, bpf.keys(self._rules, _KEY.size)))

    def exempts(self, cgroup: str) -> bool:
        listed = (bpf.contains(self._rules, _KEY.pack(identity(each), EVERY_GPU)) for each in cgroups.lineage(cgroup))
        return any(listed) and self.can_exempt()


def take_down(scope: str) -> None:
    with suppress(FileNotFoundError), _filters(scope) as (cgroup, programs):
        for program in programs:
            bpf.detach(cgroup, program)


def identity(cgroup: str) -> int:
    """The id that the filter sees, which is never reused. 0, which it never sees, for a cgroup that is gone."""
    handle, mount = ctypes.create_string_buffer(struct.pack("=IiQ", 8, 0, 0)), ctypes.c_int()
    failed = linux.libc.name_to_handle_at(-1, os.fsencode(cgroups.folder(cgroup)), handle, ctypes.byref(mount), 0)
    return 0 if failed else int(struct.unpack_from("=Q", handle, 8)[0])


@contextmanager
def _filters(scope: str) -> Iterator[tuple[int, list[int]]]:
    with ExitStack() as stack:
        cgroup = os.open(cgroups.folder(scope), os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, cgroup)
        programs = bpf.attached(cgroup, _NAME)
        for program in programs:
            stack.callback(os.close, program)
        yield cgroup, programs
