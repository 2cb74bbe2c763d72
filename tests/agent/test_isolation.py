"""Nothing of one call leaks into another through the agent, and nobody else can use or imitate it."""

import os
import resource
import socket
import sys

import psutil
import pytest
from copies import Copy, public_python

from gpurun.protocol import words

A, B = 61001, 61002
PROBE = ("sh", "-c", 'echo "${SECRET-unset} $PWD $(umask) $(ulimit -Sn) $(ulimit -Hn) $(nice) $(id -G)"')
NAMES = "from gpurun.client.agent_socket import socket_names; from gpurun.protocol import context\n"


def agent_of(box, job):
    return box.ticket(job.id)["keeper"]


@pytest.mark.slow
def test_calls_that_share_an_agent_keep_their_own_environment_directory_umask_and_soft_limits(two):
    other = two.work / "other"
    other.mkdir()
    (other / "tool").write_text("echo found\n")
    (other / "tool").chmod(0o755)

    def odd():
        os.umask(0o077)
        resource.setrlimit(resource.RLIMIT_NOFILE, (77, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    first = {"env": {"SECRET": "hunter2", "GPURUN_NAME": "first", "PATH": f"{other}:{two.env['PATH']}"}}
    first |= {"cwd": other, "preexec_fn": odd}
    starter = two.hold(**first)
    for options in ({}, first, {}):
        assert two.run("gpurun", *PROBE, **options).stdout == two.run(*PROBE, **options).stdout
    assert [two.run("gpurun", name, **first).stdout for name in ("tool", "./tool")] == ["found\n"] * 2
    assert [two.run("gpurun", name, status=None).returncode for name in ("tool", "./tool")] == [127] * 2
    second = two.hold()
    assert [job["name"] == "first" for job in two.jobs().values()] == [True, False]
    assert agent_of(two, second) == agent_of(two, starter)
    with open(f"/proc/{agent_of(two, starter)}/environ", "rb") as environment:
        assert b"hunter2" not in environment.read()


def test_a_personal_config_is_read_for_each_call(four):
    four.hold()
    config = four.home() / ".config/gpurun/config.toml"
    config.parent.mkdir(parents=True)
    for count, mask in ((2, "1,2"), (3, "1,2,3")):
        config.write_text(f"[defaults]\ngpus = {count}\n")
        assert four.mask() == mask
    assert four.mask(env={"XDG_CONFIG_HOME": str(four.work / "elsewhere")}) == "1"
    assert four.mask(env={"XDG_CONFIG_HOME": ".config"}, cwd=four.home()) == "1,2,3"
    assert len(four.helpers("gpurun-agent")) == 1


def test_another_sandbox_has_its_own_agent_gpus_and_queue(machine):
    small, large = machine(1), machine(3)
    home = {"env": {"HOME": str(small.home())}}
    assert (small.hold(**home).mask, large.hold("-g", "all", **home).mask) == ("0", "0,1,2")
    assert small.ticket(1)["keeper"] != large.ticket(1)["keeper"]


def test_each_batch_allocation_has_its_own_agent_and_gpus(four):
    jobs = [four.hold(env={"SLURM_JOB_ID": number, "SLURM_JOB_GPUS": number}) for number in ("3", "2")]
    jobs.append(four.hold())
    assert [job.mask for job in jobs] == ["3", "2", "0"]
    assert len({agent_of(four, job) for job in jobs}) == 3


@pytest.mark.slow
def test_another_copy_of_gpurun_and_an_upgraded_one_start_their_own_agents(four):
    copy = Copy(four.folder / "copy")
    jobs = [four.hold(), four.hold(env=copy.env), four.hold(env=copy.env)]
    copy.install()
    os.utime(copy.site / "gpurun/protocol/context.py")  # An installer writes new files. This copy keeps their times.
    jobs.append(four.hold(env=copy.env))
    first, second, third, fourth = (agent_of(four, job) for job in jobs)
    assert second == third and len({first, second, fourth}) == 3


@pytest.mark.parametrize("prefix", ["nice -n 3", "prlimit --nofile=900:900", "setpriv --no-new-privs"])
def test_what_a_process_cannot_undo_gives_it_another_agent(two, prefix):
    inside = two.spawn(*prefix.split(), "gpurun", "sh", "-c", "echo; exec cat")
    inside.line()
    assert two.run("gpurun", *PROBE).stdout == two.run(*PROBE).stdout
    assert agent_of(two, two.hold()) != two.ticket(1)["keeper"]


@pytest.mark.root
def test_the_policy_sees_each_calls_own_groups(two):
    two.folder.chmod(0o1777)
    two.policy(high_priority=["@7200"])
    two.hold("--priority", "high", uid=A, groups=[7200])
    assert "high_priority" in two.refusal("--priority", "high", uid=A)
    assert two.mask("--priority", "high", uid=A, groups=[7200]) == "1"


def agents_name(box, job):
    (name,) = {
        each.laddr for each in psutil.Process(agent_of(box, job)).net_connections("unix") if each.laddr[:1] == "@"
    }
    return name[1:]


@pytest.mark.root
@pytest.mark.parametrize(
    ("prefix", "greeting"),
    [
        ("env", words.HELLO),
        (f"setpriv --reuid={B}", words.DECLINE),
        ("setpriv --groups=7200", words.DECLINE),
        ("unshare --mount", words.DECLINE),
        ("unshare --user", words.DECLINE),
        ("unshare --pid --fork", words.DECLINE),
    ],
)
def test_the_agent_asks_the_kernel_who_is_calling(one, prefix, greeting):
    code = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('\\0' + sys.argv[1])"
    code += "; print(s.recv(7).decode())"
    name = agents_name(one, one.hold())
    assert one.run(*prefix.split(), public_python(), "-c", code, name).stdout.split()[0] == greeting.decode()


def names_for(box, **options):
    """The names under which a launch with these options would look for its agent, and its context."""
    code = f"{NAMES}print(context.own().hex(), *(name[1:] for name in socket_names(context.own())))"
    own, *names = box.run(sys.executable, "-c", code, **options).stdout.split()
    return bytes.fromhex(own), names


@pytest.mark.root
def test_a_socket_of_another_user_is_sent_nothing_even_if_it_greets_like_an_agent(one):
    own, names = names_for(one)
    code = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.bind('\\0' + sys.argv[1]); s.listen(); print()\n"
        "c = s.accept()[0]\n"
        "try: c.send(sys.argv[2].encode()); print(len(c.recv(9)))\n"
        "except ConnectionError: print(0)\n"
        "input()"
    )
    impostor = one.spawn(public_python(), "-uc", code, names[0], words.encode(words.HELLO, own).decode(), uid=B)
    impostor.line()
    assert one.mask() == "0"
    assert impostor.line() == "0"


@pytest.mark.parametrize("listens", [False, True], ids=["only bound", "silent"])
@pytest.mark.slow
def test_a_name_that_is_taken_only_delays_a_launch(one, listens):
    with socket.socket(socket.AF_UNIX) as squatter:
        _, names = names_for(one)
        squatter.bind(f"\0{names[0]}")
        if listens:  # The client waits longer for a process that is running, and this one is in a system call.
            squatter.listen()
        assert agents_name(one, one.hold()) == names[1]
