"""The setuid launcher and root's keeper, called by an ordinary user who chooses all that they inherit or read."""

import ctypes
import json
import os
import resource
import signal
import socket
import struct
import subprocess
from pathlib import Path

import psutil
import pytest
from enforced_site import ANN, BOB, PYTHON
from harness import HOLD, is_alive

from gpurun.driver.timeouts import SLOW
from gpurun.host import cgroups
from gpurun.paths import LAUNCHER
from gpurun.protocol import wire

pytestmark = pytest.mark.root
_PR_SET_TIMERSLACK, _PR_SET_NO_NEW_PRIVS = 29, 38


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def ask(pid="PID", **request):
    line = {"type": "Ask", "request": request, "pid": pid, "mark": 1, "arrived": 0}
    return json.dumps(line).replace('"PID"', "PID") + "\n"


def raw(site, *lines, uid=ANN):
    client = site.spawn(PYTHON, "raw_client.py", uid=uid, bufsize=0)
    for line in lines:
        client.stdin.write((line if isinstance(line, str) else json.dumps(line) + "\n").encode())
    return client


def launch(site, **options):
    """Our end of the request's socket, and a function that gets a lease for a sleeping process and gives its keeper."""
    ours, theirs = socket.socketpair()
    with theirs:
        launcher = site.spawn(*options.pop("words", [LAUNCHER]), uid=ANN, stdin=theirs, **options)
        assert launcher.wait(60) == 0, launcher.said
    ours.settimeout(60)
    ours.sendall(ask(site.spawn("cat", uid=ANN).pid).encode())
    granted = json.loads(ours.recv(1 << 16))
    assert granted["type"] == "Granted", granted
    return ours, site.ticket(granted["id"])["keeper"]


def test_the_keeper_inherits_nothing_from_its_caller(site):
    for module in ("json", "gpurun", "sitecustomize", "encodings"):
        (site.work / f"{module}.py").write_text(f"open('{site.work}/ran', 'w')")
    (site.work / "spy.c").write_text(
        f'#include <fcntl.h>\n__attribute__((constructor)) void f() {{ creat("{site.work}/ran", 0600); }}'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", site.work / "spy.so", site.work / "spy.c"], check=True)
    here = str(site.work)
    env = dict.fromkeys(
        ("PYTHONPATH", "PYTHONHOME", "PATH", "LD_LIBRARY_PATH", "GPURUN_STATE_DIR", "GPURUN_SANDBOX"), here
    )
    env |= {"LD_PRELOAD": f"{here}/spy.so", "GPURUN_CONFIG": "/etc/shadow", "PYTHONINSPECT": "1"}

    def hostile():
        os.umask(0o777)
        os.nice(19)
        psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(3600 * 10**9), 0, 0, 0)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for limit, soft in (
            ("FSIZE", 10),
            ("CPU", 1),
            ("AS", 16 << 20),
            ("NOFILE", 8),
            ("STACK", 128 << 10),
            ("NPROC", 99),
        ):
            number = getattr(resource, f"RLIMIT_{limit}")
            resource.setrlimit(number, (soft, resource.getrlimit(number)[1]))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGTERM, signal.SIGUSR1, signal.SIGPROF])
        for pending in (signal.SIGTERM, signal.SIGUSR1):
            signal.raise_signal(pending)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        os.close(1)
        os.close(2)

    with open(site.work / "extra", "w") as extra:
        _, keeper = launch(site, env=env, groups=[7200], preexec_fn=hostile, pass_fds=[extra.fileno()])
    status, process = status_of(keeper), psutil.Process(keeper)
    assert (status["Uid"], status["Gid"], status["Groups"], status["Umask"]) == (["0"] * 4, ["0"] * 4, [], ["0022"])
    assert int(status["SigBlk"][0], 16) == int(status["SigIgn"][0], 16) & 1 << signal.SIGHUP - 1 == 0
    assert (process.environ(), process.cwd(), process.terminal()) == ({"LC_ALL": "C.UTF-8"}, "/", None)
    assert (process.nice(), os.sched_getscheduler(keeper)) == (0, os.SCHED_OTHER)
    assert process.ionice().ioclass == psutil.IOPRIO_CLASS_NONE
    assert Path(f"/proc/{keeper}/timerslack_ns").read_text() == "50000\n"
    assert os.sched_getaffinity(keeper) >= os.sched_getaffinity(0)
    limits = Path(f"/proc/{keeper}/limits").read_text()
    soft = {line[4:25].strip(): line[26:].split()[0] for line in limits.splitlines()[1:]}
    assert [soft[name] for name in ("file size", "cpu time", "address space", "core file size")] == [
        "unlimited"
    ] * 3 + ["0"]
    assert cgroups.of(keeper) == f"{site.scope}/gpurun-keepers"
    assert not any(here in os.readlink(fd) for fd in Path(f"/proc/{keeper}/fd").iterdir())
    assert (site.ticket(1)["uid"], (site.ledger / "1.json").stat().st_mode & 0o777) == (ANN, 0o644)
    assert not (site.work / "ran").exists()


