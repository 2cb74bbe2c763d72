"""Checks of each GPU: whether jobs can get it, its health, and its modes."""

from collections.abc import Iterator

from gpurun.doctor.findings import OK, PROBLEM, WARNING, Finding
from gpurun.driver import admin_advice, devices
from gpurun.driver.wording import PROHIBITED
from gpurun.model.gpu import Gpu
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.state import bookings, explain
from gpurun.state.snapshot import Snapshot
from gpurun.text import printable


def examine(snapshot: Snapshot) -> Iterator[Finding]:
    """The warnings and problems of all the GPUs."""
    cards = [gpu for gpu in snapshot.gpus if gpu.instance is None]
    for gpu in snapshot.gpus:
        yield from _availability(gpu)
    for gpu in cards:
        yield from _health(gpu)
    yield from _unmanaged_processes(snapshot)
    if unlisted := [gpu for gpu in snapshot.gpus if not gpu.lists_processes]:
        message = f"the driver lists none for GPU {devices.labels(unlisted)}, so use is judged by memory and load"
        yield Finding("processes", WARNING, message, "If an idle GPU is shown as unmanaged, raise idle_memory.")
    if not_persistent := [gpu for gpu in cards if gpu.persistent is False]:
        labels = devices.labels(not_persistent)
        message = f"persistence mode is off for GPU {labels}, which can add seconds to every launch"
        yield Finding("persistence", WARNING, message, admin_advice.ENABLE_PERSISTENCE)


def booking_rules(snapshot: Snapshot, *, enforced: bool) -> Iterator[Finding]:
    rules = {gpu.label: bookings.rule_on(gpu, snapshot.policy, enforced=enforced) for gpu in snapshot.gpus}
    return (Finding("memory", OK, text) for text in bookings.sentences(rules))


def _availability(gpu: Gpu) -> Iterator[Finding]:
    default_mode = admin_advice.default_mode_command(gpu)
    if gpu.drained:
        yield Finding("gpus", WARNING, f"GPU {gpu.label} {printable(gpu.fault or '')}", f"gpuctl resume {gpu.label}")
    elif gpu.fault == PROHIBITED:
        yield Finding("compute mode", WARNING, f"GPU {gpu.label} {gpu.fault}", default_mode)
    elif gpu.fault and gpu.fault != gpu.unfit:
        yield Finding("gpus", PROBLEM, f"GPU {gpu.label} {gpu.fault}", admin_advice.AFTER_A_FAULT)
    elif gpu.one_context:
        message = f"GPU {gpu.label} allows only one process at a time, so it is never shared"
        yield Finding("compute mode", WARNING, message, f"To allow sharing: {default_mode}")


def _health(gpu: Gpu) -> Iterator[Finding]:
    details = f"For details: {admin_advice.details_command(gpu)}"
    for problem in gpu.health:
        message = f"GPU {gpu.label} {problem}"
        if problem == gpu.unfit:
            fix = (
                f"{details}. Once its jobs have ended, {admin_advice.repair(gpu, problem)}. To let jobs use it anyway, "
                f'set ignore_health = ["{gpu.uuid}"] under [policy] in a config.d file.'
            )
            yield Finding("health", PROBLEM, f"{message}, so it gets no new jobs", fix)
        elif not gpu.fault:
            effect = "Jobs are given other GPUs first." if gpu.ecc_errors else "Jobs can still use it."
            yield Finding("health", WARNING, message, f"{effect} {details}")
        elif problem != gpu.fault:  # The fault itself has been reported already.
            yield Finding("health", WARNING, message, details)


def _unmanaged_processes(snapshot: Snapshot) -> Iterator[Finding]:
    states = gpu_states_of_machine(snapshot.gpus, list(snapshot.tickets.values()), snapshot.policy, snapshot.now)
    for state in states.values():
        if state.unmanaged_processes:
            processes = "; ".join(map(explain.unmanaged_process, state.unmanaged_processes))
            yield Finding("unmanaged", WARNING, f"GPU {state.gpu.label} is busy with {processes}", explain.IGNORE_HINT)
