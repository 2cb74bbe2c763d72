"""gpuctl adopt."""

import pytest
from harness import CUDA_JOB, UNTIL_GO, is_alive, wait_until

from gpurun.host import processes
from gpurun.ledger import locks
from gpurun.ledger.folder import Folder


def test_adopt_gives_a_running_process_a_lease_on_the_gpus_that_it_uses(two):
    job = two.spawn("sh", "-c", '"$@"; true', "-", *CUDA_JOB, env={"CUDA_VISIBLE_DEVICES": "1"})
    worker = job.line().split()[0]
    waiter = two.queue("--devices", "1")
    job_id = int(two.run("gpuctl", "adopt", job.pid).stdout)
    gpu = two.json("status")["gpus"][1]
    assert (gpu["state"], gpu["jobs"], gpu["unmanaged"]) == ("exclusive", [job_id], [])
    assert "already a part of job" in two.run("gpuctl", "adopt", worker, status=125).stderr
    two.run("gpuctl", "cancel", job_id)
    waiter.started()


def test_adopt_takes_a_child_that_is_started_while_it_waits_for_its_grant(one):
    job = one.spawn("sh", "-c", f'exec 3<&0; "$@" <&3 & {UNTIL_GO}; sleep 600 & echo $!; wait', "-", *CUDA_JOB)
    job.line()
    one.create_ledger()
    with locks.mutex(Folder(str(one.ledger), follow=True)):
        adopt = one.spawn("gpuctl", "adopt", job.pid)
        wait_until(lambda: one.helpers("gpurun-agent"), "an agent")
        (one.work / "go").touch()
        late = int(job.line())
    one.run("gpuctl", "cancel", adopt.line())
    wait_until(lambda: not is_alive(late), "the child to be ended")


def test_adopt_leaves_a_child_that_is_a_job_of_its_own_in_that_job(two):
    script = 'exec 3<&0; gpurun --devices 0 sh -c "echo; exec cat" <&3 & CUDA_VISIBLE_DEVICES=1 "$@"; true'
    job = two.spawn("sh", "-c", script, "-", *CUDA_JOB)
    job.line(), job.line()
    two.run("gpuctl", "adopt", job.pid)
    own = two.ticket(1)["job"]
    assert processes.mark_of(own["pid"]) == own["mark"]


def test_adopt_refuses_what_it_cannot_take(one):
    holder, intruder = one.hold(), one.spawn(*CUDA_JOB)
    intruder.line()
    assert "job 1" in one.run("gpuctl", "adopt", intruder.pid, status=75).stderr
    assert "uses no GPU" in one.run("gpuctl", "adopt", holder.pid, status=125).stderr
    assert "no process" in one.run("gpuctl", "adopt", 99999999, status=125).stderr


@pytest.mark.root
def test_only_its_owner_can_adopt_a_process(one):
    one.create_ledger()
    job = one.spawn(*CUDA_JOB)
    job.line()
    assert "only its owner" in one.run("gpuctl", "adopt", job.pid, uid=61001, status=125).stderr
