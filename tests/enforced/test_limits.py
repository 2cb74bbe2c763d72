"""The resource limits that the launcher gives root's keeper when its caller has lowered the hard ones."""

import resource
from pathlib import Path

import pytest
from enforced_site import ANN
from harness import HOLD

from gpurun.ledger.journal import ROTATE_AT

pytestmark = pytest.mark.root
_CAP_SYS_RESOURCE = 24
LEAST = {"-t": 3600, "-f": 9216, "-d": 1048576, "-v": 2097152, "-s": 2048, "-n": 256}
NAMES = {
    "-t": "cpu time",
    "-f": "file size",
    "-d": "data size",
    "-v": "address space",
    "-s": "stack size",
    "-n": "open files",
    "-u": "processes",
}


def limited(limits, can_raise=False):
    """The words that run a command as Ann, after `ulimit` with these arguments."""
    drop = () if can_raise else ("--bounding-set", "-sys_resource")
    script = "".join(f"ulimit {flags} {value} && " for flags, value in limits.items()) + 'exec "$@"'
    return "setpriv", *drop, "--reuid", ANN, "--regid", ANN, "--clear-groups", "bash", "-c", script, "bash"


def soft_limits(pid):
    lines = Path(f"/proc/{pid}/limits").read_text().splitlines()[1:]
    by_name = {line[4:25].strip(): line[26:].split()[0] for line in lines}
    return {flag: by_name[name] for flag, name in NAMES.items()}


def start(site, limits, **options):
    """A job that was started under these limits, and the soft limits of its keeper."""
    job = site.spawn(*limited(limits, **options), "gpurun", *HOLD, env={"HOME": str(site.home(ANN))}).started()
    return job, soft_limits(site.ticket(job.id)["keeper"])


def in_kernel_units(flag, value):
    return str(value if flag in ("-t", "-n", "-u") else value * 1024)


@pytest.mark.slow
def test_the_keeper_gets_a_hard_limit_that_root_cannot_raise(site):
    usual = {"-n": 1024, "-v": 8000000, "-s": 4096, "-f": 1000000, "-t": 86400, "-d": 4000000, "-u": 200}
    for flag, hard in usual.items():
        job, keepers = start(site, {flag: hard, f"-S {flag}": hard // 2})
        assert keepers[flag] == in_kernel_units(flag, hard)
        assert soft_limits(job.pid)[flag] == in_kernel_units(flag, hard // 2)
        assert job.finish() == 0


def test_the_keeper_works_with_every_limit_at_its_least(site):
    history = site.ledger / f"history.{ANN}"
    history.write_bytes(b" " * (ROTATE_AT - 2) + b"\n")
    job, keepers = start(site, LEAST | {"-u": 50})
    assert all(keepers[flag] == in_kernel_units(flag, least) for flag, least in LEAST.items())
    assert "exclusive" in site.run(*limited(LEAST), "gpuctl", "status").stdout
    site.run(*limited(LEAST), "gpuctl", "cancel", job.id)
    assert site.record(job.id)["cause"] == "cancelled"
    assert history.stat().st_size > ROTATE_AT


@pytest.mark.slow
def test_a_lower_limit_is_refused_with_its_flag_and_the_least_value(site):
    for flag, least in LEAST.items():
        done = site.run(*limited({flag: least - 1}), "gpurun", "echo", "ran", status=125)
        assert f"(ulimit {flag}) must be at least {least}" in done.stderr
        assert done.stdout == ""
    assert "(ulimit -n) must be at least 256" in site.run(*limited({"-n": 99}), "gpuctl", "doctor", status=1).stdout


def test_the_keeper_may_open_as_many_files_as_the_hard_limit_allows(site):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    _, keepers = start(site, {"-S -n": 1024})
    assert keepers["-n"] == str(hard)


def test_hard_limits_are_raised_where_root_can(site):
    bounding_set = int(Path("/proc/self/status").read_text().partition("CapBnd:")[2].split()[0], 16)
    if not bounding_set >> _CAP_SYS_RESOURCE & 1:
        pytest.skip("needs a root with CAP_SYS_RESOURCE")
    _, keepers = start(site, {flag: least - 1 for flag, least in LEAST.items()} | {"-u": 50}, can_raise=True)
    assert keepers == dict.fromkeys(NAMES, "unlimited") | {"-s": str(8 << 20), "-n": "16384"}
