"""Double bookings in gpuctl status, doctor, top and metrics."""

import json
from types import SimpleNamespace

import pytest
from enforced_site import ANN, BOB
from harness import HOLD, Terminal

from gpurun.host import processes
from gpurun.model.gpu import Gpu
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, Entry, Ticket
from gpurun.report.double_bookings import confirmed
from gpurun.report.observer import Observation
from gpurun.state.snapshot import Snapshot, TicketScan

FORGED = 900


def forge(box, original):
    """Write a copy of a job's ticket for another live process. With protocol 2, no keeper takes it over."""
    process = box.spawn("cat")
    ticket = box.ticket(original) | {"id": FORGED, "keeper": None, "protocol": 2}
    ticket["started"] += 1
    ticket["job"] = {key: ticket["job"][key] for key in ("boot", "namespace")} | {
        "pid": process.pid,
        "start": processes.process(process.pid).start,
        "session": process.pid,
        "mark": processes.new_mark(),
    }
    draft = box.ledger / "draft"
    draft.write_text(json.dumps(ticket))
    draft.replace(box.ledger / f"{FORGED}.json")
    return process


def nested(box, outer_flags, *flags):
    return box.spawn("gpurun", *outer_flags, "sh", "-c", 'gpurun "$@"; true', "sh", *flags, *HOLD).started()


def test_two_exclusive_jobs_are_reported_everywhere_until_one_is_cancelled(two):
    two.hold()
    job = two.hold("-n", "[red]x\x1b")
    assert two.json("status")["double_bookings"] == []
    forge(two, job.id)

    (found,) = two.json("status")["double_bookings"]
    assert (found["label"], found["uuid"]) == ("1", two.gpus[1].uuid)
    assert (found["jobs"], found["parent"], found["cause"]) == ([job.id, FORGED], None, "exclusive")
    assert found["message"].startswith("GPU 1 is double-booked: it is held by job 2 (")
    assert found["message"].endswith(f'"[red]x\\x1b"), but jobs 2 and {FORGED} are exclusive')
    assert found["cure"].endswith(f"gpuctl cancel {FORGED}")

    text = two.run("gpuctl", "status", env={"COLUMNS": "60"}).stdout
    assert found["message"] in " ".join(text.split())
    assert found["cure"] in text
    finding = two.finding("double booking", "problem")
    assert (finding["message"], finding["cure"]) == (found["message"], found["cure"])
    assert "GPU 1 is double-booked" in two.run("gpuctl", "doctor", status=1).stdout
    metrics = two.run("gpuctl", "metrics").stdout.splitlines()
    assert [line.split()[-1] for line in metrics if line.startswith("gpurun_gpu_double_booked")] == ["0.0", "1.0"]
    Terminal(two, "gpuctl", "top").expect("GPU 1 is double-booked")

    two.run("gpuctl", "cancel", FORGED)
    two.until(lambda: not two.json("status")["double_bookings"], "the double booking to end")
    assert job.poll() is None


def test_bookings_beyond_the_gpus_memory_are_reported(one):
    forge(one, one.hold("-m", "16G").id)
    (found,) = one.json("status")["double_bookings"]
    assert (found["jobs"], found["cause"]) == ([1, FORGED], "memory")
    assert "32G is booked by job 1" in found["message"] and found["message"].endswith("there is only 24G")


@pytest.mark.parametrize(("flags", "cause"), [((), "exclusive"), (("-m", "8G"), "memory")])
def test_nested_jobs_are_compared_only_with_their_siblings(one, flags, cause):
    inner = nested(one, ("-m", "12G"), *flags)
    one.hold("-m", "12G")
    assert one.json("status")["double_bookings"] == []
    assert one.finding("double booking", "problem") is None
    forge(one, inner.id)
    (found,) = one.json("status")["double_bookings"]
    assert (found["jobs"], found["parent"], found["cause"]) == ([inner.id, FORGED], 1, cause)
    assert "double-booked inside job 1" in found["message"]


@pytest.mark.root
def test_another_user_sees_it_in_enforced_mode(site):
    forge(site, site.hold(uid=ANN).id)
    assert [found["jobs"] for found in site.json("status", uid=BOB)["double_bookings"]] == [[1, FORGED]]
    assert site.finding("double booking", "problem", uid=BOB)


OLD, NEW = (Ticket(job_id, 0, state=RUNNING, gpus=("A",), started=job_id) for job_id in (1, 2))
HIDDEN = OLD._replace(hidden=True)


def snapshot(*tickets):
    scan = TicketScan({ticket.id: ticket for ticket in tickets}, set(), set(), [], [])
    return Snapshot(0.0, Policy(), [Gpu(0, "A", capacity=1)], scan, {}, [], {})


@pytest.mark.parametrize(
    ("first", "second", "job_locked", "reported"),
    [
        ([OLD, NEW], [OLD, NEW], False, True),
        ([OLD, NEW], [NEW], False, False),
        ([OLD, NEW], [NEW, NEW._replace(id=3)], False, False),  # The second scan has met the next successor.
        ([OLD, NEW], [OLD._replace(started=3), NEW], False, False),  # The old job was queued again, and has started.
        ([HIDDEN, NEW], [HIDDEN, NEW], False, False),  # Only its keeper is left.
        ([HIDDEN, NEW], [HIDDEN, NEW], True, True),
    ],
)
def test_a_job_that_is_ending_is_not_reported_with_its_successor(first, second, job_locked, reported):
    machine = SimpleNamespace(
        snapshot=lambda reading: snapshot(*second),
        entry=lambda job_id: Entry(OLD, kept=True, job_locked=job_locked),
        confinement=SimpleNamespace(is_populated=lambda entry: False),
    )
    assert bool(confirmed(machine, Observation(None, snapshot(*first)))) == reported
