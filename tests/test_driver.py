"""Drivers and GPUs that misbehave."""

import ctypes

import psutil
import pytest
from harness import CUDA_JOB, HOLD, is_alive

from gpurun.units import GIB


def _has_real_driver():
    try:
        return bool(ctypes.CDLL("libnvidia-ml.so.1"))
    except OSError:
        return False


@pytest.mark.skipif(_has_real_driver(), reason="needs a machine with no NVIDIA driver")
def test_no_driver_points_to_the_sandbox(machine):
    box = machine(None)
    assert "gpuctl sandbox" in box.refusal("-w")
    assert "no NVIDIA driver" in box.run("gpuctl", status=125).stderr


@pytest.mark.parametrize(
    ("fault", "value", "says"),
    [
        ("init_error", 18, "needs a reboot"),
        ("init_error", 9, "not loaded"),
        ("init_error", 999, "container"),
        ("hang", True, "has not answered for 2s"),
        ("crash", True, "crashed"),
        ("gpus", [], "reports no GPU"),
    ],
)
def test_each_driver_fault_has_its_own_message(one, fault, value, says):
    one.policy(driver_timeout="2s")
    setattr(one.hardware, fault, value)
    one.hardware.save()
    assert says in one.refusal("-w")


@pytest.mark.parametrize("fault", ["lost", "hang"])
def test_one_unreadable_gpu_leaves_the_others_usable(two, fault):
    two.policy(driver_timeout="4s")
    setattr(two.gpus[0], fault, True)
    two.hardware.save()
    job = two.spawn("gpurun", *CUDA_JOB)
    assert job.line().split()[1:] == [two.gpus[1].uuid.removeprefix("GPU-")]  # An index would miss: CUDA renumbers.
    two.refusal("-s", status=75)
    gpu = two.json("status")["gpus"][0]
    assert (gpu["state"], gpu["memory_used"], gpu["utilization"]) == ("unavailable", None, None)


def test_a_waiter_gets_a_gpu_that_comes_back(one):
    one.gpus[0].lost = True
    one.hardware.save()
    waiter = one.queue()
    one.gpus[0].lost = False
    one.hardware.save()
    assert waiter.started().mask == "0"


def test_a_driver_that_hangs_takes_neither_a_lease_nor_a_place_in_the_queue(one):
    one.policy(driver_timeout="2s")
    holder, waiter = one.hold(), one.queue()
    one.hardware.hang = True
    one.hardware.save()
    assert holder.finish() == 0
    one.record(holder.id)
    one.until(lambda: one.ticket(waiter.id).get("paused") == "trouble", "the waiter to meet the hang")
    assert not waiter.has_output
    one.hardware.hang = False
    one.hardware.save()
    number = waiter.id
    assert waiter.started().id == number


def test_unsupported_fields_do_not_make_a_gpu_unreadable(one):
    one.gpus[0].unsupported = "name memory utilization compute_mode temperature power topology"
    one.hardware.save()
    gpu = one.json("status")["gpus"][0]
    assert (gpu["state"], gpu["memory_total"], gpu["utilization"]) == ("idle", None, None)
    one.run("gpuctl", "status")
    assert [one.hold("-f", "1/2").mask for _ in range(2)] == ["0", "0"]
    one.refusal("-f", "1/2", status=75)


def test_the_drivers_own_reserve_is_not_work(one):
    one.gpus[0].reserved = 2 * GIB
    one.hardware.save()
    assert one.states() == ["idle"]


def test_a_driver_from_before_510_is_read_through_the_old_calls(two):
    two.hardware.old_driver = True
    two.hardware.save()
    two.spawn(*CUDA_JOB).line()
    assert two.mask() == "1"


def test_a_burst_of_launches_shares_a_slow_start_of_nvml(machine):
    box = machine(12)
    box.hardware.init_delay_ms = 2000
    box.hardware.save()
    jobs = [box.spawn("gpurun", *HOLD) for _ in range(12)]
    assert len({job.started().mask for job in jobs}) == 12
    waiters = [box.spawn("gpurun", "-w", "--devices", "0", "true") for _ in range(4)]
    box.until(lambda: all("is waiting" in waiter.said for waiter in waiters), "a queue")
    for job in jobs:
        job.finish()
    assert [waiter.wait(60) for waiter in waiters] == [0] * 4
    assert (box.folder / "inits").stat().st_size < 4
    box.until(lambda: not any(is_alive(each.pid) for each in psutil.Process().children(True)), "the reader to leave")


def test_the_self_test_catches_a_cuda_that_counts_otherwise_and_takes_its_turn(two):
    two.hardware.cuda_reversed = True
    two.hardware.save()
    findings = two.json("doctor", "--self-test", status=1)["findings"]
    assert {each["check"] for each in findings if each["level"] == "problem"} == {"mask", "order", "guard"}
    two.hold("-g", "2")
    assert "no GPU is free" in two.run("gpuctl", "doctor", "--self-test", status=1).stdout
