"""The event loop."""

import os

import pytest

from gpurun import log
from gpurun.host import loop, system, threads
from gpurun.host.loop import Loop


@pytest.fixture
def pipe():
    fds = os.pipe()
    os.write(fds[1], b"x")
    yield fds[0]
    for fd in fds:
        os.close(fd)


def test_timers_run_in_order_and_a_later_call_replaces_or_cancels_one():
    events, calls = Loop(), []
    first, moved, cancelled = (lambda name=name: calls.append(name) for name in ("first", "moved", "cancelled"))
    for callback in (moved, cancelled, first):
        events.soon(callback)
    events.schedule(moved, system.now() + 0.01)
    events.schedule(cancelled, None)
    events.run_until(lambda: "moved" in calls)
    assert calls == ["first", "moved"]


def test_a_descriptor_whose_number_was_reused_stays_with_its_new_owner(pipe):
    events, calls = Loop(), []
    old, new = (lambda name=name: calls.append(name) for name in ("old", "new"))
    events.watch(old, [pipe])
    events.watch(new, [pipe])
    events.forget(old)
    events.run_until(lambda: calls)
    assert calls == ["new"]


def test_a_callback_that_fails_is_logged_once_and_called_again(pipe, monkeypatch):
    logged, times = [], []
    monkeypatch.setattr(log, "error", lambda message, cause: logged.append(cause))
    monkeypatch.setattr(loop, "_RETRY_DELAY", 0.02)
    events = Loop()
    events.watch(lambda: times.append(system.now()) or 1 / 0, [pipe])
    events.run_until(lambda: len(times) == 3)
    assert len(logged) == 1 and times[2] - times[0] >= 0.02


def test_another_thread_can_wake_it():
    events, calls = Loop(), []
    threads.start(lambda: events.call_from_thread(lambda: calls.append(1)))
    events.run_until(lambda: calls)
    assert calls == [1]
