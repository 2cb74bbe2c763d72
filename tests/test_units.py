"""Sizes, durations, fractions and times, as people type them."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpurun import units
from gpurun.errors import BadValue


@pytest.mark.parametrize(
    ("parse", "forms", "value"),
    [
        (units.parse_size, ["10G", "10GB", "10GiB", "10g", "10 gb", "10240m", " 10Gi"], 10 << 30),
        (units.parse_duration, ["90m", "1h30m", "1.5h", "1:30:00", "5400s", "1H 30M", "0-01:30"], 5400),
        (units.parse_duration, ["90min", "90 mins", "1.5hours", "1hr30min", "1 hour, 30 minutes", "5400 sec"], 5400),
        (units.parse_duration, ["1-12:00:00", "1-12:00", "1-12", "36:00:00", "1day 12hrs", "1.5 days"], 129600),
        (units.parse_fraction, ["1/4", "0.25", ".25", "25%", "2/8", "25.0 %"], (1, 4)),
    ],
)
def test_the_forms_that_people_type(parse, forms, value):
    assert [parse(form) for form in forms] == [value] * len(forms)


def test_a_time_of_day_is_the_next_one_or_the_last_one():
    noon = time.mktime((2030, 1, 15, 12, 0, 0, 0, 0, -1))
    hours = [(units.parse_when(text, noon) - noon) / 3600 for text in ("18:00", "9:00", "24h", "2030-01-16T00:00")]
    assert hours == [6, 21, 24, 12]
    assert units.parse_when("18:00", noon, past=True) == noon - 18 * 3600
    assert units.parse_when("2030-01-01T00:00:00Z", noon) == 1893456000


@given(st.text("0123456789.:/%-+ eGgmhsdTZ²٣\0", max_size=24))
def test_any_text_is_read_or_refused_with_an_example(text):
    for parse in (
        units.parse_size,
        units.parse_duration,
        units.parse_fraction,
        lambda when: units.parse_when(when, 2e9),
    ):
        try:
            assert parse(text) is not None
        except BadValue as bad:
            assert bad.example
