"""Root suspends a job, and its owner cannot resume it out of turn."""

import signal

import psutil
import pytest
from enforced_site import ANN, BOB, PYTHON
from harness import is_alive, wait_until
from switching import ask, set_driver, step, suspendable, works

from gpurun.enforced.fence import Fence
from gpurun.host import cgroups

pytestmark = pytest.mark.root
RESTORE = """
import ctypes, signal, sys
signal.alarm(1)
ctypes.CDLL("libcuda.so.1").cuCheckpointProcessRestore(int(sys.argv[1]), None)
"""


def test_a_suspended_job_is_frozen_until_its_turn(site):
    job = suspendable(site, "--devices", "0", wrapper=("sh", "-c", '"$@"; true', "sh"), uid=ANN)
    other = site.hold("--devices", "0", uid=BOB)
    cgroup = site.ticket(job.id)["job"]["cgroup"]
    assert cgroups.is_frozen(cgroup)
    site.run(
        "sh", "-c", f"kill -CONT {job.gpu_pid}; echo 0 > {cgroups.folder(cgroup)}/cgroup.freeze", uid=ANN, status=2
    )
    site.run(PYTHON, "-c", RESTORE, job.gpu_pid, uid=ANN, status=-signal.SIGALRM)
    for message in (
        f'{{"type":"StepOut","pid":{job.gpu_pid}}}',
        f'{{"type":"Ask","request":{{}},"pid":{job.gpu_pid},"mark":1,"arrived":0}}',
    ):
        client = site.spawn(PYTHON, "raw_client.py", uid=ANN)
        client.stdin.write(f"{message}\n".encode())
        client.stdin.flush()
        assert "is suspended" in client.line()
    assert "in line already" in site.run("gpuctl", "release", job.id, uid=ANN).stderr
    ask(job)
    assert cgroups.is_frozen(cgroup) and not job.has_output
    other.finish()
    assert job.line() == "intact"


def test_only_an_administrator_undoes_an_administrators_suspension(site):
    job = suspendable(site, uid=ANN)
    assert "Only its owner or root" in site.run("gpuctl", "suspend", job.id, uid=BOB, status=125).stderr
    site.run("gpuctl", "suspend", job.id)
    site.run("gpuctl", "suspend", job.id, uid=ANN)
    assert "Only an administrator" in site.run("gpuctl", "release", job.id, uid=ANN, status=125).stderr
    site.run("gpuctl", "release", job.id)
    assert works(job)


def test_the_driver_is_called_as_the_owner_and_a_killed_keeper_is_replaced(site):
    set_driver(site, copy_delay_ms=1000)
    job = suspendable(site, "--devices", "0", uid=ANN)
    other = site.queue("--devices", "0", uid=BOB)
    (helper,) = wait_until(lambda: site.helpers("gpurun-suspend"), "the helper")
    wait_until(lambda: set(psutil.Process(helper.pid).uids()) == {ANN}, "the helper to give up root")
    other.started()
    site.kill_keeper(job.id)
    other.finish()
    assert works(job)


@pytest.mark.slow
def test_it_gets_its_device_rules_back_if_its_ticket_was_deleted_meanwhile(site):
    """A real process closes the device nodes when it is saved, and must open them to be restored."""
    job = suspendable(site, "--devices", "0", uid=ANN)
    site.run("gpuctl", "suspend", job.id, uid=ANN)
    site.kill_keeper(job.id)  # The next one has never held the job's GPU, so nothing but the ticket shows the job.
    wait_until(lambda: is_alive(site.ticket(job.id)["keeper"]), "another keeper")
    standing, keeper = Fence.find(site.scope), site.ticket(job.id)["keeper"]
    rules = standing.rules()
    site.signal(keeper, signal.SIGSTOP)
    (site.ledger / f"{job.id}.json").unlink()
    site.run("gpurun", "true", uid=BOB)
    wait_until(lambda: not standing.rules(), "another keeper to take the job for ended")
    site.signal(keeper, signal.SIGCONT)
    wait_until(lambda: job.id in site.jobs(), "its ticket to be written again")
    site.run("gpuctl", "release", job.id, uid=ANN)
    assert works(job) and standing.rules() == rules


def test_a_frozen_job_can_be_cancelled(site):
    job = suspendable(site, wrapper=("sh", "-c", 'trap "" TERM; "$@"', "sh"), uid=ANN)
    site.run("gpuctl", "suspend", job.id, uid=ANN)
    assert step(site, job) == "saved"
    site.run("gpuctl", "cancel", job.id, uid=ANN)
    assert job.wait(60) == -signal.SIGKILL
    site.until_removed(job.id)
    assert not list(site.cgroup("").rglob("gpurun-job-*"))
