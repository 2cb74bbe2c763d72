"""The stand-in driver, as other programs see it."""

import pytest
from harness import CUDA_JOB


def test_gpustat_works_on_the_stand_in(two):
    job = two.spawn("gpurun", "--devices", "1", *CUDA_JOB, 1000)
    job.line()
    first, second = two.run("gpustat", "--no-header", "--show-pid").stdout.splitlines()
    assert (f"/{job.pid}(1064M)" in second, str(job.pid) in first) == (True, False)


def test_nvitop_works_on_the_stand_in(two):
    two.gpus[0].partition({0: "1g.10gb"})
    two.hardware.save()
    job = two.spawn("gpurun", "--devices", "1", *CUDA_JOB, 1000)
    job.line()
    done = two.run("nvitop", "--once")
    assert (str(job.pid) in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize(
    ("mask", "seen"),
    [
        ("2,0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1gpu,2x", [1, 2]),
        ("0-3", [0]),
        ("0,0", []),
        ("all", []),
        ("1,9,0", [1]),
    ],
)
def test_gpurun_and_the_stand_in_read_a_mask_as_cuda_does(four, mask, seen):
    env, status = {"CUDA_VISIBLE_DEVICES": mask}, 0 if seen else None
    assert four.run(*CUDA_JOB, env=env, status=status).stdout.split()[1:] == [four.gpus[at].uuid[4:] for at in seen]
    assert four.mask("-g", "all", env=env, status=status) == ",".join(map(str, sorted(seen)))
