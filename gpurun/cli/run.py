"""The gpurun command."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from gpurun import __version__
from gpurun.agent import containers, environment, launchers, options, redaction
from gpurun.cli import common, hints
from gpurun.client import command, display, foreground
from gpurun.client.command import Command
from gpurun.client.connection import lease_request
from gpurun.driver.variables import MASK
from gpurun.errors import NotFound, UsageError
from gpurun.protocol.channel import Channel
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
    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(EXAMPLES + "\n")
        formatter.write_usage(ctx.command_path, SYNOPSIS)
        flags = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        records = {flag.name: record for flag in flags if (record := flag.get_help_record(ctx))}
        sections = {title: [records.pop(each.name) for each in group] for title, group in options.SECTIONS.items()}
        sections["How"] += records.values()
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
        self.format_epilog(ctx, formatter)


def _parameters() -> list[click.Parameter]:
    """Values stay text here, as they must be read the same way from the environment and from files."""

    def option(flags: str, help_: str, **settings: Any) -> click.Option:
        made = click.Option(flags.split(), **settings)
        made.help = help_  # Given any earlier, it would make click import inspect.
        return made

    def shown(flags: str, help_: str, text: Callable[[click.Context], str]) -> click.Option:
        def show(context: click.Context, _: click.Parameter, given: bool) -> None:
            if given:
                click.echo(text(context))
                context.exit()

        return option(flags, help_, is_flag=True, is_eager=True, expose_value=False, callback=show)

    return [
        *(
            option(each.flags, each.help, metavar=each.metavar, is_flag=not each.metavar or None)
            for each in options.OPTIONS.values()
        ),
        shown("--version", "Show the version and exit.", lambda _: f"gpurun {__version__}"),
        shown("-h --help", "Show this message and exit.", click.Context.get_help),
        click.Argument(["words"], nargs=-1, type=click.UNPROCESSED),
    ]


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
    keeper, arrived = context.obj
    before_command = sys.argv[1 : len(sys.argv) - len(words)]
    hints.refuse_separate_unit(before_command, words)
    retype = partial(hints.retyped, before_command, words)
    typed = {
        name: value
        for name, value in values.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }
    settings = options.merged([options.from_command_line(typed, retype), *options.below_command_line()])
    # A default must not send on to Slurm the very calls that run inside its jobs.
    through_slurm = options.value(settings, "slurm") and ("slurm" in typed or "SLURMD_NODENAME" not in os.environ)
    if through_slurm:
        from gpurun.cli import slurm

        settings = slurm.honoured(settings)
    setting = partial(options.value, settings)
    request = options.request_from(settings)
    job = command.split(words, environment.inherited())
    if not job.words and setting("each_line") is None:
        raise UsageError("there is no command to run.\nFor example: gpurun python train.py   (more: gpurun --help)")
    request = request._replace(command=redaction.shown(words), name=request.name and redaction.redacted(request.name))
    if through_slurm:
        keeper.close()
        return slurm.main(words if job.words else (), request, settings)
    if job.words and not (setting("each_line") and "{}" in job.words[0]):
        job = job._replace(path=_locate(job, quiet=bool(setting("quiet"))))
    if containers.container_run(job.words):  # What the command leaves behind is the container itself.
        request = request._replace(container=True, kill_leftovers=False)
    if setting("detach") or setting("each_line") is not None:
        job = job._replace(environment=environment.for_background(job.environment))
    if job.words:
        for warning in command.warnings(job, request.gpus):
            display.say(warning)
    ask = lease_request(request, job.environment, arrived)._replace(quiet=bool(setting("quiet")))
    if setting("detach"):
        ask = ask._replace(outer_mark=None, outer_job=None)  # It outlives any job around it, so it is no part of that.

    if setting("each_line") is not None:
        from gpurun.cli import sweep

        return sweep.main(job._replace(words=words) if job.words else job, ask, keeper, settings, retype)
    if setting("dry_run"):
        return dry_run(job, ask, keeper, retype)
    if setting("detach"):
        from gpurun.background.detach import detach

        keeper.close()
        body = partial(command.exec_job, job, request=request)
        return display.announce(ask, detach(ask, body, setting("output"), retype))
    return foreground.run(job, ask, keeper, bool(setting("verbose")), retype)


def _locate(job: Command, quiet: bool) -> str:
    """Find the command, and point to gpuctl if it has a command of that name. `top` and `install` are programs too."""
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


def dry_run(job: Command, ask: LeaseRequest, keeper: Channel, retype: display.Retype) -> int:
    news = foreground.preview(ask, keeper, retype)
    if isinstance(news, Granted):
        limit = "" if news.time is None else f", for at most {format_duration(news.time)}"
        click.echo(f"Would start now on GPU {','.join(news.labels)}{limit}:")
        words, settings = command.adapted(job, news, ask.mark, ask.request)
        shown = [MASK]
        if environment.TORCH_PORT in settings and launchers.find(job.words, settings):
            shown.insert(0, environment.TORCH_PORT)
        click.echo(f"  {printable(shlex.join([*(f'{name}={settings[name]}' for name in shown), *words]))}")
        command.late_warning(job, news, ask.request)
    elif ask.request.wait:
        click.echo("\n  ".join((f"Would wait, {display.standing(news._replace(summary=''))}.", *news.holders)))
    else:
        refused = Refused("Unavailable", "\n  ".join((f"{news.reason}.", *news.holders)), news.fits_within)
        error = display.refusal(refused, ask, retype)
        click.echo(f"Would exit {error.status}: {error}")
        return error.status
    return 0


def main(keeper: Channel, arrived: float) -> int:
    return common.invoke(gpurun, "gpurun", (keeper, arrived))
