"""What only NVIDIA's own driver can confirm. Each test also runs on the stand-in, which keeps the two alike."""

import pytest
from harness import CUDA_JOB

pytestmark = pytest.mark.xdist_group("gpu")


@pytest.fixture(params=[pytest.param(None, marks=pytest.mark.gpu, id="real"), pytest.param(1, id="stand-in")])
def box(request, machine):
    """`box.uuid` is an idle GPU."""
    box = machine(request.param)
    if box.run("gpuctl", status=None).returncode:
        pytest.skip("needs a real NVIDIA GPU")
    idle = [gpu["uuid"] for gpu in box.json("status")["gpus"] if gpu["state"] == "idle"]
    if not idle:
        pytest.skip("needs a real NVIDIA GPU that is idle")
    box.uuid = idle[-1]
    return box


def start(box, *flags):
    return box.spawn("gpurun", "--devices", box.uuid, *flags, *CUDA_JOB, 2048)


@pytest.mark.parametrize("ids", [[], ["--ids", "uuid"]])
def test_a_cuda_program_sees_just_its_gpu(box, ids):
    assert start(box, *ids).line().split()[1:] == [box.uuid[len("GPU-") :]]


def test_a_second_job_waits_until_the_first_is_killed(box):
    first = start(box)
    first.line()
    second = start(box, "-w")
    box.until_said(second, "is waiting")
    assert box.jobs()[1]["memory_used"] >= 2048 << 20
    first.kill()
    second.line()


def test_unmanaged_use_is_seen(box):
    stranger = box.spawn(*CUDA_JOB, 2048, env={"CUDA_VISIBLE_DEVICES": box.uuid})
    stranger.line()
    box.refusal("--devices", box.uuid, status=75)
    stranger.kill()
    start(box, "-w").line()
