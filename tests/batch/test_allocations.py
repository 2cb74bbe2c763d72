"""Inside a batch job, with the environments that each system's own documentation describes."""

import os
import socket

import pytest
from harness import HOLD

from gpurun.driver import standin
from gpurun.model.gpu import Gpu
from gpurun.scheduler import cores

HOST = socket.gethostname()
SLURM = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}


def environments(box):
    """Each is of a job that was given GPUs 1 and 3."""
    (box.work / "gpufile").write_text(f"other-gpu0\r\n{HOST}-gpu1\r\n\r\n{HOST.partition('.')[0]}.site-gpu3\r\n")
    one, three = box.gpus[1].uuid, box.gpus[3].uuid
    return [
        SLURM | {"CUDA_VISIBLE_DEVICES": "1,3"},
        SLURM | {"SLURM_JOB_GPUS": "1,3"},
        SLURM | {"SLURM_JOB_GPUS": "1,3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"},
        SLURM | {"SLURM_JOB_GPUS": "0,1,3", "SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "1,3"},
        {"PBS_JOBID": "7.head", "PBS_GPUFILE": str(box.work / "gpufile")},
        {"PBS_JOBID": "7.head", "CUDA_VISIBLE_DEVICES": f"{one},{three}"},
        {"SGE_ROOT": "/sge", "JOB_ID": "7", "SGE_HGR_gpu": "GPU1 GPU3"},
        {"LSB_JOBID": "7", "CUDA_VISIBLE_DEVICES": "1,3"},
        {"_CONDOR_AssignedGPUs": f"{one[:12]}, {three[:12]}"},
        {"_CONDOR_AssignedGPUs": "CUDA1,CUDA3"},
    ]


@pytest.mark.slow
def test_gpurun_finds_what_the_job_was_given_and_never_goes_beyond_it(four):
    for env in environments(four):
        assert four.mask("-g", "all", env=env) == "1,3", env
        four.refusal("CUDA_VISIBLE_DEVICES=0", env=env)


@pytest.mark.parametrize(
    ("env", "says"),
    [
        (SLURM, "given no GPU"),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, "given no GPU"),
        (SLURM | {"SLURM_JOB_GPUS": "0", "SLURM_STEP_ID": "0"}, "given no GPU"),
        ({"SLURM_JOB_ID": "7", "SLURM_NODELIST": "n1"}, "salloc"),
        ({"PBS_JOBID": "7", "CUDA_VISIBLE_DEVICES": ""}, "given no GPU"),
        ({"PBS_JOBID": "7", "PBS_GPUFILE": os.devnull}, "given no GPU"),
        ({"PBS_JOBID": "7", "PBS_GPUFILE": "/missing"}, "cannot read"),
        ({"SGE_TASK_ID": "undefined", "SGE_HGR_gpu": "left"}, "no index or UUID"),
        ({"SGE_TASK_ID": "undefined", "SGE_HGR_gpu": "gpu7"}, "the driver shows"),
        ({"LSB_JOBID": "7"}, "given no GPU"),
    ],
)
def test_an_allocation_with_no_gpus_or_unclear_ones_is_an_error(two, env, says):
    assert says in two.refusal("-w", env=env)


@pytest.mark.root
def test_two_allocations_that_each_see_their_gpu_as_0_do_not_confuse_each_other(two):
    def view(index):
        """What a device cgroup leaves: one GPU in NVML, and below, one device node."""
        folder = two.folder / f"view{index}"
        folder.mkdir()
        hardware = standin.Hardware.create(folder, 0)
        hardware.gpus = [two.gpus[index]]
        hardware.save()
        return SLURM | {"GPURUN_SANDBOX": str(folder), "SLURM_JOB_GPUS": str(index), "CUDA_VISIBLE_DEVICES": "0"}

    views = [view(0), view(1)]
    confine = (
        'mount -t tmpfs tmpfs /dev; mknod /dev/null c 1 3; mknod /dev/nvidia$SLURM_JOB_GPUS c 195 0; exec gpurun "$@"'
    )
    jobs = [two.spawn("unshare", "-m", "sh", "-c", confine, "-", *HOLD, env=env).started() for env in views]
    assert [job.mask for job in jobs] == ["0", "0"]
    assert [job["gpus"] for job in two.jobs().values()] == [[0], [1]]
    two.run("unshare", "-m", "sh", "-c", confine, "-", "true", env=views[1], status=75)


