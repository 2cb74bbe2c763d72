"""The sentences of `gpuctl why`."""

import pytest

from gpurun.cli.views import why


@pytest.mark.parametrize(
    ("reason", "sentence"),
    [("no GPU is free", "It waits because no GPU is free."), ("about to start", "It is about to start.")],
)
def test_a_waiters_reason_is_a_sentence(reason, sentence):
    job = {"id": 1, "state": "waiting", "wants": "1 GPU", "time": 9, "submitted": 0, "place": 1, "reason": reason}
    assert why.live({**job, "estimated_start": None, "holders": [], "ahead": [], "fits_within": None})[1] == sentence
