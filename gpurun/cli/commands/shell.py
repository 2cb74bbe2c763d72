"""Commands that shells call."""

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
from gpurun.state.poller import read_once
from gpurun.text import printable


@click.command("shell-init")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.option("--guard", is_flag=True, help="Make CUDA programs take a lease by themselves.")
@click.option("--wrap", metavar="CMD,...", default="", help="Send these commands through gpurun -w.")
def shell_init(shell: str, guard: bool, wrap: str) -> None:
    """Print completions, aliases and the guard, for a login profile.

    \b
    bash, zsh:  eval "$(gpuctl shell-init bash --guard)"
    fish:       gpuctl shell-init fish --guard | source
    """
    from gpurun.cli.completion import SCRIPTS

    names = wrap.replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*", name) or name in ("gpurun", "gpuctl", "command"):
            raise UsageError(f"--wrap cannot take {printable(name)}. Give plain command names, such as torchrun,ncu.")
    library = None
    try:
        library = str(guard_files.build()) if guard else None
    except (GpurunError, OSError) as error:  # A login must go on, with all the rest.
        say(f"the guard is off: {error}")
    gpurun = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "gpurun")
    code = (_fish if shell == "fish" else _posix)(
        gpurun if os.path.exists(gpurun) else "gpurun", names, library, SCRIPTS[shell]()
    )
    click.echo(os.fsencode(code), nl=False)


# In both: a profiler's value of the variable is left alone, and a shell that holds GPUs runs wrapped commands on those.
def _posix(gpurun: str, names: list[str], library: str | None, completions: str) -> str:
    code = f'[ -n "${{{GUARD_VARIABLE}-}}" ] || export {GUARD_VARIABLE}={shlex.quote(library)}\n' if library else ""
    for name in names:
        code += f'function {name} {{ if [ -e "${{GPURUN_STATE_DIR:-{DEFAULT_LEDGER}}}/${{GPURUN_JOB-}}.lock" ] || '
        code += f'[ -e "{ENFORCED_LEDGER}/${{GPURUN_JOB-}}.lock" ]; '
        code += f'then command {name} "$@"; '
        code += f'else command {shlex.quote(gpurun)} -w {name} "$@"; fi; }}\n'
    return f"{code}case $- in *i*)\n{completions};; esac\n"


def _fish(gpurun: str, names: list[str], library: str | None, completions: str) -> str:
    def quote(text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    code = f'test -n "${GUARD_VARIABLE}"; or set -gx {GUARD_VARIABLE} {quote(library)}\n' if library else ""
    for name in names:
        code += f"function {name}; set -l ledger $GPURUN_STATE_DIR {DEFAULT_LEDGER}; "
        code += f'if test -e "$ledger[1]/$GPURUN_JOB.lock"; or test -e "{ENFORCED_LEDGER}/$GPURUN_JOB.lock"; '
        code += f"command {name} $argv; "
        code += f"else; command {quote(gpurun)} -w {name} $argv; end; end\n"
    return f"{code}if status is-interactive\n{completions}end\n"


@click.command("_words", hidden=True)
@click.argument("kind", type=click.Choice(["jobs", "pools", "gpus"]))
def words(kind: str) -> None:
    """For completions, which expand what they are given, so only plain words are."""
    machine = open_machine(lenient=True)
    if kind == "jobs":
        snapshot = machine.snapshot(None)
        found = [str(number) for number in (*snapshot.tickets, *(held.id for held in snapshot.reservations))]
    else:
        found = (
            [pool.name for pool in machine.policy.pools]
            if kind == "pools"
            else [gpu.label for gpu in read_once(machine).gpus]
        )
    click.echo("".join(f"{word}\n" for word in found if re.fullmatch(r"[\w:.+-]+", word)), nl=False)
