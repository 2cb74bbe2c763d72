"""The short pass, which starts the first waiter after a reading of only the GPUs that were released."""

from itertools import pairwise

import pytest

from gpurun.driver.standin import Process
from gpurun.units import GIB

# NVML stays open however slow the test is, no timer reads it, and each pass notes its kind and whether it granted.
WATCHED = """
from gpurun.keeper import gpus, grants, wakeups
gpus._KEEP_OPEN = wakeups._POLL = wakeups._FRONT_POLL = wakeups._SLOWEST_POLL = 1e6

def noted(kind, method):
    def run(self, *arguments, **options):
        method(self, *arguments, **options)
        with open({path!r}, "a") as file:
            print(kind + "-grant" * self.has_granted, file=file)
    return run

grants.Pass.run = noted("full", grants.Pass.run)
grants.Pass.run_for_first = noted("short", grants.Pass.run_for_first)
"""


def watched(box, more=""):
    return box.patched(WATCHED.format(path=str(box.work / "passes")) + more)


def passes(box):
    return (box.work / "passes").read_text().split()


def end_and_see_a_full_pass(box, holder):
    before = passes(box).count("full")
    holder.finish()
    box.record(holder.id)
    box.until(lambda: passes(box).count("full") > before, "a full pass")


@pytest.mark.parametrize("own_agents", [False, True], ids=["one agent", "an agent each"])
def test_it_starts_waiters_in_order(one, own_agents):
    env = watched(one)
    contexts = [env | {"JOB_ID": str(number * own_agents)} for number in range(6)]
    jobs = [one.hold(env=contexts[0]), *(one.queue(env=context) for context in contexts[1:])]
    for ahead, behind in pairwise(jobs):
        assert not behind.has_output
        ahead.finish()
        behind.started()
        one.record(ahead.id)
    assert "short-grant" in passes(one)  # It is skipped whenever the reader happens to be busy.


@pytest.mark.parametrize(
    "change",
    [{"processes": [Process(0, 4 * GIB)], "used": 4 * GIB}, {"remap_failed": True}, {"lost": True}],
    ids=["unmanaged work", "a fault", "lost"],
)
def test_it_sees_what_has_happened_to_the_released_gpu(one, change):
    env = watched(one)
    holder, waiter = one.hold(env=env), one.queue("-x", env=env)
    vars(one.gpus[0]).update(change)
    one.hardware.save()
    end_and_see_a_full_pass(one, holder)
    assert one.jobs()[waiter.id]["state"] == "waiting"


def test_it_grants_no_gpu_that_it_has_not_read(two):
    env = watched(two)
    holder, waiter = two.hold("--devices", "0", env=env), two.queue("-x", "-g", "2", env=env)
    two.gpus[1].used = 4 * GIB
    two.hardware.save()
    end_and_see_a_full_pass(two, holder)
    assert two.jobs()[waiter.id]["state"] == "waiting"


def test_it_cannot_put_off_the_full_pass_twice(one):
    env = watched(one, "from gpurun.keeper import passes\npasses._EXEC_WITHIN = 1e6\n")
    jobs = [one.hold(env=env)]
    for _ in range(4):
        jobs.append(one.spawn("gpurun", "-w", "true", env=env))
        one.until(lambda: len(one.jobs()) == len(jobs), "the job to be queued")
    jobs[0].finish()
    assert [job.wait(60) for job in jobs] == [0] * 5
    assert ("short-grant", "short-grant") not in pairwise(passes(one))
