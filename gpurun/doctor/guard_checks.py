"""`gpuctl doctor`, for the guard: what it does to programs that use NVML."""

import os

from gpurun.doctor import probes
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.driver.variables import GUARD_VARIABLE

CHECK = "guard and NVML"
USE_THE_PREFIX = "Start such programs with gpurun. torch.cuda.device_count() and pynvml use NVML."


def examine(library: str) -> Finding:
    """Run a program that only uses NVML under the guard `library`. If all is well, that takes no lease."""
    settings = {GUARD_VARIABLE: library, "GPURUN_WAIT": "0", "GPURUN_QUIET": "1"}
    try:
        with probes.running(probes.command("nvml_probe"), settings) as (_, answer):
            pass
    except probes.NoFreeGpu:
        return _takes_leases()
    except probes.ProbeFailed as error:
        return failure(CHECK, error)
    if answer["job"] != int(os.environ.get("GPURUN_JOB", 0)):
        return _takes_leases()
    if not answer["guard_called"]:
        return Finding(CHECK, OK, "NVML does not call the guard on this driver")
    effect = "is not guarded" if answer["cuda_started"] else "may not be guarded"
    message = f"NVML calls the guard here. It takes no lease, but a program that uses NVML before CUDA {effect}"
    return Finding(CHECK, WARNING, message, USE_THE_PREFIX)


def _takes_leases() -> Finding:
    message = "the guard makes programs that only use NVML, such as monitors, queue for a GPU"
    fix = (
        "If it was built by an older gpurun, run gpuctl shell-init or gpuctl install again. "
        "Otherwise please report it, with the file from: gpuctl doctor --report FILE"
    )
    return Finding(CHECK, PROBLEM, message, fix)
