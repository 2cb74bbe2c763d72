"""`gpuctl doctor --report`, and replaying what it wrote with `gpuctl sandbox --from`."""

import json
import re

import pytest
from harness import ROOT

from gpurun.driver.standin import COMPUTE, GRAPHICS, Process
from gpurun.units import GIB, MIB


def report(box, *prefix, **options):
    path = box.work / f"report{len(prefix)}.json"
    box.run(*prefix, "gpuctl", "doctor", "--report", path, **{"status": None} | options)
    return path


def replaying(path):
    return "gpuctl", "sandbox", "--from", path, "--"


def calls(path):
    """A replay moves the pids out of this machine's range."""
    found = json.loads(path.read_text())["calls"]
    for call in found:
        if "RunningProcesses" in call["call"]:
            call["answer"] = {each["pid"] % (1 << 22): each["usedGpuMemory"] for each in call.get("answer", ())}
    return found


def test_the_stand_in_answers_as_a_real_h100_did(one):
    recorded = ROOT / "tests/driver/reports/h100-580.json"
    replayed = report(one, *replaying(recorded))
    assert calls(replayed) == calls(recorded)
    real, ours = (
        [(each["check"], each["level"]) for each in json.loads(path.read_text())["self_test"]]
        for path in (recorded, replayed)
    )
    assert ours == real


@pytest.mark.slow
def test_a_replay_gives_the_recorded_answer_to_every_call(machine):
    box = machine(6)
    busy, old, sick, sliced, lost, idle = box.gpus
    busy.processes = [Process(4_000_000, 5 * GIB), Process(4_000_001, 51 * MIB, COMPUTE | GRAPHICS)]
    busy.name, busy.utilization, busy.display, busy.nvlink, idle.nvlink = "NVIDIA A10", 80, True, 1, 1
    old.errors = {"GetMemoryInfo_v2": 13, "GetComputeRunningProcesses_v3": 13, "GetComputeRunningProcesses_v2": 13}
    old.processes, old.numa, old.near_cpus, old.unsupported = [Process(4_000_002, -1)], 1, 0xFF << 70, "power"
    sick.recovery_action, sick.ecc_errors, sick.remap_pending, sick.fabric_state, sick.numa_memory = 1, 7, True, 2, 0
    sliced.partition({0: "3g.20gb", 2: "1g.10gb"})
    lost.lost = True
    box.hardware.version, box.hardware.cuda_version = "550.54.15", 12040
    box.hardware.save()
    first = report(box)
    assert calls(report(box, *replaying(first))) == calls(first)
    replayed = json.loads(box.run(*replaying(first), "gpuctl", "status", "--json").stdout)
    assert [gpu["state"] for gpu in replayed["gpus"]] == box.states()
    assert {each["check"]: each["level"] for each in json.loads(first.read_text())["self_test"]}["mask"] == "ok"


@pytest.mark.parametrize(
    ("fault", "value", "says"),
    [("init_error", 18, "needs a reboot"), ("crash", True, "crashed"), ("gpus", [], "no GPU")],
)
def test_a_broken_driver_is_reported_and_replayed_too(one, fault, value, says):
    setattr(one.hardware, fault, value)
    one.hardware.save()
    assert says in one.run(*replaying(report(one, status=1)), "gpurun", "true", status=125).stderr


@pytest.mark.slow
def test_a_call_that_hangs_is_recorded_and_hangs_in_the_replay(two):
    two.policy(driver_timeout="2s")
    two.gpus[0].hang = True
    two.hardware.save()
    two.run("gpuctl", "drain", "1")  # Which keeps the self-test, with its many slow readings, from running.
    path = report(two)
    assert {"call": "nvmlDeviceGetHandleByIndex", "gpu": None, "arguments": [0]} in calls(path)
    assert "does not answer" in two.run(*replaying(path), "gpuctl").stdout


@pytest.mark.parametrize("policy", ["", '[pools.secret]\ngpus = [0, 1]\nallow = ["secret-user"]'])
def test_a_report_names_no_user_command_or_path(two, policy):
    job = two.hold("-n", "secret-name")
    two.gpus[0].processes = [Process(two.spawn("secret-program", executable="cat").pid, GIB), Process(job.pid, GIB)]
    two.hardware.save()
    two.configure(policy)
    text = report(two).read_text()
    user = two.jobs()[job.id]["user"]
    assert re.findall(rf"secret|\b{user}\b|{two.folder}", text) == []
    assert json.loads(text)["self_test"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (None, "No such file"),
        ("", "not a JSON object"),
        ('{"version": 1, "findings": []}', "no list of calls"),
        ('{"version": 2, "calls": []}', "only version 1"),
        ('{"version": 1, "calls": [5]}', "call number 1"),
        ('{"version": 1, "calls": [{"call": "nvmlDeviceGetCount", "gpu": null, "answer": 1e9}]}', "call number 1"),
        (" " * (9 << 20), "limit of 8 MiB"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_report_is_refused(one, content, says):
    if content is not None:
        (one.work / "file").write_text(content)
    assert says in one.run(*replaying("file"), "true", status=125).stderr


def test_a_report_that_cannot_be_written_is_refused_before_the_self_test(one):
    assert "cannot write" in one.run("gpuctl", "doctor", "--report", "no/such/folder", status=125).stderr
    assert not one.history()