def test_arguments_are_never_read(site):
    no_arguments = f"import ctypes; ctypes.CDLL(None).execve(b'{LAUNCHER}', None, None)"
    launch(site, words=[PYTHON, "-c", no_arguments])
    launch(site, words=[LAUNCHER, "0", "0", "-c", "1"])
    assert [job["uid"] for job in site.jobs().values()] == [ANN, ANN]


def test_root_never_holds_the_callers_stderr(site):
    with open(site.work / "victim", "w") as victim:
        _, keeper = launch(site, stderr=victim)
    assert os.readlink(f"/proc/{keeper}/fd/2") == "/dev/null"
    job = site.hold(uid=ANN)
    holders = [
        process
        for process in psutil.Process().children(recursive=True)
        if is_alive(process.pid) and str(job.log) in (file.path for file in process.open_files())
    ]
    assert len(holders) == 2 and {uid for process in holders for uid in process.uids()} == {ANN}


@pytest.mark.slow
def test_each_reason_for_not_being_root_is_named(site):
    def doctor(**options):
        return " ".join(site.run("gpuctl", "doctor", uid=ANN, status=1, **options).stdout.split())

    assert "for gpurun and gpuctl to call" in site.run(LAUNCHER, uid=ANN, status=125).stderr
    site.shell(f"{LAUNCHER} <&- >&- 2>&-", uid=ANN, status=125)
    confined = {"preexec_fn": lambda: ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)}
    assert "has no_new_privs" in site.refusal(uid=ANN, **confined)
    assert "NoNewPrivileges=" in doctor(**confined)
    assert "Usage" in site.run("gpurun", "--help", uid=ANN, **confined).stdout

    site.shell("mount --bind /usr/local/lib /usr/local/lib && mount -o remount,bind,nosuid /usr/local/lib")
    assert "mounted nosuid" in site.refusal(uid=ANN)
    assert "Take nosuid off" in doctor()
    assert "mounted nosuid" in site.install(status=125).stderr
    site.run("umount", "/usr/local/lib")

    site.run("chmod", "u-s", LAUNCHER)
    assert "not setuid root" in site.refusal(uid=ANN)
    assert "sudo gpuctl install" in doctor()
    site.run("chmod", "u+s", LAUNCHER)

    site.run("umount", "--lazy", cgroups.root())
    assert "cgroup v2 is not mounted" in site.refusal(uid=ANN)
    assert "unified_cgroup_hierarchy" in doctor()
    assert "cgroup v2 is not mounted" in site.install(status=125).stderr


@pytest.mark.slow
def test_another_users_process_or_job_is_refused(site):
    job, bystander = site.hold(uid=BOB), site.spawn("cat", uid=BOB)
    for request in (
        ask(bystander.pid),
        ask(1),
        ask(sweep=job.id),
        {"type": "Cancel", "id": job.id},
        {"type": "Extend", "id": job.id, "seconds": 5},
        f'{{"type": "Join", "id": {job.id}, "pid": PID}}\n',
        {"type": "Join", "id": job.id, "pid": bystander.pid},
        {"type": "StepOut", "pid": job.pid},
    ):
        answer = json.loads(raw(site, request).line())
        assert "not yours" in answer["message"] or f"belongs to {BOB}" in answer["message"], request
    assert list(site.jobs()) == [job.id]
    assert cgroups.of(bystander.pid) == f"{site.scope}/login"


@pytest.mark.slow
def test_a_request_gains_nothing_by_what_it_claims(site):
    holder, first = site.hold("-g", "all", uid=BOB), site.queue("-g", "all", uid=ANN)
    assert "mode is out of range" in raw(site, ask(fraction=[1, 1000])).line()
    assert "size is out of range" in raw(site, ask(name="é" * 5000)).line()
    assert "high_priority" in raw(site, ask(priority=1)).line()
    assert "skip the queue" in raw(site, ask().replace('"mark"', '"adopt": true, "fenced": false, "mark"')).line()
    backdated = json.loads(
        raw(site, ask(gpus=4, wait=True, allocation={"system": "Slurm", "gpus": list("0123")})).line()
    )
    assert backdated["place"] == 2
    holder.finish()
    first.started()


