"""gpuctl sandbox, and the demo that runs in it."""

import os
import sys
from pathlib import Path

import pytest
from harness import ROOT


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


@pytest.mark.slow
def test_the_demo_runs_more_jobs_than_gpus_to_the_end(machine):
    done = machine(None).run("gpuctl", "sandbox", "--gpus", "2", "--", ROOT / "examples/demo.sh")
    assert ("is waiting" in done.stdout, done.stdout.count("finished")) == (True, 5)


def test_the_sandbox_is_not_deleted_while_a_keeper_still_charges_the_last_job(machine):
    box = machine(None)
    slow_charge = (
        "import os, time, gpurun.ledger.totals as totals\n"
        "def save(mutex, folder, *_):\n"
        "    time.sleep(1)\n"
        f"    os.symlink(str(os.path.isdir(folder.path)), '{box.work}/ledger-existed')\n"
        "totals.save = save"
    )
    box.run("gpuctl", "sandbox", "--", "gpurun", "true", env=box.patched(slow_charge))
    assert os.readlink(box.work / "ledger-existed") == "True"
