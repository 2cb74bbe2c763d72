"""shell-init and completions, in the real shells."""

import os
import shutil
import sys

import pytest
from harness import BASH_COMPLETION, ROOT, Terminal

SHELLS = {"bash": ["bash", "--norc"], "zsh": ["zsh", "-f"], "fish": ["fish", "--no-config"]}


@pytest.fixture(params=SHELLS)
def shell(request):
    if not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


def init(shell, flags=""):
    command = f"gpuctl shell-init {shell} {flags}"
    return f"{command} | source" if shell == "fish" else f'eval "$({command})"'


@pytest.mark.slow
def test_the_profile_line_is_silent_can_be_run_twice_wraps_commands_and_turns_the_guard_on(two, shell):
    two.hold()
    line = init(shell, "--guard --wrap printenv,ncu")
    script = f"{line}; {line}; printenv CUDA_VISIBLE_DEVICES; command printenv GPURUN_JOB; "
    script += "sh -c 'echo $CUDA_INJECTION64_PATH'"
    done = two.run(*SHELLS[shell], "-c", script)
    mask, library = done.stdout.split()
    assert (mask, os.path.exists(library), done.stderr) == ("1", True, "")
    assert two.run(*SHELLS[shell], "-c", script, env={"CUDA_INJECTION64_PATH": "/profiler"}).stdout == "1\n/profiler\n"
    assert two.run("gpurun", *SHELLS[shell], "-c", f"{line}; printenv GPURUN_JOB").stdout == "4\n"


def test_wrap_takes_only_plain_names_and_a_login_survives_a_missing_compiler(one):
    assert "plain command names" in one.run("gpuctl", "shell-init", "bash", "--wrap", "a;b", status=125).stderr
    done = one.run("gpuctl", "shell-init", "bash", "--guard", "--wrap", "ncu", env={"CC": "no-such-compiler"})
    assert ("the guard is off" in done.stderr, "function ncu" in done.stdout) == (True, True)


@pytest.mark.slow
def test_tab_completes_options_pools_gpus_jobs_and_the_wrapped_command(one, shell):
    if shell == "bash" and not os.path.exists(BASH_COMPLETION):
        pytest.skip("needs bash-completion")
    one.configure("[pools.debugging]\ngpus = [0]")
    one.hold()
    prepare = {
        "bash": f". {BASH_COMPLETION}; complete -W fromitsown cat",
        "zsh": "autoload compinit; compinit -uD; _own() { compadd fromitsown }; compdef _own cat",
        "fish": "set -g fish_autosuggestion_enabled 0; complete -c cat -xa fromitsown",
    }[shell]
    terminal = Terminal(one, *SHELLS[shell], "-i", columns=200, rows=100)
    terminal.type(f"{prepare}; {init(shell)}; echo rea''dy\n")
    terminal.expect("ready")
    for typed, completed in (
        ("gpurun --kill-l", "gpurun --kill-leftovers"),
        ("gpurun -w --pool d", "gpurun -w --pool debugging"),
        ("gpurun --devices ", "gpurun --devices 0"),
        ("gpurun -g 2 gpust", "gpurun -g 2 gpustat"),
        ("gpurun -w -t 1h A=1 cat fr", "gpurun -w -t 1h A=1 cat fromitsown"),
        ("gpuctl canc", "gpuctl cancel"),
        ("gpuctl why ", "gpuctl why 1"),
        ("gpuctl report --si", "gpuctl report --since"),
    ):
        terminal.type(f"\x15{typed}\t")
        terminal.expect(completed)


def test_generated_files_are_current(one):
    one.run(sys.executable, ROOT / "scripts/generate.py", "--check")


def test_a_job_id_left_over_from_an_ended_lease_does_not_turn_wrapping_off(one, shell):
    script = f"{init(shell, '--wrap printenv')}; printenv GPURUN_JOB"
    assert one.run(*SHELLS[shell], "-c", script, env={"GPURUN_JOB": "77"}).stdout == "1\n"
