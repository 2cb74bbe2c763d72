"""The options and variables that give NVIDIA GPUs to a container."""

import re
from collections.abc import Iterable, Sequence

from gpurun.driver.variables import CONTAINER_MASK, INDEX_ORDER, MASK

DOCKER_WRAPPER = "nvidia-docker"
_CDI_PREFIX = "nvidia.com/gpu="  # CDI is the Container Device Interface.


def is_cdi_option(name: str, value: str) -> bool:
    """Whether an engine's option asks for a GPU by its CDI name."""
    return name == "--device" and value.startswith(_CDI_PREFIX)


def selects_gpus(name: str, value: str) -> bool:
    """Whether an engine's option chooses GPUs.

    That includes passing CUDA's mask: the host's indices mean nothing inside, where the GPUs are renumbered from 0.
    """
    if name in ("-e", "--env"):
        return value.partition("=")[0] in (CONTAINER_MASK, MASK)
    if name == "--device" and re.match(r"/dev/nvidia[0-9]", value):
        return True
    return name == "--gpus" or is_cdi_option(name, value)


def engine_options(uuids: Sequence[str], typed: Sequence[tuple[str, str]], use_cdi: bool) -> list[str]:
    """The options of `docker run` that give exactly these GPUs. `typed` has the user's, as names and values."""
    if use_cdi:
        options = [f"--device={_CDI_PREFIX}{uuid}" for uuid in uuids]
    else:
        options = [_gpus_option(uuids, [value for name, value in typed if name == "--gpus"])]
    if any(name == "--runtime" for name, _ in typed):  # NVIDIA's runtime takes its GPUs from this variable.
        options.append(f"--env={CONTAINER_MASK}={','.join(uuids)}")
    return options


def _gpus_option(uuids: Sequence[str], typed_values: Iterable[str]) -> str:
    """A --gpus option for these GPUs, with the first capabilities that the user asked for."""
    option = f'--gpus="device={",".join(uuids)}"'  # The value is CSV, so the quotes keep the list in one field.
    for value in typed_values:
        if capabilities := re.search(r'"capabilities=[^"]*"|capabilities=\w+', value):
            return f"{option},{capabilities[0]}"
    return option


def apptainer_variables(words: Sequence[str], mask: str, uuids: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to set inside the container that `words` starts, and those to set for Apptainer itself."""
    uuid_mask = ",".join(uuids)
    if "--nvccli" in words:  # It renumbers the GPUs, so the host's indices would be wrong.
        mask = uuid_mask
    return {MASK: mask, **INDEX_ORDER}, {CONTAINER_MASK: uuid_mask}
