"""A crash of root's keeper at each step of every change, in turn, opens no GPU and costs nothing but that change."""

import json
from itertools import count

import pytest
from enforced_site import ANN, BOB, MINORS, OPERATOR
from harness import ROOT, wait_until

pytestmark = [pytest.mark.root, pytest.mark.slow]
REPORT = "echo $GPURUN_JOB $(openable)"


def crashes(site):
    """Root's processes that start during each iteration crash at step 1, 2 and so on, until there are fewer steps.

    Each yields a function that ends the crashing, so that the test can look at the result.
    """
    keeper, steps = site.path(f"{site.manifest['release']}/keeper"), site.folder / "steps"
    sound, program = keeper.read_text(), (ROOT / "tests/support/programs/crash_at.py").read_text()
    for step in count(1):
        steps.write_bytes(b"")
        crash = f"import os; os.environ.update(CRASH_COUNT='{steps}', CRASH_AT='{step}'); exec({program!r}, {{}})"
        keeper.write_text(sound.replace("; from gpurun", f"; {crash}; from gpurun"))
        yield lambda: keeper.write_text(sound)
        if steps.stat().st_size < step:
            assert step > 5
            return


def wait_for_keepers(site, *staying):
    procs = site.cgroup("gpurun-keepers") / "cgroup.procs"
    wait_until(lambda: set(procs.read_text().split()) <= set(staying), "root's keepers to end", procs.read_text)


def test_during_a_job(site):
    holder = site.shell_in_job("--devices", "0", uid=BOB)
    staying = (site.cgroup("gpurun-keepers") / "cgroup.procs").read_text().split()
    ids = []
    for mend in crashes(site):
        job_id, *minors = site.run("gpurun", "-w", "--among", "0,1", "sh", "-c", REPORT, uid=ANN).stdout.split()
        assert minors == [str(MINORS[1])]
        ids.append(int(job_id))
        for agent in site.helpers("gpurun-agent"):  # Root's keeper stays for as long as the agent does.
            if agent.uids().real == ANN:
                site.signal(agent.pid, 9)
        wait_for_keepers(site, *staying)
        mend()
        assert site.openable(uid=ANN) == []
    assert holder.ask("openable") == str(MINORS[0])
    assert site.openable("gpurun", "-g", "3", uid=ANN) == sorted(MINORS[1:])
    site.until(lambda: len(list(site.cgroup("").rglob("gpurun-job-*"))) == 1, "the ended jobs' cgroups to be removed")
    recorded = [job["id"] for job in site.json("history")["jobs"]]
    assert set(ids) <= set(recorded) and len(set(recorded)) == len(recorded) and len(set(ids)) == len(ids)
    assert json.loads((site.ledger / f"totals.{ANN}").read_text())["week_used"] > 0


def test_during_a_drain(site):
    site.configure(f"[policy]\noperators = [{OPERATOR}]")
    site.run("gpuctl", "drain", "0")
    for mend in crashes(site):
        done = site.run("gpuctl", "drain", "1", uid=OPERATOR, status=None)
        mend()
        assert site.states()[:2] in (["drained", "drained"], *[["drained", "idle"]] * bool(done.returncode))
        assert done.returncode or site.json("audit")["entries"][-1]["uid"] == OPERATOR
        site.run("gpuctl", "resume", "1")


def test_during_a_repeating_reservation_and_its_release(site):
    site.configure(f"[policy]\noperators = [{OPERATOR}]")
    script = "gpuctl release $(gpuctl reserve --devices 0 -t 1h --every 1d || echo 0)"
    for mend in crashes(site):
        done = site.shell(script, uid=OPERATOR, status=None)
        mend()
        if jobs := site.jobs():
            assert done.returncode and [(job["every"], job["gpus"]) for job in jobs.values()] == [(86400, [0])]
            site.run("gpuctl", "release", *jobs)
    recorded = [job["id"] for job in site.json("history")["jobs"]]
    assert recorded and len(set(recorded)) == len(recorded)
