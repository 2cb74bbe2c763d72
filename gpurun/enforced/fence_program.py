"""The fence's BPF program, which the kernel runs whenever a process in the fenced cgroups accesses a device."""

import struct
from typing import NamedTuple

from gpurun.driver import nodes

EVERY_GPU = 1 << 32  # In place of a minor: this cgroup, with all that is beneath it, is exempt.

# From linux/bpf.h: operations, helper functions, and the fields of struct bpf_cgroup_dev_ctx.
_LOAD32, _LOAD64_IMMEDIATE, _STORE64 = 0x61, 0x18, 0x7B
_SET, _COPY, _COPY32, _ADD, _AND = 0xB7, 0xBF, 0xBC, 0x07, 0x57
_IF_EQUAL, _IF_AT_LEAST, _IF_NOT_EQUAL, _IF_BELOW = 0x15, 0x35, 0x55, 0xA5
_CALL, _EXIT = 0x85, 0x95
_LOOKUP, _UID_AND_GID, _CGROUP, _ANCESTOR = 1, 15, 80, 123
_ACCESS_FIELD, _MAJOR_FIELD, _MINOR_FIELD = 0, 4, 8
_CHARACTER_DEVICE = 2
_READ_OR_WRITE = 6 << 16
_MAP_DESCRIPTOR = 1

_JUMPS = (_IF_EQUAL, _IF_AT_LEAST, _IF_NOT_EQUAL, _IF_BELOW)
_FRAME = 10  # The register that points to the top of the stack.


class _Instruction(NamedTuple):
    """A BPF instruction. `target` and `source` are registers. Calls take r1 and r2, and return in r0."""

    operation: int
    target: int = 0
    source: int = 0
    offset: int = 0
    constant: int = 0


def assemble(rules_fd: int, first_user: int, depth: int) -> bytes:
    """The program's code. It looks for exemptions in the top `depth` levels of the cgroup tree.

    It is a series of tests, each of which jumps to the end to allow the access. An access that passes none is denied.
    """
    program = [
        *_allow_unless_opening_a_gpu(),
        _Instruction(_CALL, constant=_UID_AND_GID),
        _Instruction(_COPY32, 0, 0),  # The uid is the lower half.
        _Instruction(_IF_BELOW, 0, constant=first_user),
        _Instruction(_CALL, constant=_CGROUP),
        *_allow_if_listed(rules_fd),
        *_load64(7, EVERY_GPU),
    ]
    for level in range(1, depth + 1):
        program += [_Instruction(_SET, 1, constant=level), _Instruction(_CALL, constant=_ANCESTOR)]
        program += _allow_if_listed(rules_fd)
    program += _return(0)
    allow = len(program)
    program += _return(1)

    code = b""
    for position, (operation, target, source, offset, constant) in enumerate(program):
        if operation in _JUMPS:
            offset = allow - position - 1
        code += struct.pack("<BBhi", operation, source << 4 | target, offset, constant)
    return code


def _allow_unless_opening_a_gpu() -> list[_Instruction]:
    """Allow every access except reading or writing a GPU's node. This leaves the minor in r7."""
    return [
        _Instruction(_LOAD32, 2, 1, _ACCESS_FIELD),  # The access is the upper half, and the kind of device the lower.
        _Instruction(_COPY, 3, 2),
        _Instruction(_AND, 3, constant=0xFFFF),
        _Instruction(_IF_NOT_EQUAL, 3, constant=_CHARACTER_DEVICE),
        _Instruction(_AND, 2, constant=_READ_OR_WRITE),
        _Instruction(_IF_EQUAL, 2, constant=0),  # mknod, which the driver's setuid helper does for any user.
        _Instruction(_LOAD32, 2, 1, _MAJOR_FIELD),
        _Instruction(_IF_NOT_EQUAL, 2, constant=nodes.MAJOR),
        _Instruction(_LOAD32, 7, 1, _MINOR_FIELD),
        _Instruction(_IF_AT_LEAST, 7, constant=nodes.FIRST_CONTROL_MINOR),
    ]


def _allow_if_listed(rules_fd: int) -> list[_Instruction]:
    """Allow the access if there is a rule for the cgroup in r0 and the minor in r7."""
    return [
        _Instruction(_STORE64, _FRAME, 0, -16),
        _Instruction(_STORE64, _FRAME, 7, -8),
        *_load64(1, rules_fd, source=_MAP_DESCRIPTOR),
        _Instruction(_COPY, 2, _FRAME),
        _Instruction(_ADD, 2, constant=-16),
        _Instruction(_CALL, constant=_LOOKUP),
        _Instruction(_IF_NOT_EQUAL, 0, constant=0),
    ]


def _load64(target: int, value: int, source: int = 0) -> list[_Instruction]:
    """Load a 64-bit constant, which takes two instructions: one for each half."""
    return [
        _Instruction(_LOAD64_IMMEDIATE, target, source, constant=value & 0xFFFFFFFF),
        _Instruction(0, constant=value >> 32),
    ]


def _return(value: int) -> list[_Instruction]:
    return [_Instruction(_SET, 0, constant=value), _Instruction(_EXIT)]