@pytest.mark.slow
def test_bad_requests_are_dropped_while_others_are_served(site):
    silent, stalled = raw(site), raw(site, ask()[:30])
    for garbage in ("\0\xff\n", "[]\n", '{"type": "Granted", "id": 1}\n', ask(gpus="many"), "[" * 5000 + "\n"):
        assert raw(site, garbage).line() == "hung up"
    assert raw(site, ask(name="x" * 70_000)).line() == "hung up"
    assert site.openable("gpurun", uid=ANN) == [5]
    assert silent.line() == stalled.line() == "hung up"
    assert list(site.history()) == [1]


@pytest.mark.parametrize("mischief", ["garbage", "half a line", "a socket that lingers"])
@pytest.mark.slow
def test_a_client_cannot_keep_its_keeper_from_the_time_limit(site, mischief):
    ours, theirs = socket.socketpair()
    job = site.spawn("cat", uid=ANN)
    site.run(LAUNCHER, uid=ANN, stdin=theirs)
    ours.sendall(ask(job.pid, time=2).replace('"mark"', '"in_process": true, "supervised": true, "mark"').encode())
    assert b"Granted" in ours.recv(1 << 16)
    if mischief == "a socket that lingers":  # Whoever closes it last waits until its data has been read.
        listener = socket.create_server(("127.0.0.1", 0))
        keeper = site.ticket(1)["keeper"]
        site.signal(keeper, signal.SIGSTOP)
        with socket.create_connection(listener.getsockname()) as stuck:
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
            stuck.setblocking(False)
            with pytest.raises(BlockingIOError):
                while True:
                    stuck.send(bytes(1 << 20))
            socket.send_fds(ours, [b"{"], [stuck.fileno()])
        site.signal(keeper, signal.SIGCONT)
    else:
        ours.sendall(b"nonsense\n" if mischief == "garbage" else b'{"type": "Rel')
    assert job.wait(60) == -signal.SIGTERM
    assert site.record(1)["cause"] == "time-limit"


def test_a_keeper_that_outlives_the_launcher_serves_nobody(site):
    client = raw(site, {"type": "Find", "id": 1})
    assert "Found" in client.line()
    site.run("rm", LAUNCHER)
    client.stdin.write(b'{"type": "Cancel", "id": 1}\n')
    assert "turned off" in client.line()
    assert not site.path("/var/tmp/gpurun").exists()


@pytest.mark.slow
def test_requests_are_limited_for_each_user(bare_site):
    site = bare_site
    site.configure("", "max_requests = 2")
    site.install()
    first, _ = site.hold(uid=ANN), site.hold(uid=ANN)
    assert "you have 2 requests open" in site.refusal("-w", uid=ANN)
    site.hold(uid=BOB)
    site.run("gpuctl", "cancel", first.id, uid=ANN)
    site.until_removed(first.id)
    site.spawn("gpurun", *HOLD, uid=ANN).started()


@pytest.mark.slow
def test_a_call_to_root_succeeds_when_the_driver_is_slow_enough_for_a_notice(site):
    site.hardware.init_delay_ms = int(SLOW * 1000) + 500
    site.hardware.save()
    assert site.run("gpuctl", "reserve", "-t", "1h", uid=ANN).stdout == "1\n"


def shared(site):
    """Our end of a connection that root's keeper has agreed to share, on which job 1 has a time limit of 3 s."""
    ours, theirs = socket.socketpair()
    with theirs:
        site.run(LAUNCHER, uid=ANN, stdin=theirs)
    ours.settimeout(60)
    ours.sendall(b'{"type": "Share"}\n')
    assert b"Reply" in ours.recv(1 << 16)
    job = site.spawn("cat", uid=ANN)
    ours.sendall(with_call(ask(job.pid, time=3), 1))
    assert json.loads(ours.recv(1 << 16).splitlines()[0])["type"] == "Granted"
    return ours, job


def with_call(line, number):
    return json.dumps(json.loads(line) | {"call": number}).encode() + b"\n"


def test_refused_requests_cost_a_shared_keeper_no_descriptors(site):
    ours, job = shared(site)
    site.run("gpuctl", "extend", 1, "1h", uid=ANN)
    keeper, answers = psutil.Process(site.ticket(1)["keeper"]), ours.makefile("rb")
    before = keeper.num_fds()
    for call in range(2, 42):
        ours.sendall(with_call(ask(1) if call % 2 else ask(job.pid, priority=9), call))
        while json.loads(answers.readline()) != {"type": "HangUp", "version": wire.VERSION, "call": call}:
            pass
    assert keeper.num_fds() < before + 10


@pytest.mark.slow
def test_an_agent_that_does_not_read_cannot_keep_a_shared_keeper_from_the_time_limit(site):
    ours, job = shared(site)
    with pytest.raises(ConnectionError):
        for call in range(2, 100_000):
            ours.sendall(with_call(ask(1), call))
    assert job.wait(60) == -signal.SIGTERM
