"""`gpurun CMD` must be CMD. Most of these compare the two."""

import os
import signal
import sys

import pytest
from harness import Terminal


def test_the_command_has_gpuruns_pid_and_no_children(one):
    job = one.spawn("gpurun", "sh", "-c", "echo $$; exec cat")
    assert int(job.line()) == job.pid
    with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
        assert children.read() == ""


def _odd_state():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM])
    os.umask(0o137)


@pytest.mark.parametrize("prepare", [None, _odd_state, lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)])
def test_signal_state_and_umask_are_the_callers(one, prepare):
    probe = ("grep", "-E", "^(Sig(Pnd|Blk|Ign)|ShdPnd|Umask)", "/proc/self/status")
    plain = one.run(*probe, preexec_fn=prepare).stdout
    assert plain.count("\n") == 5
    assert one.run("gpurun", *probe, preexec_fn=prepare).stdout == plain


def test_arguments_and_stdin_arrive_untouched(one):
    words = ["", "a b", b"\xff\xfe", "--help", "-w", "--", "$HOME", "X=1"]
    probe = ("sh", "-c", 'printf "[%s]" "$@"; cat', "sh", *words)
    assert one.run("gpurun", *probe, input="in\udcff").stdout == one.run(*probe, input="in\udcff").stdout


def test_the_environment_gains_the_documented_variables_and_nothing_else(one):
    env = {"LC_ALL": None, "LANG": None, "LC_CTYPE": None, "ODD": "\udcff\n"}
    plain, prefixed = (set(one.run(*prefix, "env", "-0", env=env).stdout.split("\0")) for prefix in ((), ["gpurun"]))
    assert plain <= prefixed
    added = {
        "CUDA_VISIBLE_DEVICES=0",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "GPURUN_JOB=1",
        f"GPURUN_UUIDS={one.gpus[0].uuid}",
    }
    port = next(entry for entry in prefixed if entry.startswith("GPURUN_PORT=")).partition("=")[2]
    assert prefixed - plain == added | {f"GPURUN_PORT={port}", f"PET_MASTER_PORT={port}"}


def test_leading_assignments_set_variables_and_the_search_path(two):
    (two.work / "tool").write_text('echo "$A" "$CUDA_VISIBLE_DEVICES"\n')  # No #! line: it runs under sh.
    (two.work / "tool").chmod(0o755)
    assert two.run("gpurun", "A=x=y", f"PATH={two.work}", "CUDA_VISIBLE_DEVICES=1", "tool").stdout == "x=y 1\n"


def test_exit_status_and_death_by_signal_are_the_commands(one):
    assert one.run("gpurun", "sh", "-c", "exit 42", status=42).stderr == ""
    one.run("gpurun", "sh", "-c", "kill -USR1 $$", status=-signal.SIGUSR1)
    assert one.record(1)["exit_status"] in (42, None)


@pytest.mark.skipif(tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15), reason="needs Linux 6.15")
def test_history_has_a_foreground_jobs_exit_status(one):
    one.run("gpurun", "sh", "-c", "exit 42", status=42)
    one.run("gpurun", "sh", "-c", "kill -9 $$", status=-9)
    one.run("gpurun", "true")
    assert [one.record(n)["outcome"] for n in (1, 2, 3)] == ["exit 42", "killed by SIGKILL", "exit 0"]


def test_a_command_that_cannot_run_fails_before_any_wait(one):
    one.hold()
    (one.work / "train.py").touch()
    assert "command not found" in one.run("gpurun", "-w", "no-such-program", status=127).stderr
    assert "gpurun python train.py" in one.run("gpurun", "-w", "train.py", status=127).stderr
    assert "gpuctl status" in one.run("gpurun", "-w", "status", status=127).stderr
    assert "chmod +x" in one.run("gpurun", "-w", "./train.py", status=126).stderr
    assert "folder" in one.run("gpurun", "-w", "/", status=126).stderr
    one.run("gpurun", "-w", "", status=127)


def test_a_script_with_windows_line_endings_is_explained_and_frees_its_gpu(one):
    (one.work / "run.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    (one.work / "run.sh").chmod(0o755)
    assert "line endings" in one.run("gpurun", "./run.sh", status=127).stderr
    assert one.mask() == "0"


def test_command_substitution_returns_when_the_command_does(one):
    script = 'x=$(gpurun sh -c "sleep 600 >/dev/null 2>&1 3>&- & echo done" 2>&1 3>&1); echo "[$x]"'
    assert one.shell(script).stdout == "[done]\n"
    assert one.jobs()[1]["state"] == "lingering"


def test_closed_standard_streams_stay_closed(one):
    probe = 'for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && open="$open $n"; done; echo "[$open]" >&9'
    assert one.shell(f"gpurun -v sh -c '{probe}' 9>&1 <&- >&- 2>&-").stdout == "[]\n"


def test_inside_a_script_on_a_terminal_it_reads_input_and_gets_one_interrupt(one):
    # The job uses sigwait, because Python raises an error if a signal handler prints during another print.
    (one.work / "job.py").write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "print('hello', input('name? '), flush=True)\n"
        "signal.sigwait([signal.SIGINT])\n"
        "print('interrupted', flush=True)\n"
        "input()\n"
        "print('count', 1 + len(signal.sigpending()))\n"
    )
    terminal = Terminal(one, "bash", "-c", f"gpurun {sys.executable} job.py; echo status $?")
    assert "job 1 runs on GPU 0" in terminal.expect("name?")
    terminal.type("world\n")
    terminal.expect("hello world")
    terminal.type("\x03")
    terminal.expect("interrupted")
    assert one.jobs()[1]["state"] == "running"  # The keeper was out of its reach.
    terminal.type("\n")
    assert "count 1" in terminal.expect("status 0")


def test_a_dry_run_says_what_would_happen_and_takes_nothing(one):
    assert "CUDA_VISIBLE_DEVICES=0 touch made" in one.run("gpurun", "--dry-run", "touch", "made").stdout
    assert one.hold().id == 1
    assert "Would exit 75" in one.run("gpurun", "--dry-run", "touch", "made", status=75).stdout
    assert "Would wait, 1st in line" in one.run("gpurun", "--dry-run", "-w", "touch", "made").stdout
    assert not (one.work / "made").exists()
    assert (list(one.jobs()), one.history()) == ([1], {})


def test_with_an_agent_running_a_launch_imports_next_to_nothing(one):
    def imported(*words):
        lines = one.run(sys.executable, "-X", "importtime", *words).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    one.hold("-s")
    added = imported("-c", "from gpurun.cli.entry import gpurun; gpurun()", "-s", "true") - imported("-c", "pass")
    assert "gpurun.client.thin" in added
    assert {name for name in added if not name.startswith("gpurun")} <= {"_socket", "errno", "fcntl", "resource"}
