"""The gpurun command, for the command lines that the agent leaves to the client."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from gpurun import __version__
from gpurun.agent import command, containers, display, environment, hints, launchers, options, redaction
from gpurun.agent.command import Command
from gpurun.agent.requests import lease_request
from gpurun.cli import common, job_options
from gpurun.client import foreground
from gpurun.driver.variables import MASK
from gpurun.errors import NotFound, UsageError
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted, LeaseRequest, Refused
from gpurun.text import printable
from gpurun.units import format_duration

EXAMPLES = """\
Run a command on a free GPU.

Examples:
  gpurun python train.py               an idle GPU now, or exit 75
  gpurun -w python train.py            wait your turn
  gpurun -w -g 4 torchrun ...          four GPUs, all at once
  gpurun -m 10G python eval.py         share a GPU, booking 10 GiB of it
  gpurun -d -t 8h python train.py      in the background, for at most 8 hours
  gpurun --each-line runs.txt python train.py {}      one job per line
  gpuctl                               see who holds what
"""
SYNOPSIS = "[OPTIONS] [--] [VAR=value ...] COMMAND [ARG ...]"
EPILOG = """\
Options also come from the environment (GPURUN_WAIT=1, GPURUN_GPUS=2) and from [defaults] in the configuration.

The exit status is the command's own. Before it starts: 75 no GPU now or in time, 125 gpurun's own failure, \
126 not runnable, 127 not found."""


class _Gpurun(click.Command):
    """A click command whose help starts with examples, and has its options in sections."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(EXAMPLES + "\n")
        formatter.write_usage(ctx.command_path, SYNOPSIS)
        rows = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[parameter.name] = row
        sections = {title: [rows.pop(option.name) for option in group] for title, group in options.SECTIONS.items()}
        sections["How"] += rows.values()  # --version and --help are left.
        for title, section_rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(section_rows)
        self.format_epilog(ctx, formatter)


def _parameters() -> list[click.Parameter]:
    """The click parameters."""
    return [
        *map(job_options.parameter, options.OPTIONS.values()),
        _printing_option("--version", "Show the version and exit.", lambda _: f"gpurun {__version__}"),
        _printing_option("-h --help", "Show this message and exit.", click.Context.get_help),
        click.Argument(["words"], nargs=-1, type=click.UNPROCESSED),
    ]


def _printing_option(flags: str, help_text: str, text: Callable[[click.Context], str]) -> click.Option:
    """A flag that prints a text and exits."""

    def show(context: click.Context, _: click.Parameter, given: bool) -> None:
        if given:
            click.echo(text(context))
            context.exit()

    return click.Option(flags.split(), help=help_text, is_flag=True, is_eager=True, expose_value=False, callback=show)


@click.command(
    cls=_Gpurun,
    params=_parameters(),
    epilog=EPILOG,
    add_help_option=False,
    context_settings={"allow_interspersed_args": False},
)
@click.pass_context
def gpurun(context: click.Context, /, words: tuple[str, ...], **values: Any) -> int:
    """Run a command on a free GPU."""
    before_command = sys.argv[1 : len(sys.argv) - len(words)]
    hints.refuse_separate_unit(before_command, words)
    retype = partial(hints.retyped, before_command, words)
    settings = _settings(context, values, retype)
    through_slurm = _goes_through_slurm(settings)
    if through_slurm:
        from gpurun.cli import slurm

        settings = slurm.honoured(settings)
    request = options.request_from(settings)
    job = command.split(words, environment.inherited())
    is_sweep = options.is_sweep(settings)
    if not job.words and not is_sweep:
        raise UsageError("there is no command to run.\nFor example: gpurun python train.py   (more: gpurun --help)")
    request = redaction.for_listings(request, words)
    # A sweep or Slurm gets the VAR=value words as part of the command, because a line may be filled into them.
    template = words if job.words else ()
    if through_slurm:
        return slurm.main(template, request, settings)

    job = _prepared(job, request, settings)
    if (hooks := options.hooks_from(settings)) and hooks.urls:
        from gpurun.hooks import sending

        sending.require_valid(hooks.urls)
    asked = _lease_request(job, request, settings)
    if is_sweep or (options.value(settings, "detach") and not options.value(settings, "dry_run")):
        from gpurun.cli import background

        return background.main(before_command, template, asked, settings, retype)
    return _run_one(job, asked, settings, retype)


def _settings(context: click.Context, values: dict[str, Any], retype: display.Retype) -> options.Layer:
    """The settings in force: the typed options over the environment and the files."""
    return options.merged([job_options.typed(context, values, retype), *options.below_command_line()])


