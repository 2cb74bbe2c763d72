"""`gpuctl doctor`, for each GPU: why it is not granted, its health, and its modes."""

from collections.abc import Iterator

from gpurun.doctor.findings import PROBLEM, WARNING, Finding
from gpurun.driver import devices
from gpurun.driver.compute_modes import PROHIBITED
from gpurun.model.gpu import Gpu
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.state import explain
from gpurun.state.snapshot import Snapshot
from gpurun.text import printable


def examine(snapshot: Snapshot) -> Iterator[Finding]:
    cards = [gpu for gpu in snapshot.gpus if gpu.instance is None]
    for gpu in snapshot.gpus:
        yield from _availability(gpu)
    for gpu in cards:
        yield from _health(gpu)
    for gpu_state in gpu_states_of_machine(
        snapshot.gpus, list(snapshot.tickets.values()), snapshot.policy, snapshot.now
    ).values():
        if gpu_state.unmanaged_processes:
            message = f"GPU {gpu_state.gpu.label} is busy with {'; '.join(map(explain.unmanaged_process, gpu_state.unmanaged_processes))}"
            yield Finding("unmanaged", WARNING, message, explain.IGNORE_HINT)
    if unlisted := [gpu for gpu in snapshot.gpus if not gpu.lists_processes]:
        message = f"the driver lists none for GPU {devices.labels(unlisted)}, so use is judged by memory and load"
        yield Finding("processes", WARNING, message, "If an idle GPU is shown as unmanaged, raise idle_memory.")
    if cold := [gpu for gpu in cards if gpu.persistent is False]:
        message = f"it is off for GPU {devices.labels(cold)}, which can add seconds to every launch"
        fix = "sudo systemctl enable --now nvidia-persistenced, or: sudo nvidia-smi -pm 1"
        yield Finding("persistence", WARNING, message, fix)


def _availability(gpu: Gpu) -> Iterator[Finding]:
    default_mode = f"sudo nvidia-smi -i {gpu.index} -c DEFAULT"
    if gpu.drained:
        yield Finding("gpus", WARNING, f"GPU {gpu.label} {printable(gpu.fault or '')}", f"gpuctl resume {gpu.label}")
    elif gpu.fault == PROHIBITED:
        yield Finding("compute mode", WARNING, f"GPU {gpu.label} {gpu.fault}", default_mode)
    elif gpu.fault and gpu.fault != gpu.unfit:
        fix = "Look for Xid errors in dmesg. It usually takes a reboot. The other GPUs are still granted."
        yield Finding("gpus", PROBLEM, f"GPU {gpu.label} {gpu.fault}", fix)
    elif gpu.one_context:
        message = f"GPU {gpu.label} admits one process at a time, so it is never shared"
        yield Finding("compute mode", WARNING, message, f"To allow sharing: {default_mode}")


def _health(gpu: Gpu) -> Iterator[Finding]:
    for problem in gpu.health:
        message = f"GPU {gpu.label} {problem}"
        if problem == gpu.unfit:
            repair = "reboot" if "reboot" in problem else f"reset it (sudo nvidia-smi -r -i {gpu.index}) or reboot"
            fix = (
                f"For details: nvidia-smi -q -i {gpu.index}. Once its jobs have ended, {repair}. To grant it anyway, "
                f'set ignore_health = ["{gpu.uuid}"] under [policy] in a config.d file.'
            )
            yield Finding("health", PROBLEM, f"{message}, so it gets no new jobs", fix)
        elif problem != gpu.fault:
            granted = "It is granted last." if gpu.ecc_errors else "It is still granted."
            fix = f"For details: nvidia-smi -q -i {gpu.index}"
            yield Finding("health", WARNING, message, fix if gpu.fault else f"{granted} {fix}")
