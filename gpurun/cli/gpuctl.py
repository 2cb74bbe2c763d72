"""The gpuctl command."""

import importlib
import io
import sys

import click

from gpurun import __version__
from gpurun.cli import common
from gpurun.cli.commands import COMMANDS
from gpurun.text import did_you_mean


class _Gpuctl(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMANDS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in COMMANDS.items():
            if cmd_name in names:
                found = vars(importlib.import_module(f"gpurun.cli.commands.{module}")).values()
                return next(each for each in found if isinstance(each, click.Command) and each.name == cmd_name)
        if not ctx.resilient_parsing:
            public = [name for name in self.list_commands(ctx) if not name.startswith("_")]
            ctx.fail(f"There is no command {cmd_name}. {did_you_mean(cmd_name, public)}")
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, ["status", *args] if args in ([], ["--json"]) else args)


@click.group(cls=_Gpuctl, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def gpuctl() -> None:
    """See and manage what gpurun runs."""


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Names can hold what the locale cannot show.
    return common.invoke(gpuctl, "gpuctl")
