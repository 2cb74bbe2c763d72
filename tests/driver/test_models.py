"""Choosing GPUs by model and by memory size."""

import pytest

from gpurun.driver import models
from gpurun.model.gpu import Gpu
from gpurun.units import GIB, MIB


def test_a_model_is_matched_as_a_whole_word_first(four):
    names = ("NVIDIA A100-SXM4-80GB", "NVIDIA A10G", "NVIDIA A10", "NVIDIA GeForce RTX 4090")
    for gpu, name in zip(four.gpus, names, strict=True):
        gpu.name = name
    four.hardware.save()
    assert [four.mask("--gpu-model", text) for text in ("a10", "A100", "rtx 4090", "409")] == ["2", "0", "3", "3"]
    assert four.mask("--gpu-model", "A100 80GB") == "0"
    four.hold("--gpu-model", "A10")
    four.refusal("--gpu-model", "A10", status=75)


@pytest.mark.parametrize(
    ("mebibytes", "sold_as"),
    [(15360, 16), (15109, 16), (23028, 24), (23034, 24), (24576, 24), (11264, 11), (46068, 48), (81559, 80)],
)
def test_a_card_counts_as_the_size_that_it_is_sold_as(mebibytes, sold_as):
    assert models.advertised_memory(Gpu(0, "GPU-0", capacity=mebibytes * MIB)) == sold_as * GIB


def test_an_a10_is_a_24g_card(one):
    one.gpus[0].memory = 23028 * MIB
    one.hardware.save()
    assert one.mask("--min-gpu-memory", "24G") == "0"
    one.refusal("--min-gpu-memory", "25G")
