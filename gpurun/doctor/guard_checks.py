"""The check of what the guard does to programs that only monitor the GPUs."""

import os

from gpurun.doctor import probes
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.driver import admin_advice, probe_programs
from gpurun.driver.admin_advice import MONITOR_CHECK
from gpurun.driver.variables import GUARD_VARIABLE


def examine(library: str) -> Finding:
    """Run a monitoring program under the guard at `library`. If all is well, the program takes no lease."""
    variables = {GUARD_VARIABLE: library, "GPURUN_WAIT": "0", "GPURUN_QUIET": "1"}
    try:
        with probes.running(probe_programs.command(probe_programs.monitor), variables) as probe:
            answer = probe.answer
    except probes.NoFreeGpu:
        return _monitors_take_leases()
    except probes.ProbeFailed as error:
        return failure(MONITOR_CHECK, error)
    if answer["job"] != int(os.environ.get("GPURUN_JOB", 0)):
        return _monitors_take_leases()
    if not answer["guard_called"]:
        return Finding(MONITOR_CHECK, OK, admin_advice.MONITOR_SKIPS_GUARD)
    effect = "is not guarded" if answer["cuda_started"] else "may not be guarded"
    message = f"{admin_advice.MONITOR_CALLS_GUARD}, so {admin_advice.MONITOR_THEN_CUDA} {effect}"
    return Finding(MONITOR_CHECK, WARNING, message, admin_advice.AFTER_MONITOR_FIX)


def _monitors_take_leases() -> Finding:
    fix = (
        "If the guard was built by an older gpurun, run gpuctl shell-init or gpuctl install again. "
        "Otherwise please report this, with the file from: gpuctl doctor --report FILE"
    )
    return Finding(MONITOR_CHECK, PROBLEM, admin_advice.MONITOR_TAKES_LEASE, fix)
