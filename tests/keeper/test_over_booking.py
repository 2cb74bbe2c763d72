"""Bookings where the driver does not enforce them."""

import signal

from harness import CUDA_JOB

from gpurun.keeper.sampler import Sampler
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.state.snapshot import Snapshot, TicketScan
from gpurun.units import GIB


def test_a_job_that_stays_over_its_booking_is_ended_if_the_policy_says_so(one):
    one.policy(over_booking="end")
    modest, greedy = (one.spawn("gpurun", "-m", "2G", "-n", size, *CUDA_JOB, size) for size in (1000, 3000))
    assert greedy.wait(60) == -signal.SIGTERM and "it used 3G but booked 2G" in greedy.said
    (record,) = one.until(one.history, "its record").values()
    assert record["cause"] == "over-booking" and one.json("show", record["id"])["suggested_options"] == ["-m", "4G"]
    assert modest.poll() is None
    assert "not hard limits, but a job that stays over its booking is ended" in one.run("gpuctl").stdout
    assert "is ended" in one.finding("memory", "ok")["message"]


def test_without_enforced_mode_a_booking_is_never_called_a_hard_limit(one):
    one.gpus[0].memory_limits = True
    one.hardware.save()
    assert "booking" not in one.run("gpuctl").stdout
    job = one.hold("-m", "2G")
    assert one.json("status")["gpus"][0]["booking_rule"] == one.jobs()[job.id]["booking_rule"] == "warn"
    assert "not hard limits" in one.run("gpuctl").stdout


def test_only_two_readings_in_a_row_count():
    ticket = Ticket(1, 1, Request(mode=SHARED, memory=2 * GIB), gpus=("GPU-0",), started=0)
    sampler, excess = Sampler(ticket, None), []
    for read_at, size in ((0, 3), (0, 3), (5, 1), (10, 3), (11, 3), (15, 3)):
        gpu = Gpu(0, "GPU-0", capacity=24 * GIB, processes=(GpuProcess(9, size * GIB, job=1),))
        scan = TicketScan({1: ticket}, set(), set(), [], [])
        sampler.check_booking(ticket, Snapshot(read_at, Policy(over_booking="end"), [gpu], scan, {}, [], {}), read_at)
        excess.append(bool(sampler.excess))
    assert excess == [False] * 5 + [True]
