"""What a release stored must open whole in every later one. Never edit the files under formats/: add a folder."""

import os
import shutil

from harness import ROOT


def test_a_ledger_of_version_1_opens_whole(machine):
    box = machine(3)
    box.ledger.mkdir()
    for path in (ROOT / "tests/formats/1").iterdir():
        shutil.copy(path, box.ledger / path.name.replace(".0", f".{os.geteuid()}"))
    box.configure(f'[policy]\noperators = ["{os.geteuid()}"]')

    status = box.json("status")
    assert (status["gpus"][2]["state"], status["gpus"][2]["reason"]) == ("drained", "is drained: ECC errors")
    assert [(job["name"], job["holder"], job["gpus"]) for job in status["jobs"]] == [("class", "@7000", [1])]
    past = {job["name"]: (job["cause"], job["exit_status"], job["gpus"]) for job in box.history().values()}
    assert past == {"done": ("exited", 3, [0]), "held": ("lost", None, [0]), "queued": ("lost", None, [])}
    assert "gpurun_user_usage_seconds{" in box.run("gpuctl", "metrics").stdout
    assert box.hold().id == 5
