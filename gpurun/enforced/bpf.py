"""The few calls of bpf(2) that a cgroup device filter needs. Each raises OSError."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from gpurun.host import linux

_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}

# From linux/bpf.h.
_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_ATTACH = 8
_DETACH = 9
_PROG_BY_ID = 13
_MAP_BY_ID = 14
_INFO = 15
_QUERY = 16
_HASH = 1
_NO_PREALLOC = 1
_DEVICE_PROGRAM = 15
_DEVICE_HOOK = 6
_ALLOW_MULTI = 2  # Our filter runs beside those of systemd and container engines, and an open must pass them all.
_MAX_ATTACHED = 64
_INSTRUCTION_SIZE = 8
_QUERY_COUNT_OFFSET = 24  # Of `prog_cnt`, in the attributes of a query.
_INFO_NAME = slice(64, 80)  # `name`, in struct bpf_prog_info.


def _call(command: int, layout: str, *fields: object) -> tuple[int, bytes]:
    """Call bpf(2), and return its result and the attributes as the kernel left them.

    `layout` is the attributes' format for `struct`. A buffer among `fields` is passed as its address.
    """
    machine = os.uname().machine
    number = _SYSCALLS.get(machine)
    if number is None:
        raise OSError(errno.ENOSYS, f"bpf is not known on {machine}")
    values = [ctypes.addressof(field) if isinstance(field, ctypes.Array) else field for field in fields]
    packed = struct.pack(f"={layout}", *values)
    attributes = _buffer(packed)
    result = linux.syscall(number, command, attributes, len(packed))
    return result, attributes.raw


def _buffer(data: bytes) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(data, len(data))


def new_set(name: str, key_size: int, capacity: int) -> int:
    """Create a hash map whose values do not matter, and return its descriptor."""
    return _call(_MAP_CREATE, "7I16s", _HASH, key_size, 1, capacity, _NO_PREALLOC, 0, 0, name.encode())[0]


def add(fd: int, key: bytes) -> None:
    _call(_UPDATE, "I4xQQQ", fd, _buffer(key), _buffer(b"\1"), 0)


def discard(fd: int, key: bytes) -> None:
    with suppress(FileNotFoundError):
        _call(_DELETE, "I4xQ", fd, _buffer(key))


def contains(fd: int, key: bytes) -> bool:
    with suppress(FileNotFoundError):
        _call(_LOOKUP, "I4xQQ", fd, _buffer(key), _buffer(b"\0"))
        return True
    return False


def keys(fd: int, size: int) -> Iterator[bytes]:
    """The keys of a set, each of `size` bytes. Some may come twice if others are deleted meanwhile."""
    key: object = 0  # A null pointer asks for the first key.
    with suppress(FileNotFoundError):  # There is no further key.
        while True:
            next_key = _buffer(bytes(size))
            _call(_NEXT_KEY, "I4xQQ", fd, key, next_key)
            yield next_key.raw
            key = next_key


def load(name: str, code: bytes) -> int:
    """Load a device filter into the kernel, and return its descriptor."""
    fields = _DEVICE_PROGRAM, len(code) // _INSTRUCTION_SIZE, _buffer(code), _buffer(b"Dual MIT/GPL\0"), name.encode()
    return _call(_PROG_LOAD, "IIQQ24x16s", *fields)[0]


def attach(cgroup: int, program: int) -> None:
    """Attach a filter to a cgroup. It stays attached, and keeps its maps, when every descriptor is closed."""
    _call(_ATTACH, "4I", cgroup, program, _DEVICE_HOOK, _ALLOW_MULTI)


def detach(cgroup: int, program: int) -> None:
    _call(_DETACH, "3I", cgroup, program, _DEVICE_HOOK)


def attached(cgroup: int, name: str) -> list[int]:
    """Descriptors of the filters with this name on a cgroup, the oldest first."""
    ids = (ctypes.c_uint32 * _MAX_ATTACHED)()
    # Newer kernels write further fields back, whatever size they are told.
    answer = _call(_QUERY, "4IQI100x", cgroup, _DEVICE_HOOK, 0, 0, ids, len(ids))[1]
    programs = []
    count = struct.unpack_from("I", answer, _QUERY_COUNT_OFFSET)[0]
    for program_id in ids[:count]:
        with suppress(FileNotFoundError):  # It has been detached since the query.
            program = _call(_PROG_BY_ID, "I", program_id)[0]
            if _info(program, bytes(_INFO_NAME.stop))[_INFO_NAME].rstrip(b"\0") == name.encode():
                programs.append(program)
            else:
                os.close(program)
    return programs


def map_of(program: int) -> int:
    """A descriptor of a program's one map."""
    ids = (ctypes.c_uint32 * 1)()
    _info(program, struct.pack("=52xIQ", len(ids), ctypes.addressof(ids)))
    return _call(_MAP_BY_ID, "I", ids[0])[0]


def _info(fd: int, template: bytes) -> bytes:
    """A program's struct bpf_prog_info, which the kernel fills in starting from `template`."""
    answer = _buffer(template)
    _call(_INFO, "IIQ", fd, len(template), answer)
    return answer.raw
