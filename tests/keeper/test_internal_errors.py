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


@pytest.mark.parametrize(
    "module, function", [("keeper.sampler", "Sampler.sample"), ("keeper.holding", "Holding._sleep")]
)
def test_the_time_limit_survives_an_exception_and_the_log_has_its_traceback(one, module, function):
    job = one.hold("-t", "3s", **broken(one, module, function))
    assert job.wait(60) == -signal.SIGTERM
    assert "hit an internal error" in job.said and "gpuctl doctor --log" in job.said
    assert one.record(job.id)["cause"] == "time-limit"
    log = log_of(one)
    assert log.count("Traceback") == 1 and "ZeroDivisionError: planted \\x1b[2J" in log and "\x1b" not in log


def test_why_points_to_the_log_and_cancel_still_works(one):
    job = one.hold(**broken(one, "keeper.sampler", "Sampler.sample"))
    one.until(lambda: "gpuctl doctor --log" in one.run("gpuctl", "why", job.id).stdout, "why to name the error")
    one.run("gpuctl", "cancel", job.id)
    assert one.record(job.id)["cause"] == "cancelled"


def test_a_keeper_that_cannot_go_on_is_not_said_to_have_been_killed(one):
    one.run("gpurun", "true", **broken(one, "ledger.history", "append"))
    assert "its keeper failed" in one.record(1)["outcome"]
    assert "killed" not in one.run("gpuctl", "why", 1).stdout
    one.until(lambda: "ZeroDivisionError" in log_of(one), "the error to be logged")
    assert one.mask() == "0"


def test_an_exception_before_the_grant_is_reported_to_the_client(one):
    job = one.spawn("gpurun", "true", **broken(one, "keeper.transitions", "admitted"))
    assert job.wait(60) == 125
    assert "gpuctl doctor --log" in job.said and "Traceback" not in job.said
    assert "in fail" in log_of(one)