def _goes_through_slurm(settings: options.Layer) -> bool:
    """Whether to hand the job to Slurm. Inside a Slurm job, only a typed --slurm does that, and a default does not."""
    if not options.value(settings, "slurm"):
        return False
    return settings["slurm"].rank == options.COMMAND_LINE or "SLURMD_NODENAME" not in os.environ


def _prepared(job: Command, request: Request, settings: options.Layer) -> Command:
    """`job` with its program located and its environment complete. Any warnings about it are shown."""
    setting = partial(options.value, settings)
    if setting("detach") or options.is_sweep(settings):
        job = job._replace(environment=environment.for_background(job.environment))
    if not job.words:
        return job
    if not options.is_sweep(settings) or not _program_varies(job, settings):
        job = job._replace(path=_locate(job, quiet=bool(setting("quiet"))))
    for warning in command.warnings(job, request.gpus):
        display.say(warning)
    return job


def _program_varies(job: Command, settings: options.Layer) -> bool:
    from gpurun.background import lines

    return lines.program_varies(
        job.words, options.value(settings, "grid", ()), options.value(settings, "columns", False)
    )


def _lease_request(job: Command, request: Request, settings: options.Layer) -> LeaseRequest:
    if containers.container_run(job.words):  # What the command leaves behind is the container itself.
        request = request._replace(container=True, kill_leftovers=False)
    asked = lease_request(request, job.environment, system.now(), os.getpid())
    asked = asked._replace(quiet=bool(options.value(settings, "quiet")))
    if options.value(settings, "detach"):  # A detached job outlives any job around it, so it does not nest in one.
        asked = asked._replace(outer_mark=None, outer_job=None)
    return asked


def _run_one(job: Command, asked: LeaseRequest, settings: options.Layer, retype: display.Retype) -> int:
    """Preview or run a single job. Returns the exit status, unless this process becomes the job."""
    setting = partial(options.value, settings)
    if setting("dry_run"):
        return _dry_run(job, asked, retype)
    on_id = None
    if hooks := options.hooks_from(settings):
        from gpurun.hooks import runner, watcher

        on_id = watcher.start(runner.Runner(hooks, job.environment, "."), asked.request)
    return foreground.run(job, asked, bool(setting("verbose")), retype, on_id)


def _locate(job: Command, quiet: bool) -> str:
    """The program's path. If gpuctl has a command of the same name, point that out.

    That is only a hint if the program exists, because `top` and `install` are real programs too.
    """
    hint = hints.gpuctl_command(job.words)
    try:
        path = command.locate(job)
    except NotFound:
        if hint is None:
            raise
        raise NotFound(f"{job.words[0]}: command not found.\ngpurun only runs things. Did you mean: {hint}") from None
    if hint and not quiet:
        display.say(f"this runs {printable(path)} on a GPU. If you meant gpurun's own command: {hint}")
    return path


def _dry_run(job: Command, asked: LeaseRequest, retype: display.Retype) -> int:
    """Say what would happen to the job now, and return the status that a refusal would give, or 0."""
    answer = foreground.preview(asked, retype)
    if isinstance(answer, Granted):
        _show_start(job, asked, answer)
        return 0
    if answer.evicts:
        click.echo(
            "\n  ".join(["Would start after ending or suspending the jobs that give way to it.", *answer.holders])
        )
        return 0
    if asked.request.wait:
        status = display.queue_status(answer._replace(summary=""))  # The holders are listed in full instead.
        click.echo("\n  ".join([f"Would wait, {status}.", *answer.holders]))
        return 0
    message = "\n  ".join([f"{answer.reason}.", *answer.holders])
    refused = Refused("Unavailable", message, answer.fits_within, answer.over_budget)
    error = display.refusal(refused, asked, retype)
    click.echo(f"Would exit {error.status}: {error}")
    return error.status


def _show_start(job: Command, asked: LeaseRequest, granted: Granted) -> None:
    """Show the GPUs that the job would get, and its command line with the variables that matter."""
    limit = "" if granted.time is None else f", for at most {format_duration(granted.time)}"
    click.echo(f"Would start now {display.where(granted)}{limit}:")
    words, variables = command.adapted(job, granted, asked.mark, asked.request)
    names = [MASK]
    if environment.TORCH_PORT in variables and launchers.find(job.words, variables):
        names.insert(0, environment.TORCH_PORT)
    assignments = [f"{name}={variables[name]}" for name in names]
    click.echo(f"  {printable(shlex.join([*assignments, *words]))}")
    if warning := command.warning_after_grant(job, granted, asked.request):
        display.say(warning)


def main() -> int:
    return common.invoke(gpurun, "gpurun")
