"""What only NVIDIA's own driver can confirm. Most tests also run on the stand-in, which keeps the two alike."""

import importlib.util
import os
import shlex
import shutil
import sys

import pytest
from harness import CUDA_JOB

pytestmark = pytest.mark.xdist_group("gpu")
FRAMEWORKS = {
    "torch": "import torch; torch.ones(9, device='cuda').sum().item(); print(torch.cuda.device_count())",
    "jax": "import jax; jax.numpy.ones(9).sum().item(); print(jax.device_count('gpu'))",
}
GUARD_ON = 'eval "$(gpuctl shell-init bash --guard)"; '


def with_idle_gpu(box):
    """`box.uuid` is an idle GPU, and the only one that its jobs use. Under gpurun, it is one of that lease."""
    if box.run("gpuctl", status=None).returncode:
        pytest.skip("needs a real NVIDIA GPU")
    allowed = "" if box.hardware else os.environ.get("GPURUN_UUIDS", "")
    idle = [gpu["uuid"] for gpu in box.json("status")["gpus"] if gpu["state"] == "idle"]
    idle = [uuid for uuid in idle if uuid in allowed or not allowed]
    if not idle:
        assert not allowed, "the leased GPU is not idle"
        pytest.skip("needs a real NVIDIA GPU that is idle")
    box.uuid = box.env["GPURUN_AMONG"] = idle[-1]
    return box


@pytest.fixture(params=[pytest.param(None, marks=pytest.mark.gpu, id="real"), pytest.param(1, id="stand-in")])
def box(request, machine):
    return with_idle_gpu(machine(request.param))


@pytest.fixture
def real(machine):
    return with_idle_gpu(machine(None))


def needs(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")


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
    box.until(lambda: not box.jobs(), "its last job to be released")


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_sees_one_gpu_with_the_prefix_and_under_the_guard(real, framework):
    needs(framework)
    program = (sys.executable, "-c", FRAMEWORKS[framework] + "; import os; print(os.environ['GPURUN_JOB'])")
    assert real.run("gpurun", *program).stdout.split() == ["1", "1"]
    assert real.shell(GUARD_ON + shlex.join(program)).stdout.split() == ["1", "2"]


@pytest.mark.gpu
@pytest.mark.parametrize("client", ["nvidia-smi", "torch"])
def test_under_the_guard_a_program_that_only_looks_neither_queues_nor_takes_a_lease(real, client):
    line = client
    if client == "torch":
        needs("torch")
        line = shlex.join([sys.executable, "-c", "import torch; assert torch.cuda.device_count()"])
    elif not shutil.which(client):
        pytest.skip(f"needs {client}")
    holder = real.hold()
    real.shell(GUARD_ON + line, env={"GPURUN_WAIT": "0"})
    assert (list(real.jobs()), real.history()) == ([holder.id], {})


def test_unmanaged_use_is_seen(box):
    unmanaged = box.spawn(*CUDA_JOB, 2048, env={"CUDA_VISIBLE_DEVICES": box.uuid})
    unmanaged.line()
    box.refusal("--devices", box.uuid, status=75)
    unmanaged.kill()
    start(box, "-w").line()
