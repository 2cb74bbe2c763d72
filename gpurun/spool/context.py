"""The part of a process's context that lasts from one login or boot to the next, and decides where a job may run."""

import hashlib
import os
import re
from typing import NamedTuple

from gpurun.host import system
from gpurun.protocol import context

# The kernel makes these namespaces at boot, with numbers up to this one. Those made later have higher numbers.
_LAST_INITIAL_NAMESPACE = 0xF0000002
_ONLY_IN_INITIAL_NETWORK = "/proc/sys/net/core/netdev_max_backlog"  # Older kernels give that one no fixed number.
_LOGIN_CGROUP = (
    r"(/system\.slice)?/(system-)?(cronie|crond?|atd|sshd?|getty)([.@][^/]*)?\.(service|slice)(/.*)?$"
    r"|/(user\.slice|user-\d+\.slice|user@\d+\.service|session-[^/]+\.scope|init\.scope)(/.*)?$"
    r"|/(gpurun-job-\d+|gpurun-outside)(/.*)?$|/$"
)


class Context(NamedTuple):
    """Two digests. A job runs only in its own `place`. Under other `terms`, it runs only if its owner releases it."""

    place: str  # The container, the sandbox and the batch allocation.
    terms: str  # The groups, capabilities, hard limits and niceness.


def own() -> Context:
    pid = os.getpid()
    status = context.status_lines(pid)
    confinement = [line for line in status if line.startswith((b"NoNewPrivs:", b"Seccomp"))]
    variables = [name + b"=" + os.environb.get(name, b"") for name in context.ALLOCATION_VARIABLES]
    place = [*confinement, context.read(pid, "attr/current"), *_namespaces(), _root(), *_cgroups(pid), *variables]
    return Context(_digest(place), _digest([*status, context.limits_and_niceness(pid)]))


def _namespaces() -> list[bytes]:
    """Those that are not the machine's own."""
    private = []
    for kind in context.NAMESPACES:
        try:
            number = os.stat(f"/proc/self/ns/{kind}").st_ino
        except OSError:  # This kernel lacks that kind.
            continue
        is_initial_network = kind == "net" and os.path.exists(_ONLY_IN_INITIAL_NETWORK)
        if number > _LAST_INITIAL_NAMESPACE and not is_initial_network:
            private.append(f"{kind} {number}".encode())
    return private


def _root() -> bytes:
    """This tells a container from a later one that has been given the same numbers for its namespaces."""
    mount = system.mounts().get("/")
    layers = re.findall(r"upperdir=[^,]*", mount.options) if mount else []
    return os.fsencode(f"{os.stat('/').st_ino} {mount.kind if mount else ''} {layers}")


def _cgroups(pid: int) -> list[bytes]:
    """The cgroups, without the parts that differ between logins."""
    paths = (os.fsdecode(line).split(":", 2)[-1] for line in context.read(pid, "cgroup").splitlines())
    return sorted({os.fsencode(re.sub(_LOGIN_CGROUP, "", path)) for path in paths} - {b""})


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
