"""A crash at each step of every write to the ledger, in turn, costs nothing but that write."""

import json
import shutil
from itertools import count

import psutil
import pytest
from harness import ROOT, is_alive, wait_until


def crashes(box):
    """Environments that crash at step 1, 2 and so on, until a whole run has had fewer steps."""
    shutil.copy(ROOT / "tests/support/programs/crash_at.py", box.work / "sitecustomize.py")
    steps = box.work / "steps"
    for step in count(1):
        steps.write_bytes(b"")
        yield {"PYTHONPATH": str(box.work), "CRASH_COUNT": str(steps), "CRASH_AT": str(step)}
        if steps.stat().st_size < step:
            assert step > 5
            return


def wait_for_keepers(*staying):
    """Wait until only the pids in `staying` are left, because a keeper goes on writing after its job has ended."""

    def others():
        children = psutil.Process().children(recursive=True)
        return [child.pid for child in children if is_alive(child.pid) and child.pid not in staying]

    wait_until(lambda: not others(), "the keepers to end")


@pytest.mark.slow
def test_while_the_ledger_is_made(one):
    for step, env in enumerate(crashes(one)):
        assert one.mask(env=env) == one.mask(env=env | {"CRASH_AT": "0"}) == "0"
        wait_for_keepers()
        assert one.ledger.stat().st_mode & 0o7777 == 0o1777
        shutil.rmtree(one.ledger)
        if step == 6:  # From here on, the steps are those of any launch.
            break


@pytest.mark.slow
def test_during_a_job_that_also_reaps_a_dead_one(two):
    holder = two.hold("--devices", "0")
    keeper = psutil.Process(two.ticket(holder.id)["keeper"])
    dead, ids = two.ticket(holder.id), []
    dead["job"] |= {"boot": "another boot"}
    for dead_id, env in zip(count(100, 10), crashes(two)):
        (two.ledger / f"{dead_id}.json").write_text(json.dumps(dead | {"gpus": [two.gpus[1].uuid]}))
        job, mask = two.run("gpurun", "sh", "-c", "echo $GPURUN_JOB $CUDA_VISIBLE_DEVICES", env=env).stdout.split()
        assert mask == "1"
        ids += [dead_id, int(job)]
        wait_for_keepers(holder.pid, keeper.pid, *(reader.pid for reader in keeper.children()))
    assert (two.mask(), list(two.jobs())) == ("1", [holder.id])
    recorded = [job["id"] for job in two.json("history")["jobs"]]
    assert set(ids) <= set(recorded) and len(set(recorded)) == len(recorded) and len(set(ids)) == len(ids)


@pytest.mark.slow
def test_during_a_drain(two):
    two.run("gpuctl", "drain", "0")
    for env in crashes(two):
        done = two.run("gpuctl", "drain", "1", env=env, status=None)
        assert two.states() in (["drained", "drained"], *[["drained", "idle"]] * bool(done.returncode))


@pytest.mark.slow
def test_during_a_reservation_and_its_release(one):
    for env in crashes(one):
        done = one.shell("gpuctl reserve -t 1h && gpuctl release", env=env, status=None)
        if jobs := list(one.jobs().values()):
            assert done.returncode and [(job["state"], job["gpus"]) for job in jobs] == [("reserved", [0])]
            one.run("gpuctl", "release")
    recorded = [job["id"] for job in one.json("history")["jobs"]]
    assert len(set(recorded)) == len(recorded)
