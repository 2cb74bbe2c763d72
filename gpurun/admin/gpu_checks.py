"""`gpuctl doctor`, for each GPU: why it is not granted, its health, and its modes."""

from collections.abc import Iterator

from gpurun.admin.findings import PROBLEM, WARNING, Finding
from gpurun.keeper import explain
from gpurun.keeper.machine import Survey
from gpurun.model.gpu import PROHIBITED, Gpu
from gpurun.policy import devices
from gpurun.policy.seats import seat_all
from gpurun.text import printable


def examine(survey: Survey) -> Iterator[Finding]:
    cards = [gpu for gpu in survey.gpus if gpu.instance is None]
    for gpu in survey.gpus:
        yield from _availability(gpu)
    for gpu in cards:
        yield from _health(gpu)
    for seat in seat_all(survey.gpus, list(survey.tickets.values()), survey.policy, survey.now).values():
        if seat.strangers:
            message = f"GPU {seat.gpu.label} is busy with {'; '.join(map(explain.unmanaged_process, seat.strangers))}"
            yield Finding("unmanaged", WARNING, message, explain.IGNORE_HINT)
    if unlisted := [gpu for gpu in survey.gpus if not gpu.lists_processes]:
        message = f"the driver lists none for GPU {devices.labels(unlisted)}, so use is judged by memory and load"
        yield Finding("processes", WARNING, message, "If an idle GPU is shown as unmanaged, raise idle_memory.")
    if cold := [gpu for gpu in cards if gpu.persistent is False]:
        message = f"it is off for GPU {devices.labels(cold)}, which can add seconds to every launch"
        cure = "sudo systemctl enable --now nvidia-persistenced, or: sudo nvidia-smi -pm 1"
        yield Finding("persistence", WARNING, message, cure)


def _availability(gpu: Gpu) -> Iterator[Finding]:
    default_mode = f"sudo nvidia-smi -i {gpu.index} -c DEFAULT"
    if gpu.drained:
        yield Finding("gpus", WARNING, f"GPU {gpu.label} {printable(gpu.fault or '')}", f"gpuctl resume {gpu.label}")
    elif gpu.fault == PROHIBITED:
        yield Finding("compute mode", WARNING, f"GPU {gpu.label} {gpu.fault}", default_mode)
    elif gpu.fault and gpu.fault != gpu.unfit:
        cure = "Look for Xid errors in dmesg. It usually takes a reboot. The other GPUs are still granted."
        yield Finding("gpus", PROBLEM, f"GPU {gpu.label} {gpu.fault}", cure)
    elif gpu.one_context:
        message = f"GPU {gpu.label} admits one process at a time, so it is never shared"
        yield Finding("compute mode", WARNING, message, f"To allow sharing: {default_mode}")


def _health(gpu: Gpu) -> Iterator[Finding]:
    for problem in gpu.health:
        message = f"GPU {gpu.label} {problem}"
        if problem == gpu.unfit:
            repair = "reboot" if "reboot" in problem else f"reset it (sudo nvidia-smi -r -i {gpu.index}) or reboot"
            cure = (
                f"For details: nvidia-smi -q -i {gpu.index}. Once its jobs have ended, {repair}. To grant it anyway, "
                f'set ignore_health = ["{gpu.uuid}"] under [policy] in a config.d file.'
            )
            yield Finding("health", PROBLEM, f"{message}, so it gets no new jobs", cure)
        elif problem != gpu.fault:
            granted = "It is granted last." if gpu.ecc_errors else "It is still granted."
            cure = f"For details: nvidia-smi -q -i {gpu.index}"
            yield Finding("health", WARNING, message, cure if gpu.fault else f"{granted} {cure}")
