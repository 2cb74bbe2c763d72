"""The package as users get it, and the sandbox that they try it in."""

import os
import shutil
import subprocess
import sys
from functools import cache
from glob import glob
from pathlib import Path

import pytest
from harness import CUDA_JOB, ROOT, clean_environment

UV = shutil.which("uv", path=clean_environment()["PATH"])


@cache
def pythons():
    """Every CPython from 3.10 on that can be found here, by version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    managed = Path(subprocess.check_output([UV, "python", "dir"], text=True).strip())
    candidates = [
        sys.executable,
        *glob(f"{pyenv}/versions/3.*/bin/python3"),
        *glob(f"{managed}/cpython-3*/bin/python3"),
    ]
    found = {}
    for path in filter(None, candidates + [shutil.which(f"python3.{minor}") for minor in range(10, 20)]):
        asked = subprocess.run([path, "-c", "import sys; print(sys.version_info[1])"], capture_output=True)
        if asked.returncode == 0 and int(asked.stdout) >= 10:
            found.setdefault(int(asked.stdout), path)
    return found


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "gpurun", folder / "repo/gpurun", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "repo")
    commit = "git init -q . && git add . && git -c user.name=test -c user.email=test@example.org commit -qm test"
    subprocess.run(commit, shell=True, cwd=folder / "repo", check=True)
    subprocess.run([UV, "build", "-q", "--wheel", "-o", folder, folder / "repo"], check=True)
    return {"wheel": next(folder.glob("gpurun-*-py3-none-any.whl")), "git": f"git+file://{folder}/repo"}


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
@pytest.mark.parametrize("version", ["3.10", "newest"])
def test_the_installed_package_runs_the_main_job(machine, sources, source, version):
    python = pythons().get(10 if version == "3.10" else max(pythons()))
    if python is None:
        pytest.skip("needs Python 3.10")
    box = machine(None)
    environment = box.folder / "venv"
    subprocess.run([UV, "venv", "-q", "-p", python, environment], check=True, cwd=box.work)
    subprocess.run([UV, "pip", "install", "-q", "-p", environment, sources[source]], check=True, cwd=box.work)
    box.configure("[defaults]\nwait = true")
    jobs = (
        "for n in 1 2 3; do gpurun sh -c 'flock -n $GPURUN_UUIDS sleep 0.3 && echo $CUDA_VISIBLE_DEVICES' & done; wait"
    )
    script = f"{jobs}; gpuctl wait $(gpurun -d true) && gpuctl >&2 && command -v gpurun"
    words = (environment / "bin/gpuctl", "sandbox", "--gpus", "1", "--", "sh", "-c", script)
    assert box.run(*words, env={"PATH": "/usr/bin:/bin"}).stdout.split() == [
        "0",
        "0",
        "0",
        str(environment / "bin/gpurun"),
    ]


def test_the_sandbox_says_what_it_is_passes_on_the_status_and_cleans_up(machine):
    box = machine(None)
    script = "gpurun -g 3 printenv CUDA_VISIBLE_DEVICES GPURUN_SANDBOX; exit 5"
    done = box.run(
        "gpuctl", "sandbox", "--gpus", "3", "--", "sh", "-c", script, env={"CUDA_VISIBLE_DEVICES": ""}, status=5
    )
    mask, folder = done.stdout.split()
    assert (mask, "3 stand-in GPUs" in done.stderr) == ("0,1,2", True)
    assert not os.path.exists(folder)
    assert not box.ledger.exists()


def test_with_no_compiler_the_sandbox_says_what_to_install(machine):
    env = {"PATH": str(Path(sys.executable).parent), "CC": None}
    assert "apt install gcc" in machine(None).run("gpuctl", "sandbox", env=env, status=125).stderr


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


def test_the_demo_runs_more_jobs_than_gpus_to_the_end(machine):
    done = machine(None).run("gpuctl", "sandbox", "--gpus", "2", "--", ROOT / "examples/demo.sh")
    assert ("is waiting" in done.stdout, done.stdout.count("finished")) == (True, 5)


def test_imports_keep_to_the_layers():
    subprocess.run(["lint-imports", "--no-cache"], cwd=ROOT, env=clean_environment(), check=True)
