"""torchrun, accelerate and deepspeed: their ports, and the options that would take them out of the lease."""

import os
import re
import shlex
import socket
from pathlib import Path

import pytest

from gpurun.agent import launchers

REAL = os.environ.get("TEST_LAUNCHERS")
real_launchers = pytest.mark.skipif(not REAL, reason="needs torchrun, accelerate and deepspeed, in TEST_LAUNCHERS")
# Each rank joins its group, says which port and GPUs it has, and stays until the test lets it go.
RANK = """
import os, pathlib, time, torch.distributed as distributed
distributed.init_process_group("gloo")
distributed.barrier()
report = pathlib.Path(f"draft.{os.getpid()}")
report.write_text(" ".join(os.environ[name] for name in ("MASTER_PORT", "CUDA_VISIBLE_DEVICES", "WORLD_SIZE")))
report.rename(f"rank.{os.environ['GPURUN_JOB']}.{distributed.get_rank()}")
while not os.path.exists("go"):
    time.sleep(0.05)
distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("typed", "becomes", "mask"),
    [
        ("torchrun --nproc-per-node 2 t.py", "torchrun --nproc-per-node 2 t.py", "2,3"),
        ("torchrun --rdzv-backend c10d t.py", "torchrun --rdzv_endpoint=localhost:7 --rdzv-backend c10d t.py", "2,3"),
        ("torchrun --rdzv-backend c10d --standalone t.py", "torchrun --rdzv-backend c10d --standalone t.py", "2,3"),
        ("accelerate launch t.py --gpu_ids 0", "accelerate launch --main_process_port=7 t.py --gpu_ids 0", "2,3"),
        ("uv run accelerate launch -m t", "uv run accelerate launch --main_process_port=7 -m t", "2,3"),
        ("accelerate launch --main-process-port 5 t.py", "accelerate launch --main-process-port 5 t.py", "2,3"),
        ("accelerate launch --num_machines=2 t.py", "accelerate launch --num_machines=2 t.py", "2,3"),
        ("accelerate-launch --gpu_ids 0 t.py", "accelerate-launch --main_process_port=7 --gpu_ids=all t.py", "2"),
        ("accelerate-launch --gpu-ids=3 t.py", "accelerate-launch --main_process_port=7 --gpu_ids=all t.py", "3"),
        ("deepspeed --num_gpus 2 t.py --num_gpus 8", "deepspeed --master_port=7 t.py --num_gpus 8", "2,3"),
        ("env A=1 nice -n 5 deepspeed --num_gpus 1 t.py", "env A=1 nice -n 5 deepspeed --master_port=7 t.py", "2"),
        ("deepspeed --num_gpu=1 --num_nodes 1 --module t", "deepspeed --master_port=7 --module t", "2"),
        ("deepspeed -i localhost:0,1 --master_port 5 t.py", "deepspeed --master_port 5 t.py", "2,3"),
        ("deepspeed --new_switch --exclude localhost:0 t.py", "deepspeed --master_port=7 --new_switch t.py", "2,3"),
        ("deepspeed --new_switch t.py -e 5", "deepspeed --master_port=7 --new_switch t.py -e 5", "2,3"),
        (
            "/env/python3 -u -m deepspeed.launcher.runner --num_gpus 8 t.py",
            "/env/python3 -u -m deepspeed.launcher.runner --master_port=7 t.py",
            "2,3",
        ),
    ],
)
def test_a_launcher_gets_the_jobs_port_and_only_its_gpus(tmp_path, typed, becomes, mask):
    launcher = launchers.find(typed.split(), {"HF_HOME": str(tmp_path)})
    assert (" ".join(launcher.command("7")), launcher.mask("2,3")) == (becomes, mask)


@pytest.mark.parametrize(
    "typed", ["python train.py", "python", "accelerate config", "uv run", "env", "env cat deepspeed"]
)
def test_other_commands_are_left_alone(typed):
    assert launchers.find(typed.split(), {}) is None


@pytest.mark.parametrize(
    ("config", "added", "mask", "processes"),
    [
        ("gpu_ids: 0,1\nnum_processes: 8\nmain_process_port: null", "--main_process_port=7 --gpu_ids=all", "2,3", 8),
        ("\ufeffgpu_ids: '5'\r\n\r\nmain_process_port: 5\r\n", "--gpu_ids=all", "2", None),
        ('{"num_machines": 2, "num_processes": 8, "gpu_ids": "all"}', "", "2,3", 4),
        ("distributed_type: MULTI_CPU\nnum_processes: 8", "--main_process_port=7", "2,3", None),
        ("main_process_port: 29500", "--main_process_port=7", "2,3", None),
        ("[not yaml", "--main_process_port=7", "2,3", None),
    ],
)
def test_accelerates_configuration_file_counts_too(tmp_path, config, added, mask, processes):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(config)
    launcher = launchers.find(["accelerate", "launch", "t.py"], {"HF_HOME": str(tmp_path)})
    assert (launcher.command("7")[2:-1], launcher.mask("2,3"), launcher.processes) == (added.split(), mask, processes)


@pytest.fixture
def box(four):
    """Its launchers print their mask and their arguments."""
    for name in ("torchrun", "accelerate", "deepspeed"):
        (four.work / name).write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" "$@"\n')
        (four.work / name).chmod(0o755)
    four.env["PATH"] = f"{four.work}:{four.env['PATH']}"
    return four


def test_the_job_runs_the_adapted_command_and_a_dry_run_shows_it(box):
    words = ("--devices", "2,3", "deepspeed", "--num_gpus", "1", "t.py")
    assert box.run("gpurun", "--no-port", *words).stdout == "2 t.py\n"
    assert box.run("gpurun", *words).stdout.startswith("2 --master_port=2")
    assert "CUDA_VISIBLE_DEVICES=2 deepspeed --master_port=" in box.run("gpurun", "--dry-run", *words).stdout
    assert "  PET_MASTER_PORT=2" in box.run("gpurun", "--dry-run", "torchrun", "t.py").stdout


def test_a_launcher_that_is_a_line_of_a_sweep_is_adapted_too(box):
    said = box.run("gpurun", "--devices", "2,3", "--each-line", "-", input="A=1 deepspeed --num_gpus 1 t.py\n").stdout
    assert re.fullmatch(r"\[1\] 2 --master_port=\d+ t.py\n", said)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("torchrun --nproc 4 t.py", "torchrun asks for 4 processes, but the job has 1 GPU"),
        ("--devices 0-1 accelerate launch --num_processes 3 t.py", "the job has 2 GPUs"),
        ("-g 2 deepspeed --num_gpus=4 t.py", "give the job more GPUs"),
        ("--dry-run --devices 0-1 torchrun --nproc-per-node 4 t.py", "the job has 2 GPUs"),
        ("sh -c 'cd . && deepspeed t.py'", "deepspeed started through sh may use"),
        ("deepspeed --hostfile deepspeed t.py", "cannot be confined"),
        ("-g 2 torchrun --nproc-per-node 2 t.py --nproc-per-node 8", None),
        ("accelerate launch --cpu --num_processes 3 t.py", None),
    ],
)
def test_a_launcher_that_does_not_fit_the_job_gets_a_warning(box, words, says):
    said = box.run("gpurun", *shlex.split(words)).stderr
    assert said == "" if says is None else said.count(says) == 1


@pytest.mark.xdist_group("ports")
def test_each_lease_gets_a_free_port_for_torchrun_unless_the_caller_chose(two):
    def ports(*words, **env):
        return two.run("gpurun", *words, env=env).stdout.split()

    show = ("sh", "-c", 'echo "${PET_MASTER_PORT-none}"')
    outer, inner = ports("sh", "-c", 'echo $PET_MASTER_PORT; gpurun "$@"', "-", *show)
    assert outer != inner
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 20003))  # What the next job would get.
        assert ports(*show) != ["20003"]
    assert (ports(*show, PET_MASTER_PORT="5"), ports(*show, MASTER_PORT="5")) == (["5"], ["5"])
    assert (ports(*show, "--nnodes", "2"), ports(*show, "--nnodes=1") == ["none"]) == (["none"], False)
    assert ports(*show, "--nnode=2") == ["none"]
    assert ports("--no-port", *show) == ports("gpurun", "--no-port", *show) == ["none"]


@pytest.mark.parametrize(
    ("variables", "has_port"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2"}, False),
        ({"SGE_TASK_ID": "1", "NHOSTS": "3"}, False),
        ({"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "a 4"}, True),
        ({"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "a 4 b 4"}, False),
        ({"PBS_JOBID": "1", "PBS_NODEFILE": "one"}, True),
        ({"PBS_JOBID": "1", "PBS_NODEFILE": "two"}, False),
    ],
)
def test_an_allocation_of_several_nodes_gets_no_port(one, variables, has_port):
    (one.work / "one").write_text("a\na\n")
    (one.work / "two").write_text("a\nb\n")
    env = variables | {"CUDA_VISIBLE_DEVICES": "0"}
    assert bool(one.run("gpurun", "sh", "-c", "printf %s $PET_MASTER_PORT", env=env).stdout) == has_port


@pytest.mark.slow
@real_launchers
@pytest.mark.xdist_group("ports")  # Ports go by job id, and each test's ledger counts from 1.
@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2",
        "accelerate launch --multi_gpu --num_processes 2 --gpu_ids 0,1",
        "deepspeed --num_gpus 2",
    ],
)
def test_two_jobs_of_a_real_launcher_run_side_by_side_on_their_own_gpus_and_ports(four, launcher):
    (four.work / "rank.py").write_text(RANK)
    name, *arguments = launcher.split()
    env = {"LOCAL_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo"}  # The first is how many devices deepspeed finds on a CPU.
    words = (Path(REAL, name), *arguments, "rank.py")
    jobs = [four.spawn("gpurun", "--devices", gpus, *words, env=env) for gpus in ("0,1", "2,3")]

    def reports():
        assert [job.poll() for job in jobs] == [None, None], [job.said for job in jobs]
        return [path.read_text().split() for path in four.work.glob("rank.*.*")]

    four.until(lambda: len(reports()) == 4, "all four ranks to be running")
    ports = {(mask, size): int(port) for port, mask, size in reports()}
    assert (sorted(ports), len(set(ports.values()))) == ([("0,1", "2"), ("2,3", "2")], 2)
    assert all(20000 <= port < 29500 for port in ports.values())  # gpurun's, and not a launcher's own fallback.
    (four.work / "go").touch()
    assert [job.wait(60) for job in jobs] == [0, 0]
