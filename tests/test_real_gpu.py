"""What only NVIDIA's own driver can confirm. Most tests also run on the stand-in, which keeps the two alike."""

import importlib.util
import shlex
import sys

import pytest
from harness import CUDA_JOB

pytestmark = pytest.mark.xdist_group("gpu")
FRAMEWORKS = {
    "torch": "import torch; torch.ones(9, device='cuda').sum().item(); print(torch.cuda.device_count())",
    "jax": "import jax; jax.numpy.ones(9).sum().item(); print(jax.device_count('gpu'))",
}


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


def test_the_self_test_passes(box):
    levels = {each["check"]: each["level"] for each in box.json("doctor", "--self-test")["findings"]}
    assert [levels[check] for check in ("mask", "mask by UUID", "release", "order", "guard")] == ["ok"] * 5
    assert not box.jobs()


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_sees_one_gpu_with_the_prefix_and_under_the_guard(machine, framework):
    box = machine(None)
    if not importlib.util.find_spec(framework) or box.run("gpuctl", status=None).returncode:
        pytest.skip(f"needs a real NVIDIA GPU, and {framework}")
    program = (sys.executable, "-c", FRAMEWORKS[framework] + "; import os; print(os.environ['GPURUN_JOB'])")
    assert box.run("gpurun", *program).stdout.split() == ["1", "1"]
    guarded = box.shell(f'eval "$(gpuctl shell-init bash --guard)"; {shlex.join(program)}')
    assert guarded.stdout.split() == ["1", "2"]


def test_unmanaged_use_is_seen(box):
    stranger = box.spawn(*CUDA_JOB, 2048, env={"CUDA_VISIBLE_DEVICES": box.uuid})
    stranger.line()
    box.refusal("--devices", box.uuid, status=75)
    stranger.kill()
    start(box, "-w").line()
