"""Reservations that repeat, and weeks, with no processes."""

import json
from datetime import datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpurun import units
from gpurun.errors import BadValue
from gpurun.host import local_time
from gpurun.ledger import recurrence, reservations
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Reservation

WEEK = 7 * 86400


@pytest.fixture
def berlin(monkeypatch):
    zone = ZoneInfo("Europe/Berlin")
    monkeypatch.setattr(local_time, "_zone", lambda: zone)
    return lambda text: datetime.fromisoformat(text).replace(tzinfo=zone).timestamp()


def series(start, length, every, occurrences=None):
    return Reservation(1, 0, ("GPU-0",), start, start + length, "@class", every=every, occurrences=occurrences)


def test_a_weekly_hour_keeps_its_time_when_the_clocks_change(berlin):
    lab = series(berlin("2030-03-19T14:00"), 3600, WEEK)
    expected = [berlin(f"2030-{day}T14:00") for day in ("03-26", "04-02", "04-09")]
    assert [each.start for each in islice(recurrence.upcoming(lab, lab.end), 3)] == expected
    assert next(recurrence.upcoming(lab, berlin("2030-10-29T14:59"))).start == berlin("2030-10-29T14:00")
    assert [recurrence.count_before(lab, berlin(f"2030-04-02T{time}")) for time in ("14:00", "14:01")] == [2, 3]


def test_a_week_runs_from_monday_to_monday_whatever_its_length(berlin):
    week = berlin("2030-03-25T00:00"), berlin("2030-04-01T00:00")
    assert local_time.week_around(week[0]) == local_time.week_around(week[1] - 1) == week
    assert week[1] - week[0] == WEEK - 3600


SERIES = st.builds(
    lambda start, length, gap, occurrences: series(start, length, gap and length + gap - 1, gap and occurrences),
    st.integers(0, 60),
    st.integers(1, 6),
    st.none() | st.integers(1, 15),
    st.none() | st.integers(1, 6),
)


def seconds_of(reservation):
    starts = [reservation.start]
    if reservation.every:
        starts = range(reservation.start, 600, reservation.every)[: reservation.occurrences]
    return {start + offset for start in starts for offset in range(reservation.end - reservation.start)}


@given(SERIES, SERIES)
def test_two_reservations_overlap_if_they_share_a_second(one, other):
    assert recurrence.overlap(one, other) == bool(seconds_of(one) & seconds_of(other))


@given(SERIES, st.integers(0, 200))
def test_the_current_occurrence_and_the_past_ones_cover_the_same_seconds(reservation, now):
    current = next(recurrence.upcoming(reservation, now), None)
    assert (current is not None and current.start <= now) == (now in seconds_of(reservation))
    past = sum(min(each.end, now) - each.start for each in recurrence.begun_before(reservation, now))
    assert past == sum(second < now for second in seconds_of(reservation))


def test_a_stored_period_that_cannot_be_worked_out_is_junk(tmp_path):
    folder = Folder(str(tmp_path), follow=True)
    reservations.write(None, folder, series(1e9, 60, WEEK, 3))
    stored = json.loads((tmp_path / "1.reservation").read_text())
    assert reservations.load(folder, ["1.reservation"])[0][2:] == series(1e9, 60, WEEK, 3)[2:]
    for junk in ({"every": 1e-300}, {"every": None}, {"start": 1e18}, {"occurrences": 10**15}, {"length": "x"}):
        (tmp_path / "1.reservation").write_text(json.dumps(stored | junk))
        assert reservations.load(folder, ["1.reservation"]) == []


def test_a_day_of_the_week_means_the_next_one_or_the_last():
    def when(text, **options):
        tuesday_noon = datetime(2030, 1, 1, 12).timestamp()
        return datetime.fromtimestamp(units.parse_when(text, tuesday_noon, **options)).strftime("%d %H:%M")

    assert [when(text) for text in ("Tue 14:00", "tuesday 9:30", "Thurs", "11:00")] == [
        "01 14:00",
        "08 09:30",
        "03 00:00",
        "02 11:00",
    ]
    assert when("Mon", past=True) == "31 00:00"
    for text in ("", "Tux 14:00", "Tue 25:00", "tomorrow"):
        with pytest.raises(BadValue):
            when(text)
