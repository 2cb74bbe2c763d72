"""`gpurun --slurm`, which hands the job to srun or sbatch."""

import os
import shlex
from collections.abc import Sequence
from functools import partial

import click

from gpurun.agent import display, environment, options
from gpurun.background import lines, submit
from gpurun.batch import slurm
from gpurun.config import files
from gpurun.errors import UsageError
from gpurun.model.request import Request
from gpurun.text import printable

_MAX_TASKS = 1_000_000  # The array's script holds every command, and is built in memory.


def honoured(settings: options.Layer) -> options.Layer:
    """The settings that Slurm can honour.

    Any other that was given for this call raises UsageError. Other defaults from files are dropped, because they are
    meant for this machine's own queue.
    """
    for name, setting in settings.items():
        if name not in slurm.HONOURED and setting.is_explicit and setting.value is not False:
            raise UsageError(
                f"Slurm cannot honour {setting.source}.\n"
                "Leave it out, or apply it inside the allocation: gpurun --slurm gpurun OPTIONS COMMAND"
            )
    return {name: setting for name, setting in settings.items() if name in slurm.HONOURED}


def main(words: Sequence[str], request: Request, settings: options.Layer) -> int:
    """Run or submit the job through Slurm, and return the exit status."""
    setting = partial(options.value, settings)
    command, script = _slurm_command(words, request, settings)
    if setting("dry_run"):
        click.echo(_as_shell_text(command, script))
        return 0
    if setting("verbose"):
        display.say(printable(shlex.join(command)))
    if not script:
        slurm.exec_srun(command, environment.inherited())
    submit.print_job_id(slurm.submit(command, script, environment.for_background(environment.inherited())))
    return 0


def _slurm_command(words: Sequence[str], request: Request, settings: options.Layer) -> tuple[list[str], str]:
    """The sbatch command with its script, or the srun command with an empty script."""
    setting = partial(options.value, settings)
    job = slurm.Job(request, setting("nodes"), files.machine().slurm_arguments)
    is_sweep = options.is_sweep(settings)
    if setting("detach"):
        commands = _sweep_commands(words, settings) if is_sweep else [words]
        return job.sbatch(commands, array=is_sweep, max_parallel=setting("max_parallel"), log=setting("output"))
    if is_sweep:
        raise UsageError("Slurm runs a sweep as a job array, in the background. Add -d.")
    wants_messages = os.isatty(2) or setting("verbose")
    return job.srun(words, quiet=setting("quiet") or not wants_messages), ""


def _sweep_commands(words: Sequence[str], settings: options.Layer) -> list[Sequence[str]]:
    """The command for each task of a job array. Any notices about the sweep's input are shown."""
    setting = partial(options.value, settings)
    sweep = lines.read(setting("each_line"), words, grid=setting("grid", ()), columns=setting("columns", False))
    if sweep.count > _MAX_TASKS:
        raise UsageError(
            f"the sweep has {sweep.count:,} jobs, and the limit for a job array is {_MAX_TASKS:,}. Split the sweep."
        )
    for notice in sweep.notices:
        display.say(notice)
    return [lines.words(line, sweep.template) for line, _ in lines.each(sweep.data)]


def _as_shell_text(command: Sequence[str], script: str) -> str:
    """The command as it could be typed, with the script as a here-document."""
    shown = printable(shlex.join(command))
    if not script:
        return shown
    script_lines = [printable(line) for line in script.split("\n")[:-1]]
    return "\n".join([f"{shown} <<'END'", *script_lines, "END"])
