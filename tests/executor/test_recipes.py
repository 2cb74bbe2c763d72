"""The code blocks of the docs, run with the real libraries.

TEST_RECIPES is the bin folder of an environment that has those libraries and gpurun. The default is our own.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from api_programs import source
from harness import docs_block

pytestmark = pytest.mark.slow

BIN = Path(os.environ.get("TEST_RECIPES") or Path(sys.executable).parent)
ENV = {"PATH": f"{BIN}:/usr/bin:/bin"}
# It returns only once two calls have run at the same time, and records where each ran.
MODEL = """
    def train(rate):
        mask = use_cuda()
        meet(2)
        with open('runs', 'a') as file: print(os.environ['GPURUN_JOB'], mask, file=file)
        return rate * 2
"""


def require(*modules):
    for module in modules:
        if subprocess.run([BIN / "python", "-c", f"import {module}"], capture_output=True).returncode:
            pytest.skip(f"needs {module}, in this environment or in TEST_RECIPES")


def block(heading, language, page="recipes.md"):
    return docs_block(page, heading, language)


def runs(box):
    """How many jobs have trained, and on which GPUs."""
    jobs, masks = zip(*map(str.split, (box.work / "runs").read_text().splitlines()), strict=True)
    return len(set(jobs)), sorted(set(masks))


@pytest.fixture
def box(two):
    (two.work / "model.py").write_text(source(MODEL))
    return two


def run_block(box, heading, page="recipes.md"):
    (box.work / "main.py").write_text(block(heading, "python", page))
    return box.run("python", "main.py", env=ENV)


def test_the_executor(box):
    run_block(box, "Running functions on GPUs", "python.md")
    assert runs(box)[0] == 3


def test_optuna(box):
    require("optuna")
    assert list(ast.literal_eval(run_block(box, "Optuna").stdout)) == ["rate"]
    assert runs(box) == (8, ["0", "1"])


def test_hydra(box):
    require("hydra", "hydra_plugins.hydra_joblib_launcher")
    (box.work / "app.py").write_text(block("Hydra", "python"))
    box.shell(block("Hydra", "sh"), env=ENV)
    assert runs(box) == (4, ["0", "1"])


def test_joblib(box):
    require("joblib")
    assert run_block(box, "joblib").stdout == "[0.2, 0.02, 0.002, 0.0002]\n"
    assert runs(box) == (4, ["0", "1"])


def write_tests(box, conftest, body):
    (box.work / "conftest.py").write_text(conftest)
    tests = f"import gpurun, model, pytest\n@pytest.mark.parametrize('n', range(8))\ndef test_it(n):\n    {body}\n"
    (box.work / "test_model.py").write_text(tests)


def test_pytest_xdist(box):
    require("xdist")
    write_tests(box, block("pytest-xdist", "python"), "model.train(n)")
    command = block("pytest-xdist", "sh").strip()
    assert "8 passed" in box.shell(command, env=ENV).stdout
    assert runs(box) == (4, ["0", "1"])
    too_many = box.spawn("sh", "-c", f"{command} -n 5 >&2", env=ENV)
    assert (too_many.wait(120) != 0, "has room for 1/2" in too_many.said) == (True, True)


@pytest.mark.parametrize(
    ("conftest", "body"),
    [
        ("", "with gpurun.lease(wait=True): model.use_cuda()"),
        (block("pytest-xdist", "python").replace('fraction="1/2", wait=False', "wait=True"), "pass"),
    ],
    ids=["in each test", "in each worker"],
)
def test_more_xdist_workers_than_gpus_get_an_error_instead_of_hanging(box, conftest, body):
    require("xdist")
    write_tests(box, conftest, body)
    run = box.spawn("sh", "-c", "pytest -n 3 >&2", env=ENV)
    assert (run.wait(120) != 0, "would wait for ever" in run.said) == (True, True)


def test_a_joblib_worker_is_told_why_it_waits_and_starts_when_an_idle_one_ends(box):
    require("joblib")
    code = """
        import joblib
        def task():
            meet(3)
            with gpurun.lease(wait=True): return use_cuda()
        with joblib.parallel_config('loky', idle_worker_timeout=8):
            print(len(joblib.Parallel(3)(joblib.delayed(task)() for _ in range(3))))
    """
    done = box.run("python", "-c", source(code), env=ENV)
    assert (done.stdout, done.stderr.count("cannot start while")) == ("3\n", 1)
