"""The texts of `gpuctl doctor` and `gpuctl install` that name NVIDIA's tools and libraries."""

from gpurun.model.gpu import Gpu

# The names of two checks. They are released, because `gpuctl doctor --json` prints them.
MONITOR_CHECK = "guard and NVML"
AFTER_MONITOR_CHECK = "guard after NVML"

MONITOR_SKIPS_GUARD = "NVML does not call the guard on this driver"
MONITOR_CALLS_GUARD = "NVML calls the guard on this driver, without taking a lease"
MONITOR_TAKES_LEASE = "the guard makes programs that only use NVML, such as monitors, queue for a GPU"
MONITOR_THEN_CUDA = "a program that uses NVML before CUDA"
AFTER_MONITOR_FIX = "Start such programs with gpurun. torch.cuda.device_count() and pynvml use NVML."

SAME_ORDER = "CUDA numbers the GPUs as nvidia-smi does"
ENABLE_PERSISTENCE = "sudo systemctl enable --now nvidia-persistenced, or: sudo nvidia-smi -pm 1"
AFTER_A_FAULT = "Look for Xid errors in dmesg. A reboot is usually needed. Jobs can still use the other GPUs."
FENCE_HIDES_GPUS = (
    "Without a lease, nvidia-smi and nvcc -arch=native will see no GPU. To look at the GPUs, users can run gpuctl "
    "status or gpuctl top. To compile, they can run gpurun -s nvcc -arch=native, or name the architecture, as in "
    "-arch=sm_90."
)


def default_mode_command(gpu: Gpu) -> str:
    """The command that lets any number of processes use the GPU."""
    return f"sudo nvidia-smi -i {gpu.index} -c DEFAULT"


def details_command(gpu: Gpu) -> str:
    """The command that prints all that the driver knows about the GPU."""
    return f"nvidia-smi -q -i {gpu.index}"


def repair(gpu: Gpu, problem: str) -> str:
    """What to do about a health problem that takes the GPU out of service."""
    if "reboot" in problem:
        return "reboot"
    return f"reset it (sudo nvidia-smi -r -i {gpu.index}) or reboot"
