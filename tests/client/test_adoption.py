"""gpuctl adopt."""

import pytest
from harness import CUDA_JOB


def test_adopt_gives_a_running_process_a_lease_on_the_gpus_that_it_uses(two):
    job = two.spawn("sh", "-c", '"$@"; true', "-", *CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": "1"})
    worker = job.line().split()[0]
    waiter = two.queue("--devices", "1")
    job_id = int(two.run("gpuctl", "adopt", job.pid).stdout)
    gpu = two.json("status")["gpus"][1]
    assert (gpu["state"], gpu["jobs"], gpu["unmanaged"]) == ("exclusive", [job_id], [])
    assert "already a part of job" in two.run("gpuctl", "adopt", worker, status=125).stderr
    two.run("gpuctl", "cancel", job_id)
    waiter.started()


def test_adopt_refuses_what_it_cannot_take(one):
    holder, intruder = one.hold(), one.spawn(*CUDA_JOB)
    intruder.line()
    assert "job 1" in one.run("gpuctl", "adopt", intruder.pid, status=75).stderr
    assert "uses no GPU" in one.run("gpuctl", "adopt", holder.pid, status=125).stderr
    assert "no process" in one.run("gpuctl", "adopt", 99999999, status=125).stderr


@pytest.mark.root
def test_only_its_owner_can_adopt_a_process(one):
    one.run("gpuctl")
    job = one.spawn(*CUDA_JOB)
    job.line()
    assert "only its owner" in one.run("gpuctl", "adopt", job.pid, uid=61001, status=125).stderr
