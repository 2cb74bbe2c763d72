"""What a release stored must open whole in every later one. Never edit the files under formats/: add a folder."""

import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from enforced_site import ANN, BOB
from harness import ROOT

from gpurun import codec
from gpurun.config.manifest import Manifest


def test_a_ledger_of_version_1_opens_whole(machine):
    box = machine(3)
    box.ledger.mkdir()
    for path in (ROOT / "tests/compatibility/formats/1").iterdir():
        shutil.copy(path, box.ledger / path.name.replace(".0", f".{os.geteuid()}"))
    box.configure(f'[policy]\noperators = ["{os.geteuid()}"]')

    status = box.json("status")
    assert (status["gpus"][2]["state"], status["gpus"][2]["reason"]) == ("drained", "is drained: ECC errors")
    assert [(job["name"], job["holder"], job["gpus"]) for job in status["jobs"]] == [("class", "@7000", [1])]
    past = {job["name"]: (job["cause"], job["exit_status"], job["gpus"]) for job in box.history().values()}
    assert past == {"done": ("exited", 3, [0]), "held": ("lost", None, [0]), "queued": ("lost", None, [])}
    assert "gpurun_user_usage_seconds{" in box.run("gpuctl", "metrics").stdout
    assert box.hold().id == 5


@pytest.mark.root
def test_roots_ledger_and_the_manifest_of_version_1_open_whole(site):
    stored = ROOT / "tests/compatibility/formats/1-enforced"
    for path in stored.iterdir():
        shutil.copy(path, site.ledger)
    installed = codec.build(Manifest, codec.parse((stored / "manifest.json").read_bytes()))
    assert (installed.fence, installed.enforce.scope, installed.enforce.max_requests) == (True, "/user.slice", 9)

    assert site.states(uid=ANN) == ["idle", "reserved", "drained", "idle"]
    assert site.hold(uid=ANN).id == 5
    past = {job["name"]: (job["uid"], job["cause"]) for job in site.history().values()}
    assert past == {"done": (ANN, "exited"), "held": (BOB, "lost"), "queued": (ANN, "lost")}


def test_a_spool_and_a_backlog_of_version_1_open_whole(one):
    stored = ROOT / "tests/compatibility/formats/spool-1"
    one.detach("--hold", "true")  # This makes a file with the name that the spool has here.
    one.kill_all()
    one.spool().write_bytes(b"")
    shutil.copy(stored / "backlog-0.0", one.ledger / f"backlog-0.{os.geteuid()}")
    with closing(sqlite3.connect(one.spool())) as spool, spool:
        spool.executescript((stored / "spool.sql").read_text().replace("/home/ann", str(one.work)))
        spool.execute("UPDATE jobs SET ended = ? WHERE ended", [time.time()])
    listed = {job["name"]: job["state"] for job in one.jobs(env={"HOME": str(one.work / "other")}).values()}
    assert listed == dict.fromkeys(("list", "running", "waiting", "dependent", "grid"), "held")
    (one.ledger / f"backlog-0.{os.geteuid()}").unlink()  # Its listings name the spool by a path of another machine.

    (one.work / "fixed").touch()
    assert one.run("gpuctl", "retry", "--here", 1, 3).stdout == "10\n3\n"
    one.run("gpuctl", "release", "--all", "--here")
    one.run("gpuctl", "wait", 10, 3, 7, 8, 9)
    logs = [one.run("gpuctl", "logs", job_id).stdout.partition("gpurun:")[0] for job_id in (10, 3, 7, 8, 9)]
    assert logs == ["kept 3\n", "[4] two b\n[6] three b\n", "0022\n", "dependent\n", "[1] 1\n[2] 2\n"]


def test_a_spool_of_version_2_opens_with_its_hooks_and_the_event_that_was_not_yet_taken(one):
    one.detach("--hold", "true")
    one.kill_all()
    with closing(sqlite3.connect(one.spool())) as spool:
        context = spool.execute("SELECT place, terms FROM jobs").fetchone()
    one.spool().write_bytes(b"")
    stored = (ROOT / "tests/compatibility/formats/spool-2/spool.sql").read_text()
    with closing(sqlite3.connect(one.spool())) as spool, spool:
        spool.executescript(stored.replace("/home/ann", str(one.work)))
        spool.execute("UPDATE jobs SET place = ?, terms = ?, ended = ended * 0 + ?", [*context, time.time()])
    shutil.rmtree(one.ledger)

    one.run("gpuctl", "release", "--all")
    path = one.work / "ended"
    one.until(lambda: path.exists() and sorted(path.read_text().splitlines()) == ["done 3", "held 0"], "both hooks")


def test_the_totals_the_audit_trail_and_a_repeating_reservation_of_version_1_open_whole(two):
    two.ledger.mkdir()
    for path in (ROOT / "tests/compatibility/formats/1-administration").iterdir():
        shutil.copy(path, two.ledger / path.name.replace(".0", f".{os.geteuid()}"))
    (lab,) = two.jobs().values()
    assert (lab["name"], lab["holder"], lab["every"], round(lab["ends"] - lab["started"])) == (
        "lab",
        "@7000",
        604800,
        3600,
    )
    assert [(entry["action"], entry["reason"]) for entry in two.json("audit")["entries"]] == [("reserve", "class")]
    assert 'outcome="failed"} 1.0' in two.run("gpuctl", "metrics").stdout
    assert [row["gpu"] for row in two.json("report", "--by", "gpu")["gpus"] if row["unmanaged_hours"]] == ["0", "1"]


def test_a_job_that_was_suspended_before_a_reboot_keeps_the_time_that_it_ran(one):
    one.ledger.mkdir()
    for path in (ROOT / "tests/compatibility/formats/1-suspended").iterdir():
        shutil.copy(path, one.ledger / path.name.replace(".0", f".{os.geteuid()}"))
    shutil.copy(ROOT / "tests/compatibility/formats/1/account.0", one.ledger / f"account.{os.geteuid()}")
    one.hold()
    one.until(lambda: len(one.json("history")["jobs"]) == 2, "the lost job's record")
    first, last = one.json("history")["jobs"]
    assert (first["cause"], round(first["ran"]), first["gpus"]) == ("suspended", 3, [0])
    assert (last["name"], last["cause"], round(last["ran_before"])) == ("paused", "lost", 3)
