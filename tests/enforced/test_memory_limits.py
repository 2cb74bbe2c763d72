"""A booking as a hard limit on the job's cgroup."""

import json
import signal

import pytest
from enforced_site import ANN, BOB, MINORS
from harness import wait_until
from switching import cuda_job

from gpurun.enforced import fence, job_cgroups
from gpurun.host import cgroups

pytestmark = pytest.mark.root


@pytest.fixture
def site(site):
    for gpu in site.gpus:
        gpu.memory_limits = True
    site.hardware.save()
    return site


def test_a_job_cannot_allocate_beyond_its_booking_even_with_several_processes(site):
    shell = site.shell_in_job("-m", "2G", uid=ANN)
    program = " ".join(cuda_job(site))
    assert shell.ask(f"{program} 3000 2>&1 </dev/null") == "cuMemAlloc_v2 failed with 2"
    assert "failed" not in shell.ask(f"sleep 1000 | {program} 1500 &")
    assert shell.ask(f"gpurun -q -m 1G {program} 900 2>&1 </dev/null") == "cuMemAlloc_v2 failed with 2"
    assert shell.ask("echo $GPURUN_MEMORY_FRACTION") == "1"  # CUDA gives the limit as the GPU's size.
    assert site.jobs()[shell.id]["booking_rule"] == "hard"
    assert "bookings are hard limits" in site.run("gpuctl", uid=ANN).stdout
    site.run("gpurun", *cuda_job(site), 20_000, uid=ANN)


@pytest.mark.slow
def test_the_self_test_checks_the_limit_and_suspending(site):
    findings = {each["check"]: each for each in site.json("doctor", "--self-test", uid=ANN, status=None)["findings"]}
    assert "could not allocate more" in findings["memory limit"]["message"]
    assert "data intact" in findings["suspend"]["message"]
    for gpu in site.gpus:
        gpu.errors["SetMemoryLimits_v1"] = 3
    site.hardware.save()
    assert site.finding("memory limit", "problem", "--self-test", uid=ANN)


def test_a_limit_that_cannot_be_set_is_not_called_one(site):
    site.gpus[0].errors["SetMemoryLimits_v1"] = 999
    site.hardware.save()
    job = site.hold("-m", "2G", "--devices", "0", uid=ANN)
    site.until_said(job, "is not a hard limit, because the driver refused it")
    assert site.jobs()[job.id]["booking_rule"] == "warn"
    assert f"Job {job.id} has no hard limit" in site.run("gpuctl").stdout


@pytest.mark.parametrize("kill_keeper", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_fence_stays_closed_until_the_limit_is_set(site, kill_keeper):
    site.hardware.init_delay_ms = 1500
    site.hardware.save()
    job = site.spawn(
        "gpurun", "-m", "2G", "--devices", "0", "sh", "-c", f"openable; {' '.join(cuda_job(site))} 3000", uid=ANN
    )
    wait_until(lambda: site.helpers("gpurun-limit"), "the limit to be set")
    site.run("gpuctl", "fence")
    rules = fence.Fence.find(site.scope).rules()
    assert not (site.ticket(1).get("limits_pending") and rules)
    if kill_keeper:
        site.kill_keeper(1)
    assert job.line() == str(MINORS[0])
    assert job.wait(60) == 1 and "cuMemAlloc_v2 failed with 2" in job.said


def test_the_fence_stays_open_if_a_full_disk_keeps_the_ticket_from_saying_that_the_limit_is_set(site):
    shell = site.shell_in_job("-m", "2G", "--devices", "0", uid=ANN)
    ticket = site.ticket(shell.id)
    site.signal(ticket["keeper"], signal.SIGSTOP)
    (site.ledger / f"{shell.id}.json").write_text(json.dumps(ticket | {"limits_pending": True}))
    site.run("gpurun", "true", uid=BOB)
    assert shell.ask("openable") == str(MINORS[0])


@pytest.mark.parametrize("has_dmem", [False, True])
def test_with_the_dmem_controller_a_logins_job_goes_beside_its_session(tmp_path, monkeypatch, has_dmem):
    """The tree is made of plain files, because enabling a controller would change the whole machine."""
    monkeypatch.setattr(cgroups, "root", lambda: str(tmp_path))
    (tmp_path / "cgroup.controllers").write_text("cpu dmem\n" if has_dmem else "cpu\n")
    (tmp_path / "user.slice").mkdir()
    session, service = "/user.slice/session-4.scope", "/system.slice/runner.service"
    assert job_cgroups.origin_for_limits(session) == ("/user.slice" if has_dmem else session)
    assert job_cgroups.origin_for_limits(service) == service
    cgroups.enable_controller("dmem", "/user.slice/gpurun-job-1")
    assert [path.read_text() for path in tmp_path.rglob("cgroup.subtree_control")] == ["+dmem"] * 2 * has_dmem
