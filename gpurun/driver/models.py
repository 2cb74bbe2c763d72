"""Choosing GPUs by their model name or their memory size."""

import math
import re
from collections.abc import Sequence

from gpurun.model.gpu import Gpu
from gpurun.units import GIB

# Cards of these sizes, in GiB, can keep a sixteenth of their memory for ECC, and a little more for the driver.
_SIZES_WITH_INLINE_ECC = (8, 12, 16, 20, 24, 32, 48)
_LEAST_REPORTED = 0.92


def of_model(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs named by `text` as whole words, so that A10 is no A100. Looser matches count only if there are none."""
    text = text.lower()

    def has_whole(words: str, gpu: Gpu) -> bool:
        return re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", gpu.name.lower()) is not None

    return (
        [gpu for gpu in gpus if has_whole(text, gpu)]
        or [gpu for gpu in gpus if text in gpu.name.lower()]
        or [gpu for gpu in gpus if text.split() and all(has_whole(word, gpu) for word in text.split())]
    )


def advertised_memory(gpu: Gpu) -> int:
    """The size that the card is sold as. An 80 GB H100 reports 79.6 GiB, and a 24 GB A10 reports 22.5."""
    reported = gpu.capacity / GIB
    sizes = (size for size in _SIZES_WITH_INLINE_ECC if size * _LEAST_REPORTED <= reported <= size)
    return next(sizes, math.ceil(reported)) * GIB
