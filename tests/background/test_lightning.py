"""The recipe for PyTorch Lightning, run on the CPU with two ranks. TEST_LAUNCHERS is the bin folder that has it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import docs_block

pytestmark = pytest.mark.slow

PYTHON = Path(os.environ.get("TEST_LAUNCHERS") or Path(sys.executable).parent) / "python"
# The weight counts the optimizer's steps, so it shows any step that is lost or made twice.
MODEL = """
import os, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, index):
        time.sleep(0.02)
        if self.global_rank == 0:
            with open("steps", "a") as file:
                print(os.environ["GPURUN_ATTEMPT"], int(self.weight.item()), file=file)
        return -self.weight.sum()

    def on_train_batch_end(self, *_):
        if os.environ["GPURUN_ATTEMPT"] == "3" and self.global_step % 10 == 0:
            self.trainer.should_stop = True

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.zeros(10_000, 1), num_workers=1)
"""


def test_a_run_that_is_preempted_twice_finishes_from_its_checkpoints(two):
    if subprocess.run([PYTHON, "-c", "import lightning"], capture_output=True).returncode:
        pytest.skip("needs lightning, in this environment or in TEST_LAUNCHERS")
    recipe = docs_block("recipes.md", "PyTorch Lightning", "python")
    (two.work / "train.py").write_text(recipe.replace("Trainer(", "Trainer(accelerator='cpu', devices=2, "))
    (two.work / "model.py").write_text(MODEL)
    steps = two.work / "steps"
    steps.touch()
    job_id = two.detach("-g", 2, "--preemptible", "--signal", "USR1@2m", "--requeue", PYTHON, "train.py")

    def attempts():
        return [line.split()[0] for line in steps.read_text().splitlines()]

    for attempt in "12":
        two.until(lambda attempt=attempt: attempts().count(attempt) >= 5, f"attempt {attempt} to train")
        two.run("gpurun", "true")
    two.run("gpuctl", "wait", job_id)
    weights = [int(line.split()[1]) for line in steps.read_text().splitlines()]
    assert weights == list(range(len(weights))) and attempts()[-1] == "3"
    runs = [(row["cause"], row["exit_status"]) for row in two.json("history")["jobs"] if row["id"] == job_id]
    assert runs == [("preempted", 0), ("preempted", 0), ("exited", 0)]
