"""One stuck thing delays no other job's grant or time limit. Each of these is served by a single agent."""

import os
import signal
import sys
import termios

import pytest
from harness import HOLD, Terminal, wait_until

LOCK = "import fcntl, sys; f = open(sys.argv[1], 'r+'); fcntl.lockf(f, fcntl.LOCK_EX, 1); print(flush=True); input()"


def others_are_served(box, **options):
    """A job gets GPU 1, is ended at its time limit, and the next gets the GPU."""
    limited = box.hold("--devices", "1", "-t", "1s", **options)
    assert box.mask("-w", "--devices", "1", **options) == "1"
    assert limited.wait(60) == -signal.SIGTERM
    assert len(box.helpers("gpurun-agent")) == 1


@pytest.mark.slow
def test_a_stopped_terminal(two):
    holder = Terminal(two, "gpurun", "--devices", "0", "-t", "2s", "sh", "-c", "trap '' TERM; echo up; exec cat")
    holder.expect("up")
    waiter = Terminal(two, "gpurun", "-w", "--devices", "0", "true")
    waiter.expect("in line")
    for terminal in (holder, waiter):
        with open(f"/proc/{terminal.process.pid}/fd/2") as theirs:
            termios.tcflow(theirs, termios.TCOOFF)
    others_are_served(two)
    two.until(lambda: two.ticket(1).get("ending") == "time-limit", "the limit of the job on that terminal")


@pytest.mark.slow
def test_a_client_that_does_not_read_its_grant(two):
    holder = two.hold("--devices", "0")
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(write_end, bytes(4096))
    os.set_blocking(write_end, True)
    long_words = ["x" * 100_000] * 8  # Its grant is then more than a socket holds.
    deaf = two.spawn("gpurun", "-w", "--devices", "0", "sh", "-c", "echo $# ${#8}", "-", *long_words, stderr=write_end)
    os.close(write_end)
    two.until_state(2, "waiting")
    holder.finish()
    two.until_state(2, "running")
    others_are_served(two)
    with open(read_end, "rb") as pipe:
        pipe.read()
    assert deaf.line() == "8 100000"


def test_a_fifo_as_a_config_file(two):
    two.hold("--devices", "0")
    (two.work / "odd/gpurun").mkdir(parents=True)
    os.mkfifo(two.work / "odd/gpurun/config.toml")
    assert "is a pipe" in two.refusal(env={"XDG_CONFIG_HOME": str(two.work / "odd")})
    others_are_served(two)


def test_a_home_folder_that_hangs(two):
    code = (
        "import os, threading\nfrom gpurun import log_file\nexists = os.path.exists\n"
        "def hang(*_, **__): threading.Event().wait()\n"
        f"def note_and_hang(): open('{two.work}/hangs', 'w'), hang()\n"
        "os.path.exists = lambda path: note_and_hang() if 'hung' in str(path) else exists(path)\n"
        "log_file.append = hang\n"
    )
    env = two.patched(code) | {"GPURUN_DEBUG": "1"}
    stuck = two.spawn("gpurun", "true", env=env | {"XDG_CONFIG_HOME": "/hung"})
    wait_until((two.work / "hangs").exists, "the agent to look for the config")
    others_are_served(two, env=env)
    assert stuck.poll() is None


@pytest.mark.slow
def test_a_driver_that_hangs(two):
    limited = two.hold("-t", "3s")
    two.hardware.hang = True
    two.hardware.save()
    newcomer = two.spawn("gpurun", "-w", *HOLD)
    assert limited.wait(60) == -signal.SIGTERM
    assert two.until(lambda: two.json("history")["jobs"], "the record")[0]["cause"] == "time-limit"
    two.hardware.hang = False
    two.hardware.save()
    newcomer.started()


@pytest.mark.slow
def test_behind_a_stuck_mutex_requests_wait_and_say_for_whom_and_time_limits_hold(four):
    limited = four.hold("-t", "4s")
    stuck = four.spawn(sys.executable, "-c", LOCK, four.ledger / "mutex")
    stuck.line()
    waiters = [
        four.spawn("gpurun", *flags, "true") for flags in (["-w"], ["-d"], ["-w", "--deadline", "1h", "-t", "1m"])
    ]
    impatient = four.spawn("gpurun", "--wait-timeout", "1s", "true")
    for waiter in waiters:
        four.until_said(waiter, f"pid {stuck.pid} has kept")
    assert limited.wait(60) == -signal.SIGTERM
    assert impatient.wait(60) == 75 and f"pid {stuck.pid} has kept" in impatient.said
    stuck.finish()
    assert [waiter.wait(60) for waiter in waiters] == [0] * 3
