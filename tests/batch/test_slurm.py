"""On top of a real Slurm. The login node has no driver."""

import os
import shutil
import subprocess

import pytest
from harness import HOLD, ROOT, Terminal

MINISLURM = ROOT / "tests/support/programs/minislurm.sh"
ON = ("gpurun", "--slurm")


def with_cluster(box):
    if not shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs Slurm and munge")
    subprocess.run([MINISLURM, "up", box.folder / "slurm"], check=True)
    box.login = (MINISLURM, "run", box.folder / "slurm")
    return box


@pytest.fixture
def cluster(machine):
    box = with_cluster(machine(None))
    yield box
    subprocess.run([MINISLURM, "down", box.folder / "slurm"], check=True)


def wait_for_empty_queue(box):
    box.until(lambda: not box.run(*box.login, "squeue", "-h").stdout, "Slurm's queue to empty")


@pytest.mark.root
@pytest.mark.slow
def test_it_runs_once_on_each_node_with_its_mask_rank_and_the_first_node(cluster):
    show = "echo $(hostname) $CUDA_VISIBLE_DEVICES $GPURUN_NODE_RANK $GPURUN_FIRST_NODE"
    done = cluster.run(*cluster.login, *ON, "-w", "--nodes", "2", "-g", "2", "sh", "-c", show)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["n1 0,1 0 n1", "n2 0,1 1 n1"], "")
    cluster.configure('[slurm]\nargs = ["--partition=second"]')
    flags = ("-w", "--gpu-model", "StandIn", "-t", "90s", "--deadline", "1h", "-n", "a b", "--priority", "low")
    asked = cluster.run(*cluster.login, *ON, *flags, "sh", "-c", "squeue -h -j $SLURM_JOB_ID -o '%N,%l,%j,%y'").stdout
    assert asked == "n2,2:00,a b,100\n"


@pytest.mark.root
@pytest.mark.slow
def test_streams_statuses_and_ctrl_c_are_as_they_are_locally(cluster):
    script = 'cat; printf "[%s]" "$A" "$@"; echo err >&2; exit 7'
    done = cluster.run(*cluster.login, *ON, "-w", "A=x y", "sh", "-c", script, "-", "", "$HOME", input="in", status=7)
    assert (done.stdout, done.stderr.splitlines()[0]) == ("in[x y][][$HOME]", "err")
    cluster.run(*cluster.login, *ON, "-w", "no-such-program", status=127)
    cluster.run(*cluster.login, *ON, "-w", "-g", "3", "true", status=125)

    trap = "trap 'echo interrupted; exit 3' INT; echo up; while :; do sleep 0.1; done"
    terminal = Terminal(cluster, *cluster.login, *ON, "-w", "--nodes", "2", "-g", "2", "sh", "-c", trap)
    terminal.expect("up\nup")
    cluster.run(*cluster.login, *ON, "true", status=75)
    terminal.type("\x03")
    terminal.expect("interrupted")
    assert terminal.process.wait(60) != 0


@pytest.mark.root
@pytest.mark.slow
def test_detached_jobs_dependencies_and_arrays_keep_their_arguments_as_text(cluster):
    def submit(*words):
        return int(cluster.run(*cluster.login, *ON, "-d", *words).stdout)

    nasty = "it's $(touch pwned)\n#SBATCH -N9"
    good, bad = submit("-o", "100%j", "printf", "[%s]", nasty), submit("false")
    submit("--after", bad, "touch", "no")
    (cluster.work / "lines").write_text("a 'b c'\n`touch pwned`;;\n")
    array = submit("--after", good, "--each-line", "lines", "--max-parallel", "1", "printf", "[%s]", "{}")
    wait_for_empty_queue(cluster)
    assert (cluster.work / "100%j").read_text() == f"[{nasty}]"
    assert [(cluster.work / f"slurm-{array}_{at}.out").read_text() for at in (0, 1)] == [
        "[a][b c]",
        "[`touch][pwned`;;]",
    ]
    assert not {"no", "pwned"} & {path.name for path in cluster.work.iterdir()}


@pytest.mark.root
@pytest.mark.slow
def test_a_sweep_inside_an_allocation_stays_in_it(two):
    box = with_cluster(two)
    box.configure('[slurm]\nargs = ["--partition=second"]')
    try:
        assert box.spawn(*box.login, *ON, "-w", "sh", "-c", HOLD[2].replace("$GPURUN_JOB", "0")).started().mask == "0"
        (box.work / "lines").write_text("echo $GPURUN_UUIDS\n" * 6)
        inside = "unset CUDA_VISIBLE_DEVICES; gpurun --each-line lines"
        done = box.run(*box.login, *ON, "-w", "sh", "-c", inside)
        assert [line.split()[1] for line in done.stdout.splitlines()] == [box.gpus[1].uuid] * 6
        assert "given no GPU" in box.run(*box.login, "srun", "gpurun", "true", status=125).stderr
    finally:
        subprocess.run([MINISLURM, "down", box.folder / "slurm"], check=True)


@pytest.mark.parametrize(
    "flags",
    [
        "-s",
        "-m 1G",
        "--devices 0",
        "--preemptible",
        "--bind-cpus",
        "-g all",
        "--priority high",
        "-d --no-wait",
        "--each-line -",
    ],
)
def test_what_slurm_cannot_honour_is_refused(one, flags):
    assert "slurm" in one.refusal("--slurm", "--dry-run", *flags.split()).lower()


def test_a_dry_run_prints_the_command_and_needs_neither_slurm_nor_a_driver(machine):
    box = machine(None)
    box.configure("[defaults]\nshared = true")
    assert box.run(*ON, "--dry-run", "-g", "2", "-t", "1h", "x").stdout.startswith("srun --nodes=1 --ntasks=1")
    assert "--gres=gpu:2 --job-name=x --time=60" in box.run(*ON, "--dry-run", "-d", "-g", "2", "-t", "1h", "x").stdout
    assert "Add --slurm" in box.refusal("--nodes", "2")
    assert not box.ledger.exists()