@pytest.mark.slow
def test_a_sweep_packs_onto_the_allocation_whatever_the_hosts_policy_and_queue(machine):
    box = machine(6)
    box.hold("--devices", "0")
    box.queue("-g", "6")
    box.configure("[policy]\nmax_jobs_per_user = 1\n[pools.closed]\ngpus = [2, 3]\nallow = []")
    (box.work / "lines").write_text("sleep 0.3; echo $CUDA_VISIBLE_DEVICES\n" * 100)
    done = box.run("gpurun", "-f", "1/4", "--each-line", "lines", env=SLURM | {"CUDA_VISIBLE_DEVICES": "2,3,4,5"})
    masks = [line.split()[1] for line in done.stdout.splitlines()]
    assert (len(masks), {"2"} <= set(masks) <= set("2345")) == (100, True)


def test_where_only_cpu_slots_are_handed_out_each_job_gets_a_gpu_of_its_own(two):
    two.configure("[batch]\ncpu_slots = true")
    assert [two.hold("-w", env={"PBS_JOBID": str(job_id)}).mask for job_id in (1, 2)] == ["0", "1"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2 or max(os.sched_getaffinity(0)) > 60, reason="needs two low CPUs")
def test_bind_cpus_pins_to_near_cores_within_the_callers_and_sets_the_threads(two):
    first, second, *_ = sorted(os.sched_getaffinity(0))
    two.gpus[0].near_cpus, two.gpus[1].near_cpus = 1 << second, 1 << first
    two.hardware.save()
    jobs = [two.hold("--bind-cpus") for _ in range(2)]
    assert [os.sched_getaffinity(job.pid) for job in jobs] == [{second}, {first}]
    jobs[0].finish()
    show = ("gpurun", "--bind-cpus", "sh", "-c", "grep Cpus_allowed_list /proc/$$/status; echo $OMP_NUM_THREADS")
    assert two.run("taskset", "-c", first, *show).stdout.split()[1:] == [str(first), "1"]
    assert two.run(*show, env={"OMP_NUM_THREADS": "9"}).stdout.split()[2] == "9"


def test_cores_are_divided_among_the_gpus_near_them_and_among_bookings():
    gpus = [Gpu(index, f"GPU-{index}", near_cpus="ff" if index < 2 else "ff00") for index in range(3)]
    allowed = [0, 4, 1, 5, 2, 6, 3, 7, *range(8, 16)]
    assert [cores.share([gpu], 1, gpus, allowed, []) for gpu in gpus] == [
        [0, 1, 4, 5],
        [2, 3, 6, 7],
        list(range(8, 16)),
    ]
    assert cores.share(gpus[:1], 0.5, gpus, allowed, [0, 4]) == [1, 5]
    assert cores.share(gpus[2:], 1, gpus, [3], [3]) == [3]


def test_gres_lines_name_each_device_by_its_minor_number(two):
    two.gpus[0].minor, two.gpus[0].name = 5, "NVIDIA A100-SXM4-80GB"
    two.hardware.save()
    said = two.run("gpuctl", "config", "--gres").stdout
    assert "Name=gpu Type=a100-sxm4-80gb File=/dev/nvidia5\n" in said
    assert (
        "Gres=gpu:a100-sxm4-80gb:1,gpu:stand-in_gpu:1 Features=a100-sxm4-80gb,stand-in_gpu,driver_580.00,cuda_13.0"
        in said
    )
