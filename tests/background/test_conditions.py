"""--begin, --after-any, --no-gpu and --wait-timeout, in the foreground and in the background."""

import time

import pytest
from harness import UNTIL_GO, is_alive


@pytest.mark.parametrize("flags", [[], ["-d"]])
@pytest.mark.slow
def test_a_job_does_not_begin_before_its_time_and_keeps_nothing_from_others(one, flags):
    one.spawn("gpurun", *flags, "--begin", "1h", "true")
    one.until(lambda: "may not begin for another 59m" in one.jobs().get(1, {}).get("reason", ""), "it to be listed")
    before = time.time()
    one.run("gpurun", *flags, "--begin", "1s", "true")
    assert one.record(2)["started"] >= before + 1


@pytest.mark.parametrize("flags", [[], ["-d"]])
def test_after_any_waits_for_the_end_of_a_job_that_fails(two, flags):
    first = two.detach("sh", "-c", f"{UNTIL_GO}; exit 3")
    two.spawn("gpurun", *flags, "--after-any", first, "test", "-e", "go")
    two.until(lambda: two.jobs().get(2, {}).get("reason") == f"job {first} must end first", "it to wait")
    (two.work / "go").touch()
    two.run("gpuctl", "wait", 2)


@pytest.mark.parametrize("mode", ["one", pytest.param("site", marks=pytest.mark.root)])
def test_a_step_without_a_gpu_starts_on_a_full_machine_and_has_its_time_limit(request, mode):
    box = request.getfixturevalue(mode)
    holder = box.hold("-g", "all")
    assert box.shell("gpurun --no-gpu sh -c 'echo \"[${CUDA_VISIBLE_DEVICES-unset}]\"'").stdout == "[]\n"
    job_id = box.detach("--no-gpu", "-t", "0.5s", "sh", "-c", "sleep 600 & echo $!; wait")
    assert box.record(job_id)["cause"] == "time-limit"
    assert not is_alive(int(box.run("gpuctl", "logs", job_id).stdout.split()[0]))
    holder.finish()
    assert box.mask("--no-gpu", "gpurun", "-w") == "0"


@pytest.mark.slow
def test_a_job_without_a_ticket_gives_up_at_its_timeout(one):
    one.hold()
    job_id = one.detach("--after", 1, "--wait-timeout", "0.2s", "true")
    one.run("gpuctl", "wait", job_id, status=75)
    assert "gave up" in one.run("gpurun", "--grid", "a=1", "--wait-timeout", "0.2s", "echo", "{a}", status=75).stderr
    assert "no GPU is free" in one.refusal("-d", "--no-wait", status=75)
    assert list(one.jobs()) == [1]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--hold", "Add -d"),
        ("--retries 2", "Add -d"),
        ("-d --max-failures 2", "for sweeps"),
        ("--no-gpu -g 2", "contradict"),
        ("-d --hold -g 2", "never be granted"),
    ],
)
def test_options_that_cannot_work_are_refused(one, flags, says):
    assert says in one.refusal(*flags.split())
