"""A bug in a keeper is logged, and costs a job neither its time limit nor a true account of its end."""

import signal

import pytest


def broken(box, module, function):
    """Options for a launch in whose processes this function raises an exception."""
    (box.work / "sitecustomize.py").write_text(
        f"import gpurun.{module}\n"
        "def fail(*_, **__): raise ZeroDivisionError('planted \\x1b[2J')\n"
        f"gpurun.{module}.{function} = fail\n"
    )
    return {"env": {"PYTHONPATH": str(box.work)}}


def log_of(box):
    return box.run("gpuctl", "doctor", "--log").stdout


FAULTS = [
    ("keeper.sampler", "Sampler.sample"),
    ("keeper.running", "RunningJob._watch"),
    ("keeper.running", "RunningJob._publish_members"),
]


@pytest.mark.parametrize("module, function", FAULTS)
@pytest.mark.slow
def test_the_time_limit_survives_an_exception_and_the_log_has_its_traceback(one, module, function):
    job = one.hold("-t", "3s", **broken(one, module, function))
    assert job.wait(60) == -signal.SIGTERM
    assert "hit an internal error" in job.said and "gpuctl doctor --log" in job.said
    assert one.record(job.id)["cause"] == "time-limit"
    log = log_of(one)
    assert log.count("Traceback") == 1 and "ZeroDivisionError: planted \\x1b[2J" in log and "\x1b" not in log


@pytest.mark.parametrize("module, function", FAULTS)
def test_why_points_to_the_log_and_cancel_still_works(one, module, function):
    job = one.hold(**broken(one, module, function))
    one.until(lambda: "gpuctl doctor --log" in one.run("gpuctl", "why", job.id).stdout, "why to name the error")
    one.run("gpuctl", "cancel", job.id)
    assert one.record(job.id)["cause"] == "cancelled"


@pytest.mark.slow
def test_repeated_errors_do_not_drop_the_time_limit_of_leftover_processes(one):
    one.run(
        "gpurun", "-t", "8s", "sh", "-c", "sleep 300 >&- 2>&- &", **broken(one, "keeper.running", "RunningJob._watch")
    )
    assert one.record(1)["cause"] == "time-limit"


def test_a_preemption_that_an_error_interrupts_is_completed(one):
    job = one.hold("--preemptible", **broken(one, "state.explain", "job"))
    one.run("gpurun", "-w", "true")
    assert job.wait(60) == -signal.SIGTERM
    assert one.record(job.id)["cause"] == "preempted"


def test_a_keeper_that_cannot_go_on_is_not_said_to_have_been_killed(one):
    one.run("gpurun", "true", **broken(one, "ledger.history", "write"))
    assert "its keeper failed" in one.record(1)["outcome"]
    assert "killed" not in one.run("gpuctl", "why", 1).stdout
    one.until(lambda: "ZeroDivisionError" in log_of(one), "the error to be logged")
    assert one.mask() == "0"


def test_an_exception_before_the_grant_is_reported_to_the_client(one):
    job = one.spawn("gpurun", "true", **broken(one, "keeper.transitions", "admitted"))
    assert job.wait(60) == 125
    assert "gpuctl doctor --log" in job.said and "Traceback" not in job.said
    assert "in fail" in log_of(one)
