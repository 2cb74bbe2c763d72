"""What only NVIDIA's own driver can confirm. Most tests also run on the stand-in, which keeps the two alike."""

import importlib.util
import os
import shlex
import shutil
import sys

import pytest
from harness import CUDA_JOB
from switching import ask, suspendable, works

pytestmark = pytest.mark.xdist_group("gpu")
FRAMEWORKS = {
    "torch": "import torch; torch.ones(9, device='cuda').sum().item(); print(torch.cuda.device_count())",
    "jax": "import jax; jax.numpy.ones(9).sum().item(); print(jax.device_count('gpu'))",
}
# Each keeps data on the GPU, and says for each line of stdin whether they are intact. PyTorch also has forked workers.
KEEP_DATA = {
    "torch": """
import os, sys, torch
data = torch.randint(1000, (1 << 28,), device="cuda")
copy = data.cpu()
batches = iter(torch.utils.data.DataLoader(torch.arange(100), num_workers=2, multiprocessing_context="fork"))
print(os.environ["GPURUN_JOB"], flush=True)
for _ in sys.stdin:
    step = next(batches)
    print("intact" if torch.equal((data + step.cuda()).cpu(), copy + step) else "changed", flush=True)
""",
    "jax": """
import os, sys
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax, numpy
data = jax.random.randint(jax.random.key(0), (1 << 26,), 0, 1000)
copy = numpy.array(data + 0)
print(os.environ["GPURUN_JOB"], flush=True)
for _ in sys.stdin:
    print("intact" if (numpy.array(data + 1) == copy + 1).all() else "changed", flush=True)
""",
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
    checks = ("mask", "mask by UUID", "release", "order", "guard", "suspend", "memory limit")
    assert [levels[check] for check in checks] == ["ok"] * len(checks)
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


def fill(box):
    """A job that takes all but the last 2 GiB of the GPU's memory, and writes to it."""
    (total,) = (gpu["memory_total"] for gpu in box.json("status")["gpus"] if gpu["uuid"] == box.uuid)
    filler = box.spawn("gpurun", *CUDA_JOB, (total >> 20) - 2048, "busy")
    filler.line()
    return filler


@pytest.fixture
def can_suspend(request):
    box = request.getfixturevalue("real" if "real" in request.fixturenames else "box")
    if int(box.json("status")["driver"].partition(".")[0]) < 570:
        pytest.skip("needs driver 570 or later")


def test_a_suspended_job_survives_its_keeper_and_can_be_cancelled(box, can_suspend):
    job = suspendable(box, size=2048)
    filler = fill(box)
    box.kill_keeper(job.id)
    filler.finish()
    assert works(job)
    box.run("gpuctl", "suspend", job.id)
    box.run("gpuctl", "cancel", job.id)
    box.until_removed(job.id)
    fill(box)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", KEEP_DATA)
def test_a_frameworks_data_are_intact_after_another_job_has_filled_the_gpu(real, can_suspend, framework):
    needs(framework)
    job = real.spawn("gpurun", "--suspendable", sys.executable, "-c", KEEP_DATA[framework])
    job_id = int(job.line())
    for _ in range(2):
        filler = fill(real)
        assert real.jobs()[job_id]["state"] == "suspended"
        ask(job)
        filler.finish()
        assert job.line() == "intact"


@pytest.mark.gpu
def test_a_booking_is_a_hard_limit_where_gpurun_says_so(real):
    """This uses the machine's own queue, because only enforced mode has hard limits."""
    machines_queue = {"env": {"GPURUN_STATE_DIR": None, "GPURUN_CONFIG": None}}
    if {gpu["booking_rule"] for gpu in real.json("status", **machines_queue)["gpus"]} != {"hard"}:
        pytest.skip("needs enforced mode, and driver 615 or later")
    assert "could not allocate more" in real.finding("memory limit", "ok", "--self-test", **machines_queue)["message"]
