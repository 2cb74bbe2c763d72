"""A low ulimit either does not matter, or is named as the cause."""

import pytest


def outcome(box, flag, value, words, **options):
    """Whether the launch worked. If it did not, it must have named the limit."""
    done = box.shell(f"ulimit {flag} {value}; exec gpurun {words} true", status=None, **options)
    assert done.returncode == 0 or (done.returncode == 125 and f"ulimit {flag} {value}" in done.stderr), done.stderr
    assert "crashed" not in done.stderr
    box.close()
    return done.returncode == 0


def test_soft_limits_are_the_jobs_and_not_gpuruns(one):
    script = "ulimit -Sn 16 -Sv 60000; gpurun bash -c 'ulimit -Sn; ulimit -Sv'"
    assert one.shell(script).stdout.split() == ["16", "60000"]


@pytest.mark.parametrize("words", ["", pytest.param("-d", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("flag", "values"), [("-n", (8, 14, 31, 32)), ("-v", (26_000, 34_000, 42_000, 60_000, 900_000))]
)
def test_a_low_hard_limit_is_named(one, flag, values, words):
    worked = [outcome(one, flag, value, words) for value in values]
    assert not worked[0] and worked[-1]


def test_too_few_open_files_are_refused_with_the_number_that_is_needed(one):
    assert "Raise it to 32 or more." in one.shell("ulimit -n 31; exec gpurun true", status=125).stderr


@pytest.mark.root
@pytest.mark.parametrize("words", ["", pytest.param("-d", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_low_limit_on_processes_is_named(one, words):
    one.folder.chmod(0o1777)
    worked = [outcome(one, "-u", value, words, uid=61020 + bool(words)) for value in (1, 2, 3, 4, 5, 30)]
    assert not worked[0] and worked[-1]


@pytest.mark.slow
def test_an_agent_that_is_short_of_descriptors_leaves_further_clients_to_another(one):
    script = "ulimit -n 100; gpurun sh -c 'echo; exec sleep 600' & read"
    script += "; for _ in $(seq 12); do gpurun -w true & done; wait"
    shell = one.spawn("bash", "-c", script)
    shell.line()
    shell.stdin.close()
    one.until(lambda: len(one.jobs()) == 13, "all of them to queue")
    assert len(one.helpers("gpurun-agent")) > 1
