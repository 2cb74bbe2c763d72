"""Telling why a job has failed, and what to change."""

import os
import sys
from pathlib import Path

import pytest
from harness import CUDA_JOB, ROOT, UNTIL_GO, is_alive

from gpurun.driver import memory_errors
from gpurun.model.failure import GPU_MEMORY, Failure
from gpurun.model.request import SHARED, Request
from gpurun.model.settings import Policy, Pool
from gpurun.model.ticket import Record
from gpurun.report import advice
from gpurun.units import GIB, MIB

EXPERIMENT = (sys.executable, ROOT / "tests/support/programs/experiment.py")
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
TORCH = (
    "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 23.5 GiB of which 1 MiB is free."
)
WITH_USE = (
    f"{TORCH} Process 77 has 9.00 GiB memory in use. Including non-PyTorch memory, this process has 2.00 GiB memory"
)


@pytest.mark.parametrize(
    ("output", "sizes"),
    [
        (f"{TRACEBACK}torch.OutOfMemoryError: {WITH_USE}\n", (512 * MIB, 2 * GIB)),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 11.00 GiB total capacity; 8.00 GiB "
            "already allocated; 5 MiB free; 9.00 GiB reserved in total by PyTorch)",
            (GIB, 9 * GIB),
        ),
        (f"[rank1]: torch.OutOfMemoryError: {TORCH}\n{TRACEBACK * 30}ChildFailedError:\n", (512 * MIB, None)),
        *(
            (f"torch.OutOfMemoryError: {TORCH}\n\n{link}\n{TRACEBACK}ValueError: closed\n", (512 * MIB, None))
            for link in ("During handling of the above exception, another occurred:", "Exception ignored in: <f>")
        ),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.", (4096, None)),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.50GiB.", (2.5 * GIB, None)),
        ("OutOfMemoryError: Out of memory allocating 1,024 bytes (allocated so far: 2,048 bytes).", (1024, 2048)),
        ("ResourceExhaustedError: OOM when allocating tensor with shape[8,8]", (None, None)),
        ("RuntimeError: CUDA error: out of memory\nCompile with TORCH_USE_CUDA_DSA\n", (None, None)),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", (None, None)),
        ("allocating 9 MiB on device 0: cudaMalloc failed: out of memory\nexiting\n", (9 * MIB, None)),
    ],
)
def test_each_frameworks_error_is_recognised_with_its_sizes(output, sizes):
    assert memory_errors.find(output) == Failure(GPU_MEMORY, *sizes)


@pytest.mark.parametrize(
    "output",
    [
        "",
        f"{TRACEBACK}MemoryError\n",
        f"{TRACEBACK}RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.\n",
        f"batch 64: {TORCH}\ntrying 32\n{TRACEBACK}KeyError: 'lr'\n",
        f"{TRACEBACK}torch.OutOfMemoryError: {TORCH}\n" + "epoch\n" * 100 + f"{TRACEBACK}KeyError: 'lr'\n",
        f"batch 64: {TORCH}\n" + "step\n" * 20,
        f"torch.OutOfMemoryError: {TORCH}\n" + "step\n" * 300,
    ],
)
def test_other_errors_and_ones_that_the_job_has_survived_are_not(output):
    assert memory_errors.find(output) is None


@pytest.mark.parametrize(
    ("booked", "failure", "options", "says"),
    [
        (4, {"requested": 30, "in_use": 3}, "-m 37G", "at least 33G"),
        (4, {}, "-m 9G", ""),
        (4, {"requested": 1}, "-m 9G", "failed to get 1G more"),
        (10, {"requested": 1, "in_use": 5}, "-m 22G", ""),
        (4, {"requested": 70}, "-x", ""),
        (0, {}, "-x", ""),
        (4, {"requested": 90}, "", "No GPU here has more than 80G"),
        (10, {"requested": 6, "neighbour": "job 2 used 70G"}, "", "At the time, job 2 used 70G."),
        (4, {"requested": 6, "neighbour": "job 2 used 70G"}, "-m 7G", "At the time"),
        (None, {"requested": 1}, "", "smaller batch"),
        (None, {"requested": 30, "capacity": 24}, "--min-gpu-memory 33G", ""),
        (4, {"requested": 75, "capacity": 24}, "-x --min-gpu-memory 80G", ""),
    ],
)
def test_the_advice_after_a_lack_of_gpu_memory_is_one_that_can_help(booked, failure, options, says):
    sizes = {"capacity": 80, "largest": 80} | failure
    failure = Failure(GPU_MEMORY, **{key: size if key == "neighbour" else size * GIB for key, size in sizes.items()})
    request = Request() if booked is None else Request(mode=SHARED, memory=booked * GIB or None)
    found = advice.for_job(Record(1, 0, "exited", 0, 0, status=1, request=request, failure=failure), Policy())
    assert " ".join(found.change.as_options()) == options
    assert says in " ".join(found.sentences)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Policy(), ["-t", "2h"]),
        (Policy(max_time=5400), ["-t", "1h30m"]),
        (Policy(pools=(Pool("short", max_time=3600),)), []),
    ],
)
def test_the_advised_time_limit_is_one_that_the_machine_allows(policy, options):
    record = Record(1, 0, "time-limit", 0, 0, request=Request(time=3600, pool="short"))
    assert advice.for_job(record, policy).change.as_options() == options


