"""The gpuctl command."""

import importlib
import io
import sys

import click

from gpurun import __version__
from gpurun.cli import common
from gpurun.errors import GpurunError
from gpurun.gpuctl_commands import COMMANDS, HIDDEN_COMMANDS
from gpurun.text import did_you_mean

# What other tools call these commands. By spelling alone, `undrain` would get the suggestion `drain`.
_OTHER_NAMES = {
    "undrain": "resume",
    "unreserve": "release",
    "unhold": "release",
    "unsuspend": "release",
    "pause": "suspend",
    "requeue": "retry",
    "kill": "cancel",
    "queue": "status",
    "list": "status",
    "info": "show",
    "describe": "show",
}
_ABOUT_JOBS = ("status", "details", "jobs", "queue", "history")  # Modules of commands.


class _Gpuctl(click.Group):
    """A group that imports each command when it is needed, and runs `status` if no command is given."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module_name = COMMANDS.get(cmd_name) or HIDDEN_COMMANDS.get(cmd_name)
        if module_name is not None:
            module = importlib.import_module(f"gpurun.cli.commands.{module_name}")
            commands = {value.name: value for value in vars(module).values() if isinstance(value, click.Command)}
            return commands[cmd_name]
        if not ctx.resilient_parsing:
            suggestion = did_you_mean(_OTHER_NAMES.get(cmd_name, cmd_name), COMMANDS)
            ctx.fail(f"There is no command {cmd_name}. {suggestion}")
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args in ([], ["--json"]):
            args = ["status", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_Gpuctl, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.pass_context
def gpuctl(context: click.Context) -> None:
    """Show and manage gpurun's jobs and GPUs.

    With no command, gpuctl shows the status. For help with a command: gpuctl COMMAND --help
    """
    if COMMANDS.get(context.invoked_subcommand or "") in _ABOUT_JOBS and context.invoked_subcommand != "metrics":
        _revive_queue()


def _revive_queue() -> None:
    """Go on with this user's background jobs if their dispatcher has died. A failure must not stop the command."""
    from gpurun.spool import location

    if location.existing():
        from gpurun.background import steering

        try:
            steering.revive(common.say)
        except GpurunError as error:
            common.say(f"warning: cannot check your background jobs: {error}")


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A job's name can have characters that the locale cannot encode.
    return common.invoke(gpuctl, "gpuctl")
