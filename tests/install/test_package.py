"""The package as users get it."""

import os
import shutil
import subprocess
import sys
from functools import cache
from glob import glob
from pathlib import Path

import pytest
from harness import ROOT, clean_environment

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
    by_version = {}
    for path in filter(None, candidates + [shutil.which(f"python3.{minor}") for minor in range(10, 20)]):
        result = subprocess.run([path, "-c", "import sys; print(sys.version_info[1])"], capture_output=True)
        if result.returncode == 0 and int(result.stdout) >= 10:
            by_version.setdefault(int(result.stdout), path)
    return by_version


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
@pytest.mark.slow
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
