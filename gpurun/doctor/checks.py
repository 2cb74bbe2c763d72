"""Running the checks of `gpuctl doctor` in order, and skipping those that depend on one that failed."""

import os
from collections.abc import Generator, Iterator, Sequence

from gpurun.client.mode import open_machine
from gpurun.config import files
from gpurun.doctor import (
    config_checks,
    gpu_checks,
    guard_checks,
    host_checks,
    install_checks,
    job_checks,
    ledger_checks,
)
from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding, failure
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.errors import GpurunError
from gpurun.install import guard_files, preflight
from gpurun.model.gpu import Gpu
from gpurun.report import double_bookings
from gpurun.report.observer import observe
from gpurun.state.machine import Machine
from gpurun.text import counted


def examine() -> Iterator[Finding]:
    """The findings of every check except the self-test."""
    enforce = None
    try:
        enforce = files.machine().enforce
    except GpurunError as error:
        yield failure("config", error)

    installation = list(install_checks.examine(enforce))
    yield from installation
    if any(finding.level == PROBLEM and finding.check in ("launcher", "fence") for finding in installation):
        return  # In enforced mode, the remaining checks need the launcher and the fence.

    gpus: Sequence[Gpu] = ()
    try:
        machine = open_machine(lenient=True)
        yield from ledger_checks.examine(machine.folder)
    except GpurunError as error:
        yield failure("ledger", error)
    else:
        gpus = yield from _examine_gpus_and_jobs(machine)
        yield from config_checks.examine(machine, gpus)
    yield from host_checks.examine(gpus)


def _examine_gpus_and_jobs(machine: Machine) -> Generator[Finding, None, Sequence[Gpu]]:
    """Yield the findings that need a reading from the driver. Return the GPUs, or none if the driver fails."""
    try:
        observation = observe(machine)
    except GpurunError as error:
        yield failure("driver", error)
        return ()
    reading, snapshot = observation
    device_count = counted(len(snapshot.gpus), "device")
    yield Finding("driver", OK, f"version {reading.driver}, CUDA {reading.cuda}, {device_count}")
    if not reading.has_health:
        message = "root's copy of gpurun is version 0.1.0, which ignores the GPUs' health, config.d and --prefer"
        yield Finding("install", WARNING, message, f"To upgrade it: {preflight.with_sudo('install')}")
    yield from gpu_checks.examine(snapshot)
    yield from gpu_checks.booking_rules(snapshot, enforced=machine.folder.root_only)
    guard = os.environ.get(GUARD_VARIABLE, "")
    if guard.endswith(guard_files.LIBRARY):
        yield guard_checks.examine(guard)
    for found in double_bookings.confirmed(machine, observation):
        yield Finding("double booking", PROBLEM, found["message"], found["cure"])
    yield from job_checks.examine(snapshot, cooperative=not machine.folder.root_only)
    return snapshot.gpus
