"""gpuctl doctor --self-test."""

import pytest


def test_the_self_test_catches_a_cuda_that_counts_otherwise_and_takes_its_turn(two):
    two.hardware.cuda_reversed = True
    two.hardware.save()
    findings = two.json("doctor", "--self-test", status=1)["findings"]
    problems = {each["check"] for each in findings if each["level"] == "problem"}
    assert problems == {"mask", "order", "guard", "guard after NVML"}
    two.hold("-g", "2")
    busy = two.finding("self-test", "problem", "--self-test")
    assert ("no GPU is free" in busy["message"], "GPURUN_WAIT=1" in busy["cure"]) == (True, True)


@pytest.mark.parametrize("waiting", ["0", "1"])
def test_with_every_gpu_drained_the_self_test_says_so_at_once(two, waiting):
    two.run("gpuctl", "drain", "0,1")
    finding = two.finding("self-test", "problem", "--self-test", env={"GPURUN_WAIT": waiting})
    assert "every GPU is out of service" in finding["message"]


def test_the_self_test_says_when_it_waits_whatever_the_defaults(one):
    holder = one.hold()
    one.configure("[defaults]\nwait = true\nquiet = true\ndetach = true")
    doctor = one.spawn("gpuctl", "doctor", "--self-test")
    one.until_said(doctor, "is waiting, 1st in line")
    holder.finish()
    assert doctor.wait(60) == 0
