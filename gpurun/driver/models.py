"""Choosing GPUs by their model name or their memory size."""

import math
import re
from collections.abc import Sequence

from gpurun.model.gpu import Gpu
from gpurun.units import GIB

# Cards of these sizes, in GiB, can keep a sixteenth of their memory for ECC, and a little more for the driver.
_SIZES_WITH_INLINE_ECC = (8, 12, 16, 20, 24, 32, 48)
_MIN_REPORTED_PART = 0.92


def of_model(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs whose model name matches `text`.

    The strictest rule that matches any GPU decides, so that "A10" does not select an A100 where there is an A10.
    """
    for rule in (_has_phrase, _has_substring, _has_every_word):
        matches = [gpu for gpu in gpus if rule(gpu.name.lower(), text.lower())]
        if matches:
            return matches
    return []


def advertised_memory(gpu: Gpu) -> int:
    """The size that the card is sold as, in bytes. An 80 GB H100 reports 79.6 GiB, and a 24 GB A10 reports 22.5."""
    reported = gpu.capacity / GIB
    for size in _SIZES_WITH_INLINE_ECC:
        if size * _MIN_REPORTED_PART <= reported <= size:
            return size * GIB
    return math.ceil(reported) * GIB


def _has_phrase(name: str, text: str) -> bool:
    """Whether `text` occurs in `name` with no letter or digit on either side."""
    return re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", name) is not None


def _has_substring(name: str, text: str) -> bool:
    return text in name


def _has_every_word(name: str, text: str) -> bool:
    words = text.split()
    return bool(words) and all(_has_phrase(name, word) for word in words)
