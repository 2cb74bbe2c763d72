"""Fixed paths. Every copy of gpurun, of any version, finds what `gpuctl install` has installed by these."""

import os

HOME = "/usr/local/lib/gpurun"
LAUNCHER = f"{HOME}/launcher"
MANIFEST = f"{HOME}/manifest.json"
ENFORCED_LEDGER = "/var/lib/gpurun"
ROOT_LOGS = f"{ENFORCED_LEDGER}/logs"
JOB_CGROUP = "gpurun-job-"  # Followed by the job's id.


def is_enforced() -> bool:
    """Whether this process must use root's ledger.

    A sandbox has a ledger of its own. That opens no real GPU to it, because the kernel enforces the fence.
    """
    return os.path.exists(LAUNCHER) and "GPURUN_SANDBOX" not in os.environ


def state_folder() -> str:
    """This user's folder for logs."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(os.path.join(state, "gpurun"))
