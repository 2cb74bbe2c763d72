"""What is known of why a job's command has failed, beyond its exit status."""

from typing import NamedTuple

GPU_MEMORY = "gpu-memory"
HOST_MEMORY = "host-memory"
# Each kind, as the `detail` of a record has it.
WORDS = {GPU_MEMORY: "out of GPU memory", HOST_MEMORY: "the kernel's OOM killer"}


class Failure(NamedTuple):
    """Sizes are in bytes, for one GPU. A supervisor reports the first three fields, and the keeper adds the rest."""

    kind: str = ""  # Empty if only `neighbour` is known.
    requested: int | None = None  # The allocation that failed.
    in_use: int | None = None  # What the job had by then.
    capacity: int | None = None  # Of the smallest of its GPUs.
    largest: int | None = None  # The capacity of the machine's largest GPU.
    neighbour: str = ""  # Who had more of its GPU's memory than they were granted, as a sentence.

    @property
    def needed(self) -> int | None:
        """The least memory with which the job would have got past the allocation that failed."""
        return None if self.requested is None else self.requested + (self.in_use or 0)
