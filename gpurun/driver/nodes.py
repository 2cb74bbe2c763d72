"""The driver's device nodes."""

import os
from contextlib import suppress

from gpurun.host.system import boot_id, hides_other_users, pid_namespace


def view() -> str:
    """Equal for processes to which the driver would give the same answer."""
    nodes = []
    for folder in ("/dev", "/dev/nvidia-caps"):
        with suppress(OSError):
            names = (name for name in os.listdir(folder) if name.startswith("nvidia") and name[-1].isdigit())
            nodes += [name for name in sorted(names) if os.access(f"{folder}/{name}", os.R_OK)]  # Obeys device cgroups.
    sight = os.geteuid() if hides_other_users() else "all"
    return " ".join(map(str, (boot_id(), pid_namespace(), sight, *nodes)))
