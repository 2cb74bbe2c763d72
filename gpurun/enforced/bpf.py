"""The few calls of bpf(2) that a cgroup device filter needs. Each raises OSError."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from gpurun.host import linux

_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_ATTACH, _DETACH, _PROG_BY_ID, _MAP_BY_ID, _INFO, _QUERY = 8, 9, 13, 14, 15, 16
_HASH, _NO_PREALLOC = 1, 1
_DEVICE_PROGRAM, _DEVICE_HOOK = 15, 6
_ALLOW_MULTI = 2  # Beside the filters of systemd and container engines: an open must pass them all.
_MAX_ATTACHED = 64
_INFO_NAME = slice(64, 80)


def _call(command: int, layout: str, *fields: object) -> tuple[int, bytes]:
    """The result, and the attributes as the kernel left them. A buffer among `fields` stands for its address."""
    if (number := _SYSCALLS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"bpf is not known on {os.uname().machine}")
    packed = struct.pack(f"={layout}", *(ctypes.addressof(f) if isinstance(f, ctypes.Array) else f for f in fields))
    attributes = _buffer(packed)
    result = linux.syscall(number, command, attributes, len(packed))
    return result, attributes.raw


def _buffer(data: bytes) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(data, len(data))


def new_set(name: str, key_size: int, capacity: int) -> int:
    """A hash map whose values do not matter."""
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
    """Some may come twice if others are deleted meanwhile."""
    key: object = 0
    with suppress(FileNotFoundError):
        while True:
            following = _buffer(bytes(size))
            _call(_NEXT_KEY, "I4xQQ", fd, key, following)
            yield following.raw
            key = following


def load(name: str, code: bytes) -> int:
    fields = _DEVICE_PROGRAM, len(code) // 8, _buffer(code), _buffer(b"Dual MIT/GPL\0"), name.encode()
    return _call(_PROG_LOAD, "IIQQ24x16s", *fields)[0]


def attach(cgroup: int, program: int) -> None:
    """It stays attached, and keeps its maps, when every descriptor is closed."""
    _call(_ATTACH, "4I", cgroup, program, _DEVICE_HOOK, _ALLOW_MULTI)


def detach(cgroup: int, program: int) -> None:
    _call(_DETACH, "3I", cgroup, program, _DEVICE_HOOK)


def attached(cgroup: int, name: str) -> list[int]:
    """Descriptors of the filters with this name on a cgroup, the oldest first."""
    ids = (ctypes.c_uint32 * _MAX_ATTACHED)()
    # Newer kernels write further fields back, whatever size they are told.
    answer = _call(_QUERY, "4IQI100x", cgroup, _DEVICE_HOOK, 0, 0, ids, len(ids))[1]
    found = []
    for number in ids[: struct.unpack_from("I", answer, 24)[0]]:
        with suppress(FileNotFoundError):  # Detached since.
            program = _call(_PROG_BY_ID, "I", number)[0]
            if _info(program, bytes(80))[_INFO_NAME].rstrip(b"\0") == name.encode():
                found.append(program)
            else:
                os.close(program)
    return found


def map_of(program: int) -> int:
    """A descriptor of a program's one map."""
    ids = (ctypes.c_uint32 * 1)()
    _info(program, struct.pack("=52xIQ", len(ids), ctypes.addressof(ids)))
    return _call(_MAP_BY_ID, "I", ids[0])[0]


def _info(fd: int, question: bytes) -> bytes:
    answer = _buffer(question)
    _call(_INFO, "IIQ", fd, len(question), answer)
    return answer.raw
