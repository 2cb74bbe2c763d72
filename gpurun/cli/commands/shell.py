"""Commands that a shell's startup file and its completions call."""

import os
import re
import shlex
import sys

import click

from gpurun.cli.common import say
from gpurun.client.mode import open_machine
from gpurun.config.files import DEFAULT_LEDGER
from gpurun.driver.variables import GUARD_VARIABLE
from gpurun.errors import GpurunError, UsageError
from gpurun.install import guard_files
from gpurun.paths import ENFORCED_LEDGER
from gpurun.state.machine import Machine
from gpurun.state.poller import read_once
from gpurun.text import printable


@click.command("shell-init")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option("--guard", is_flag=True, help="Make CUDA programs take a lease even if they are started without gpurun.")
@click.option(
    "--wrap", metavar="CMD,...", default="", help="Run these commands through gpurun -w whenever you type them."
)
def shell_init(shell: str, guard: bool, wrap: str) -> None:
    """Print code for your shell's startup file.

    The code sets up tab completion, and whatever --guard and --wrap ask for. Add one of these lines to the file:

    \b
    bash:  eval "$(gpuctl shell-init bash)"
    zsh:   eval "$(gpuctl shell-init zsh)"
    fish:  gpuctl shell-init fish | source
    """
    from gpurun.cli.completion import SCRIPTS

    wrapped = _parse_wrapped(wrap)
    guard_library = _build_guard() if guard else None
    make_code = _fish_code if shell == "fish" else _posix_code
    code = make_code(_gpurun_path(), wrapped, guard_library, SCRIPTS[shell]())
    click.echo(os.fsencode(code), nl=False)


def _parse_wrapped(text: str) -> list[str]:
    """The command names in the value of --wrap. They go into shell code unquoted, so only plain ones are allowed."""
    names = text.replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*", name) or name in ("gpurun", "gpuctl", "command"):
            raise UsageError(f"--wrap cannot take {printable(name)}. Give plain command names, such as torchrun,ncu.")
    return names


def _build_guard() -> str | None:
    """The path of the guard's library, or None if it cannot be built. A login must still get the rest of the code."""
    try:
        return str(guard_files.build())
    except (GpurunError, OSError) as error:
        say(f"the guard is off: {error}")
        return None


def _gpurun_path() -> str:
    """The gpurun that is installed beside this gpuctl, or else the bare name."""
    path = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "gpurun")
    return path if os.path.exists(path) else "gpurun"


def _posix_code(gpurun: str, wrapped: list[str], guard_library: str | None, completions: str) -> str:
    """The startup code for bash and zsh.

    The guard's variable is left alone if it is set, because profilers use it too. A shell that is itself inside a job
    runs the wrapped commands directly, on that job's GPUs.
    """
    code = ""
    if guard_library:
        code += f'[ -n "${{{GUARD_VARIABLE}-}}" ] || export {GUARD_VARIABLE}={shlex.quote(guard_library)}\n'
    for name in wrapped:
        code += f'function {name} {{ if [ -e "${{GPURUN_STATE_DIR:-{DEFAULT_LEDGER}}}/${{GPURUN_JOB-}}.lock" ] || '
        code += f'[ -e "{ENFORCED_LEDGER}/${{GPURUN_JOB-}}.lock" ]; '
        code += f'then command {name} "$@"; '
        code += f'else command {shlex.quote(gpurun)} -w {name} "$@"; fi; }}\n'
    return f"{code}case $- in *i*)\n{completions};; esac\n"


def _fish_code(gpurun: str, wrapped: list[str], guard_library: str | None, completions: str) -> str:
    """The startup code for fish, which does the same as that of `_posix_code`."""
    code = ""
    if guard_library:
        code += f'test -n "${GUARD_VARIABLE}"; or set -gx {GUARD_VARIABLE} {_fish_quote(guard_library)}\n'
    for name in wrapped:
        code += f"function {name}; set -l ledger $GPURUN_STATE_DIR {DEFAULT_LEDGER}; "
        code += f'if test -e "$ledger[1]/$GPURUN_JOB.lock"; or test -e "{ENFORCED_LEDGER}/$GPURUN_JOB.lock"; '
        code += f"command {name} $argv; "
        code += f"else; command {_fish_quote(gpurun)} -w {name} $argv; end; end\n"
    return f"{code}if status is-interactive\n{completions}end\n"


def _fish_quote(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return f"'{escaped}'"


@click.command("_words", hidden=True, add_help_option=False)
@click.argument("kind", type=click.Choice(["jobs", "pools", "gpus"]))
def completion_words(kind: str) -> None:
    """Print the job ids, pool names or GPU labels that the completion scripts offer."""
    for word in _words_of_kind(open_machine(lenient=True), kind):
        if re.fullmatch(r"[\w:.+-]+", word):  # A shell expands the words that it gets, so only plain ones are safe.
            click.echo(word)


def _words_of_kind(machine: Machine, kind: str) -> list[str]:
    if kind == "jobs":
        snapshot = machine.snapshot(None)
        listed = [listing.id for listing in machine.backlog.all(machine.caller.uid)]
        reservation_ids = [reservation.id for reservation in snapshot.reservations]
        return [str(job_id) for job_id in sorted({*snapshot.tickets, *reservation_ids, *listed})]
    if kind == "pools":
        return [pool.name for pool in machine.policy.pools]
    return [gpu.label for gpu in read_once(machine).gpus]
