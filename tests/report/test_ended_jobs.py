"""A job that ends between the reading of the driver and the scan of the tickets is not unmanaged work."""

import json
import sys

import pytest
from enforced_site import ANN, PYTHON
from harness import CUDA_JOB, ROOT, Terminal

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Ticket
from gpurun.report.observer import Observer, without_ended_work
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.state.snapshot import Snapshot, TicketScan
from gpurun.units import GIB

PAUSED_GPUCTL = (sys.executable, ROOT / "tests/support/programs/paused_gpuctl.py")


def end_during_pause(box, job, job_id):
    box.until((box.work / "paused").exists, "gpuctl to have read the driver")
    assert job.finish() == 0
    box.until_removed(job_id)
    (box.work / "paused").unlink()


def output_while_ending(box, job, job_id, *words):
    """What gpuctl prints if the job ends just after the driver has been read."""
    gpuctl = box.spawn(*PAUSED_GPUCTL, 1, *words)
    end_during_pause(box, job, job_id)
    output = gpuctl.stdout.read().decode()
    assert gpuctl.wait(60) == 0, gpuctl.said
    return output


def cuda_job(box):
    job = box.spawn("gpurun", *CUDA_JOB, 5000)
    job.line()
    return job


@pytest.mark.parametrize("unsupported", ["", "processes"])
def test_status_shows_the_gpu_as_idle(one, unsupported):
    one.gpus[0].unsupported = unsupported
    one.hardware.save()
    (gpu,) = json.loads(output_while_ending(one, cuda_job(one), 1, "status", "--json"))["gpus"]
    assert (gpu["state"], gpu["unmanaged"]) == ("idle", [])
    assert gpu["memory_used"] < GIB


def test_a_process_that_really_is_unmanaged_is_still_shown(one):
    job = cuda_job(one)
    outsider = one.spawn(*CUDA_JOB, 2000)
    outsider.line()
    (gpu,) = json.loads(output_while_ending(one, job, 1, "status", "--json"))["gpus"]
    assert (gpu["state"], [each["pid"] for each in gpu["unmanaged"]]) == ("unmanaged", [outsider.pid])


def test_metrics_and_doctor_report_no_unmanaged_process(one):
    lines = output_while_ending(one, cuda_job(one), 1, "metrics").splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("gpurun_gpu_unmanaged_processes")] == ["0.0"]
    findings = json.loads(output_while_ending(one, cuda_job(one), 2, "doctor", "--json"))["findings"]
    assert "unmanaged" not in [finding["check"] for finding in findings]


def test_why_does_not_name_the_process(two):
    job = cuda_job(two)
    two.hold()
    waiter = two.queue("-g", "2")
    answer = json.loads(output_while_ending(two, job, 1, "why", waiter.id, "--json"))
    assert "GPU 0: idle" in answer["holders"]


@pytest.mark.parametrize("update", [1, 2])
def test_top_never_draws_the_process(one, update):
    job = cuda_job(one)
    terminal = Terminal(one, *PAUSED_GPUCTL, update, "top", "-i", "0.1s")
    end_during_pause(one, job, 1)
    terminal.expect("idle")
    assert b"unmanaged" not in terminal.raw
    outsider = one.spawn(*CUDA_JOB, 2000)
    assert "unmanaged" in terminal.expect(f" {outsider.pid} ")


@pytest.mark.root
def test_status_shows_the_gpu_as_idle_in_enforced_mode(site):
    job = site.spawn("gpurun", PYTHON, "cuda_job.py", 5000, uid=ANN)
    job.line()
    gpus = json.loads(output_while_ending(site, job, 1, "status", "--json"))["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["idle"] * 4


def snapshot(used=0, processes=(), tickets=(), **fields):
    gpu = Gpu(0, "GPU-0", capacity=24 * GIB, memory_used=used, processes=tuple(processes))._replace(**fields)
    scan = TicketScan({ticket.id: ticket for ticket in tickets}, set(), set(), [], [])
    return Snapshot(0.0, Policy(), [gpu], scan, {}, [], {})


def with_process(pid, memory=5 * GIB):
    return snapshot(5 * GIB, [GpuProcess(pid, memory, uid=1)])


def is_unmanaged(first, second):
    result = without_ended_work(first, second)
    return gpu_states_of_machine(result.gpus, list(result.tickets.values()), result.policy, 0)["GPU-0"].unmanaged


HIDDEN_JOB = Ticket(2, 1, Request(), state=RUNNING, gpus=("GPU-0",), hidden=True)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (with_process(10), snapshot()),
        (with_process(10, memory=None), snapshot()),
        (with_process(10), with_process(11)),  # The next job has ended at the wrong moment too.
        (snapshot(5 * GIB), with_process(11)),
        (snapshot(5 * GIB), snapshot(5 * GIB, tickets=[HIDDEN_JOB])),
        (snapshot(lists_processes=False, utilization=90), snapshot(lists_processes=False, utilization=0)),
    ],
)
def test_work_that_only_the_first_snapshot_shows_is_left_out(first, second):
    assert is_unmanaged(first, first)
    assert without_ended_work(first, first) == first
    assert not is_unmanaged(first, second)


def test_a_gpu_that_cannot_be_read_again_is_not_taken_to_be_idle():
    assert is_unmanaged(with_process(10), snapshot(None, capacity=0, fault="is lost"))


def test_only_new_unmanaged_work_needs_a_second_reading(monkeypatch):
    class Machine:
        def snapshot(self, reading):
            return reading

    monkeypatch.setattr("gpurun.keeper.sightings.note", lambda *_: None)
    observer = Observer(Machine())
    readings = [snapshot(), *[with_process(10)] * 3, *[with_process(11)] * 2]
    assert [observer.add(reading) is not None for reading in readings] == [True, False, True, True, False, True]
