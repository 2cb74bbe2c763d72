"""How long the driver may take, and what a user who waits for it is told."""

# NVML may take this many times `driver_timeout` to start: without persistence mode, it starts every idle GPU afresh.
DRIVER_START_FACTOR = 6

# One answer may take this many times `driver_timeout`: to wait for a turn, start NVML, and read the GPUs and topology.
MAX_ANSWER_FACTOR = DRIVER_START_FACTOR + 1.5

SLOW = 4.0  # Seconds after which a user who is waiting for the driver is told so.
SLOW_NOTICE = (
    "waiting for the NVIDIA driver, which can take a minute to start without persistence mode. "
    "An administrator can turn that on: sudo nvidia-smi -pm 1"
)
