"""How much of its GPU time a job has used, for each GPU and for each sharer."""

import pytest
from harness import CUDA_JOB
from queues import POLICY, THIRD, holder

from gpurun.driver import standin
from gpurun.keeper.busy_time import BusyTime
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.scheduler.job_use import Load, loads_of
from gpurun.units import GIB

BUSY, IDLE, UNKNOWN = Load(True, 80), Load(True, 0), Load(True, None)


def process(job, utilization=None):
    return GpuProcess(100 + (job or 0), GIB, job=job, utilization=utilization)


@pytest.mark.parametrize(
    ("processes", "sharers", "gpu", "expected"),
    [
        ([process(1)], 0, {}, 90),
        ([process(1)], 1, {}, 90),  # The other sharer has no process there.
        ([process(None)], 0, {}, 90),  # It may be in a container of this job's.
        ([process(2)], 1, {}, 0),
        ([process(1, 0), process(2, 90)], 1, {}, 0),
        ([process(1, 30), process(2, 60)], 1, {}, 30),
        ([process(1), process(2)], 1, {}, None),
        ([process(1), process(2)], 1, {"utilization": 0}, 0),
        ([process(1, 0), process(None, 90)], 1, {}, None),
        ([process(1, 0), process(None, 90)], 0, {}, None),  # Somebody works there without gpurun.
        ([process(1, 30), process(None, 60)], 0, {}, 30),
        ([process(1)], 0, {"utilization": None}, None),
        ([process(1)], 0, {"capacity": 0}, None),
        ([], 0, {"lists_processes": False}, 90),
        ([], 1, {"lists_processes": False}, None),
        ([], 0, {"lists_processes": False, "utilization": 5}, None),
    ],
)
def test_a_job_is_credited_with_its_own_work_only(processes, sharers, gpu, expected):
    tickets = [holder(job_id, [0], **THIRD) for job_id in range(1, sharers + 2)]
    gpu = Gpu(0, "GPU-0", **{"capacity": 24 * GIB, "utilization": 90, "processes": tuple(processes)} | gpu)
    assert [load.utilization for load in loads_of(tickets[0], [gpu], tickets, POLICY)] == [expected]


def test_time_in_which_the_driver_cannot_tell_is_neither_busy_nor_idle():
    time = BusyTime(holder(1, [0, 1], started=100), 100)
    time.add([BUSY, IDLE], 195)
    time.add([UNKNOWN, IDLE], 200)
    assert (time.by_gpu(2), time.overall(2), time.last_work) == ((1, 0), 0.49, [200, 100])
    time.add([UNKNOWN, IDLE], 300)
    assert (time.by_gpu(2), time.overall(2), time.last_work) == ((None, 0), None, [300, 100])


def test_a_new_keeper_goes_on_from_the_ticket_and_does_not_take_the_past_for_idle():
    time = BusyTime(holder(1, [0], started=100)._replace(busy=0.9), 1000)
    time.add([IDLE], 1100)
    assert (time.overall(2), time.last_work) == (0.81, [1000])
    time = BusyTime(holder(1, [0], started=100), 1000)
    time.add([IDLE], 1100)
    assert time.overall(2) is None


@pytest.mark.slow
def test_a_job_that_uses_one_of_its_four_gpus_is_a_quarter_busy_and_is_warned_once_others_wait(four):
    four.policy(idle_warn="2s", idle_reclaim="3s")
    job = four.spawn("gpurun", "-g", "4", *CUDA_JOB, 16, "busy")
    job.line()
    status = four.until(lambda: (found := four.jobs()[1])["unused"] and found, "the unused GPUs to show")
    assert (status["utilization"], status["reason"]) == ([100, 0, 0, 0], "does not use GPU 1-3")
    assert job.said == ""
    waiter = four.queue()
    four.until_said(job, "no work on GPU 1-3 for 2s, and others wait")
    assert "-g 1" in job.said and not waiter.has_output
    assert job.finish() == 0
    record = four.record(1)
    assert 0.1 < record["busy"] <= 0.25 and record["gpu_busy"][1:] == [0, 0, 0]


@pytest.mark.slow
def test_an_idle_sharer_is_reclaimed_although_its_neighbour_works(one):
    one.policy(idle_reclaim="3s")
    busy = one.spawn("gpurun", "-f", "1/2", *CUDA_JOB, 16, "busy")
    busy.line()
    idle = one.spawn("gpurun", "-f", "1/2", *CUDA_JOB, 16)
    idle.line()
    one.spawn("gpurun", "-w", "-f", "1/2", "echo", "started").line()
    assert (one.record(2)["cause"], one.record(2)["busy"], busy.poll()) == ("idle", 0, None)


@pytest.mark.parametrize("fault", ["unsupported", "no samples", "unknown pid", "garbage", "mps"])
def test_sharers_are_unknown_where_the_driver_cannot_tell_them_apart(one, fault):
    for words in ([], [] if fault == "no samples" else ["busy"]):
        one.spawn("gpurun", "-f", "1/2", *CUDA_JOB, 16, *words).line()
    gpu = one.gpus[0]
    gpu.utilization = 50
    gpu.errors = {"GetProcessUtilization": 3} if fault == "unsupported" else {}
    gpu.processes = {
        "unknown pid": [standin.Process(0, utilization=10)],
        "garbage": [standin.Process(1 << 23, kinds=standin.GRAPHICS, utilization=12345)],
        "mps": [standin.Process(1 << 23, kinds=standin.MPS)],
    }.get(fault, [])
    one.hardware.save()
    assert [job["utilization"] for job in one.jobs().values()] == [[None], [None]]
