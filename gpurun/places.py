"""Where `gpuctl install` puts things. Every copy of gpurun, of any version, finds the installed one by these paths."""

import os

HOME = "/usr/local/lib/gpurun"
LAUNCHER = f"{HOME}/launcher"
MANIFEST = f"{HOME}/manifest.json"
ENFORCED_LEDGER = "/var/lib/gpurun"
JOB_CGROUP = "gpurun-job-"  # Followed by the id.
GUARD_VARIABLE = "CUDA_INJECTION64_PATH"  # Where CUDA finds the guard.


def is_enforced() -> bool:
    """A sandbox has a queue of its own. It gains nothing by that: the fence is the kernel's."""
    return os.path.exists(LAUNCHER) and "GPURUN_SANDBOX" not in os.environ