@pytest.fixture
def large(one):
    one.gpus[0].memory = 80 * GIB
    one.hardware.save()
    return one


def test_a_job_that_died_allocating_30g_is_not_advised_to_book_what_it_had(large):
    job = large.detach("-m", "4G", "-o", "log", *EXPERIMENT, "large")
    record = large.record(job)
    assert (record["failure"], record["memory_needed"], record["suggested_booking"]) == (GPU_MEMORY, 33 * GIB, 37 * GIB)
    assert large.run("gpuctl", "why", job).stdout.splitlines() == [
        "Job 1 failed with exit 1 (out of GPU memory).",
        "It needed at least 33G of GPU memory.",
        "To run it again: gpuctl retry 1 -m 37G",
    ]
    assert large.record(large.detach("-o", "log", "false"))["failure"] is None  # That error was another job's.


@pytest.mark.slow
def test_the_victim_of_a_neighbour_that_has_outgrown_its_booking_is_told(large):
    large.spawn("gpurun", "-m", "2G", "-n", "greedy", *CUDA_JOB, 40 * 1024).line()
    told = 'job 1 (USER, "greedy") used 40.1G of GPU 0, but had booked 2G'.replace("USER", large.jobs()[1]["user"])
    background = large.detach("-m", "32G", *EXPERIMENT, "large")
    assert large.record(background)["neighbour"] == told
    foreground = large.spawn("gpurun", "-m", "4G", "false")
    large.until(lambda: not is_alive(foreground.pid), "its end")
    large.record(3)
    assert f"At the time, {told}." in large.run("gpuctl", "why", 3).stdout
    assert large.record(large.detach("-m", "4G", *EXPERIMENT, "buggy"))["neighbour"] is None


@pytest.fixture
def small_cgroup(one):
    """A shell command that moves the shell into a new cgroup with 64 MiB of memory."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in own
    parent = Path(f"/sys/fs/cgroup/memory{own['memory']}" if is_v1 else f"/sys/fs/cgroup{own['']}")
    folder = parent / f"gpurun-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a memory cgroup of its own")
    limit = folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")
    try:
        if not limit.exists():
            pytest.skip("needs a memory cgroup of its own")
        limit.write_text(str(64 * MIB))
        swap = folder / ("memory.swappiness" if is_v1 else "memory.swap.max")
        if swap.exists():
            swap.write_text("0")
        yield f"echo $$ >{folder}/cgroup.procs"
    finally:
        one.close()
        folder.rmdir()


@pytest.mark.slow
@pytest.mark.root
def test_the_kernels_oom_killer_is_told_from_another_sigkill(one, small_cgroup):
    assert one.record(one.detach("sh", "-c", "kill -KILL $$"))["failure"] is None
    hog = f"{sys.executable} -c 'bytes(1) * 2**30'"
    for script, status in ((f"exec {hog}", "killed by SIGKILL"), (f"{hog} || exit 1", "exit 1")):
        job = one.detach("sh", "-c", f"{small_cgroup}; {script}")
        assert one.record(job)["outcome"] == f"{status} (the kernel's OOM killer)"
    assert "ran out of RAM" in one.run("gpuctl", "show", job).stdout
    one.spawn("gpurun", "sh", "-c", f"{UNTIL_GO}; {small_cgroup}; exec {hog}")
    one.until_state(job + 1, "running")
    (one.work / "go").touch()
    assert one.record(job + 1)["failure"] == "host-memory"


def test_a_chain_of_dependencies_names_the_first_failure_in_one_sentence(one):
    first = one.detach("--hold", "-t", "0.2s", "sleep", 600)
    last = one.detach("--after", one.detach("--after", first, "true"), "true")
    one.run("gpuctl", "release", first)
    assert one.record(last)["outcome"] == "did not run: job 1 reached its time limit"
    said = one.run("gpuctl", "why", last).stdout
    assert said.startswith("Job 3 did not run, because job 1 reached its time limit.\n")


def test_no_retry_is_offered_for_a_job_whose_dependency_has_failed(one):
    first = one.detach("--hold", "false")
    second = one.detach("--after", first, "true")
    one.run("gpuctl", "release", first)
    assert one.record(second)["cause"] == "dependency"
    assert (one.json("show", first)["retry"], one.json("show", second)["retry"]) == ("gpuctl retry 1", None)
