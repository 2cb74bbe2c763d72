"""A user's limits, and what is left of their budget, for `gpuctl status`."""

from gpurun.host import system, users
from gpurun.report.documents import LimitsStatus
from gpurun.scheduler.admission import max_time
from gpurun.state import budgets
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot


def status_of(uid: int, machine: Machine, snapshot: Snapshot) -> LimitsStatus | None:
    """None if no [limits] table applies to this user."""
    limits = machine.limits_of(uid)
    if limits is None:
        return None
    longest = max_time(snapshot.policy, limits)
    status: LimitsStatus = {
        "user": users.name_of(uid),
        "max_gpus": limits.max_gpus,
        "max_jobs": limits.max_jobs,
        "max_time": longest[0] if longest else None,
        "group": limits.group,
        "group_max_gpus": limits.group_max_gpus,
        "gpu_hours_per_week": limits.gpu_hours_per_week,
        "gpu_hours_used": None,
        "gpu_hours_left": None,
        "renews": None,
    }
    if limits.gpu_hours_per_week is not None and snapshot.week:
        status["gpu_hours_used"] = round(budgets.used(uid, snapshot) / 3600, 6)
        status["gpu_hours_left"] = round(budgets.left(uid, limits, snapshot) / 3600, 6)
        status["renews"] = round(snapshot.week.end + system.epoch())
    return status
