"""`gpurun --slurm`."""

import os
import shlex
from collections.abc import Sequence
from functools import partial

import click

from gpurun.agent import environment, options
from gpurun.background import lines
from gpurun.batch import slurm
from gpurun.client import display
from gpurun.config import files
from gpurun.errors import UsageError
from gpurun.model.request import Request
from gpurun.text import printable


def honoured(settings: options.Layer) -> options.Layer:
    """What was asked for this call must be honoured or refused. Defaults in files are about this machine's queue."""
    for name, setting in settings.items():
        if name not in slurm.HONOURED and setting.is_explicit and setting.value is not False:
            raise UsageError(
                f"Slurm cannot honour {setting.source}.\n"
                "Leave it out, or apply it inside the allocation: gpurun --slurm gpurun OPTIONS COMMAND"
            )
    return {name: setting for name, setting in settings.items() if name in slurm.HONOURED}


def main(words: Sequence[str], request: Request, settings: options.Layer) -> int:
    setting = partial(options.value, settings)
    job = slurm.Job(request, setting("nodes"), files.machine().slurm_arguments)
    source, script = setting("each_line"), ""
    if setting("detach"):
        commands = [words] if source is None else [lines.words(line, words) for line in lines.read(source, words)]
        command, script = job.sbatch(
            commands, array=source is not None, max_parallel=setting("max_parallel"), log=setting("output")
        )
    elif source is not None:
        raise UsageError("Slurm runs a sweep as a job array, in the background. Add -d.")
    else:
        command = job.srun(words, quiet=setting("quiet") or not (os.isatty(2) or setting("verbose")))

    shown = printable(shlex.join(command))
    if setting("dry_run"):
        click.echo(shown + ("\n".join((" <<'END'", *map(printable, script.split("\n")[:-1]), "END")) if script else ""))
        return 0
    if setting("verbose"):
        display.say(shown)
    if not script:
        slurm.exec_srun(command, environment.inherited())
    click.echo(slurm.submit(command, script, environment.for_background(environment.inherited())))
    return 0
