"""Emptying a GPU, testing it, and the audit trail of that."""

import csv
import io
import json
import socket
from contextlib import ExitStack, suppress

import pytest
from enforced_site import ANN, BOB, MINORS, OPERATOR, PYTHON
from harness import CUDA_JOB


def test_drain_waits_for_jobs_and_for_work_outside_gpurun_on_its_gpus_only(two):
    job, _ = two.hold("--devices", "0", "-n", "resnet"), two.hold("--devices", "1")
    stray = two.spawn(*CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": "0"})
    stray.line()
    drain = two.spawn("gpuctl", "drain", "0", "--wait")
    two.until_said(drain, f'"resnet"); pid {stray.pid}')
    job.finish()
    two.until_said(drain, f"waiting for pid {stray.pid}")
    assert drain.poll() is None
    stray.finish()
    assert drain.wait(60) == 0 and "nothing is left on GPU 0" in drain.said


def test_drain_does_not_call_a_gpu_empty_that_cannot_be_read(two):
    two.run("gpuctl", "drain", "0")
    two.gpus[0].lost = True
    two.hardware.save()
    assert "cannot be read" in two.run("gpuctl", "drain", "0", "--wait", status=75).stderr


def test_drain_does_not_call_a_gpu_empty_that_has_been_resumed(one):
    job = one.hold()
    drain = one.spawn("gpuctl", "drain", "all", "--wait")
    one.until_said(drain, "waiting for job 1")
    one.run("gpuctl", "resume", "all")
    job.finish()
    assert drain.wait(60) == 125 and "back in service" in drain.said


def test_a_drained_gpu_can_be_tested_despite_its_fault_its_pool_and_a_reservation(two):
    two.configure('[pools.none]\ngpus = [1]\nallow = []\n[hooks]\njob_start = ["/bin/false"]')
    assert "--drained is for GPUs that are drained" in two.refusal("--drained")
    two.run("gpuctl", "reserve", "--devices", "1", "-t", "1h", "--for", "61001")
    two.run("gpuctl", "drain", "1")
    two.gpus[1].recovery_action = 1
    two.hardware.save()
    test = two.hold("--drained")
    assert test.mask == "1" and "among the drained ones" in two.refusal("--drained", status=75)
    test.finish()
    two.gpus[1].lost = True
    two.hardware.save()
    two.refusal("--drained", status=75)


def test_the_audit_trail_has_one_entry_for_each_change(two):
    def change(*words):
        return two.run("gpuctl", *words).stdout.strip()

    assert "Nothing has been changed" in change("audit")
    job = two.hold("-t", "1h")
    change("extend", job.id, "10m", "--reason", "nearly done")
    sweep = two.detach("--grid", "n=1,2,3", "sh", "-c", "touch began; sleep 600 # {n}")
    two.until((two.work / "began").exists, "the sweep to begin")
    change("hold", sweep)
    change("release", sweep)
    change("cancel", sweep, "--reason", "=wrong \x1b[2Jdata")
    change("cancel", job.id, "--reason", "repair")
    change("drain", "0", "--reason", "fan")
    change("resume", "0")
    reservation = change("reserve", "-t", "1h", "--at", "1d", "--every", "1w")
    change("release", reservation)
    two.run("gpuctl", "drain", "7", status=125)

    entries = two.json("audit")["entries"]
    assert [(entry["action"], entry["ids"] or entry["labels"]) for entry in entries] == [
        ("extend", [job.id]),
        *((action, [sweep]) for action in ("hold", "release", "cancel")),
        ("cancel", [job.id]),
        ("drain", ["0"]),
        ("resume", ["0"]),
        *((action, [int(reservation)]) for action in ("reserve", "release")),
    ]
    assert "(repair)" in two.record(job.id)["outcome"] and "(=wrong" in two.record(sweep)["outcome"]
    assert "\x1b" not in change("audit") and "by 10m" in change("audit") and "fan" not in change("audit", "-n", "3")
    assert list(csv.DictReader(io.StringIO(change("audit", "--csv"))))[3]["reason"] == "'=wrong \\x1b[2Jdata"


@pytest.mark.root
@pytest.mark.slow
def test_an_operator_empties_and_tests_a_gpu_and_root_keeps_the_trail_and_tells_syslog(site):
    def as_operator(*words):
        return site.run("gpuctl", *words, uid=OPERATOR).stderr

    site.configure(f"[policy]\noperators = [{OPERATOR}]")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(site.path("/dev/log")))
        syslog.settimeout(60)
        running, other = site.hold("--devices", "0", uid=ANN), site.hold("--devices", "1", uid=BOB)
        queued, foreground = site.detach("--devices", "0", "true", uid=ANN), site.queue("--devices", "0", uid=ANN)
        for verb in ("cancel", "hold"):
            site.run("gpuctl", verb, "-u", ANN, uid=BOB, status=125)
        site.run("gpuctl", "drain", "0", "--reason", "fan", env={"SUDO_UID": str(BOB)})
        assert f"job {foreground.id} cannot be held" in as_operator("hold", "-u", ANN, "--reason", "repair\nroot: x")
        assert "has held it (repair" in site.jobs()[queued]["reason"]
        site.until(lambda: site.run("gpuctl", "release", queued, uid=ANN, status=None).returncode, "a refusal")
        as_operator("cancel", "-u", ANN, "--reason", "repair")
        as_operator("drain", "0", "--wait")
        messages = [syslog.recv(4096).decode() for _ in range(6)]
    assert all(f"cancelled by {OPERATOR} (repair)" in site.record(each)["outcome"] for each in (running.id, queued))
    assert other.poll() is None
    assert "only for administrators" in site.refusal("--drained", uid=ANN)
    assert site.openable("gpurun", "--drained", uid=OPERATOR) == [MINORS[0]]

    assert messages[0].startswith("<85>") and messages[0].endswith(f"root (sudo by {BOB}): drain GPU 0; reason: fan")
    assert messages[1].endswith(f"{OPERATOR}: hold job {queued} of {ANN}; reason: repair\\nroot: x")
    forged = json.dumps({"type": "RecordOwn", "ids": [other.id], "what": "cancel"})
    client = site.spawn(PYTHON, "raw_client.py", uid=ANN, bufsize=0)
    client.stdin.write(f"{forged}\n".encode())
    assert "recorded" in client.line()
    entries = site.json("audit", "-u", ANN, uid=BOB)["entries"]
    assert {(entry["uid"], entry["owner"]) for entry in entries} == {(OPERATOR, str(ANN))}
    cancelled = [job_id for entry in entries if entry["action"] == "cancel" for job_id in entry["ids"]]
    assert sorted(cancelled) == [running.id, queued, foreground.id]


@pytest.mark.root
@pytest.mark.slow
def test_a_syslog_daemon_that_is_stuck_does_not_hold_up_a_cancel(site):
    job = site.hold(uid=ANN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog, ExitStack() as senders:
        syslog.bind(str(site.path("/dev/log")))
        for _ in range(20):  # A sender's own buffer can fill before the daemon's queue does.
            sender = senders.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            with suppress(BlockingIOError):
                while True:
                    sender.sendto(b"x", socket.MSG_DONTWAIT, str(site.path("/dev/log")))
        site.run("gpuctl", "cancel", job.id)
    assert site.json("audit")["entries"][-1]["ids"] == [job.id]
    assert "cannot write to syslog" in site.run("gpuctl", "doctor", "--log").stdout
