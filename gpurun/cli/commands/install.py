"""Commands that change the machine for all its users."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from gpurun.cli.commands import params
from gpurun.cli.common import say
from gpurun.config.manifest import Manifest
from gpurun.errors import UsageError
from gpurun.install import fence_steps, preflight, steps
from gpurun.install.plan import Plan

_SHARE = "/usr/local/share"
_YES = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
_DRY_RUN = click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")


@click.command()
@click.option(
    "--fence/--no-fence",
    default=None,
    help="Install the fence, which enforces leases in the kernel, or stay in cooperative mode. "
    "[default: as before, or fence at the first install]",
)
@click.option(
    "--guard/--no-guard",
    default=None,
    help="Turn on the guard for every login, so that CUDA programs join the queue by themselves. "
    "[default: as before, or no-guard at the first install]",
)
@click.option(
    "--python", metavar="FILE", help="The interpreter for root's copy of gpurun. It must be writable only by root."
)
@click.option("--force", is_flag=True, help="Install again even if nothing has changed.")
@params.reason
@_YES
@_DRY_RUN
def install(yes: bool, dry_run: bool, reason: str, **choices: Any) -> int:
    """Install gpurun for all users, and enforce leases.

    Users can then open only the GPUs on which they have a lease. This needs root, and shows the changes before it
    makes them.

    To upgrade, run it again from the newer copy of gpurun. It keeps the options that you chose before, and running and
    waiting jobs continue. If all is installed already, it says so and changes nothing.
    """
    if not dry_run:
        preflight.require_root()
    plan, result = steps.plan_install(_documents(), steps.Choices(**choices))
    if not plan.steps:
        say(f"nothing was changed, because this is installed already: {plan.subject}.\n{_about_mode(result)}")
        return 0
    _show(plan, dry_run)
    click.echo(f"\nThe result is {plan.subject}.")
    if dry_run:
        click.echo(_about_mode(result))
        return 0
    done = f"installed. This machine has {plan.subject}.\n{_about_mode(result)}\nTo check it: gpuctl doctor"
    return _confirm_and_carry_out(plan, yes, partial(steps.record, "install", plan, reason), done)


def _about_mode(installed: Manifest) -> str:
    """What the mode means, and how to get the other."""
    if installed.fence:
        return "Users can open only the GPUs that they lease. For cooperative mode: sudo gpuctl install --no-fence"
    return "Every user can open every GPU. For enforced mode: sudo gpuctl install --fence"


@click.command()
@params.reason
@_YES
@_DRY_RUN
def uninstall(yes: bool, dry_run: bool, reason: str) -> int:
    """Undo gpuctl install, and return to cooperative mode.

    This needs root, and refuses to run while there are jobs. The job history is kept.
    """
    preflight.require_root()
    plan = steps.plan_uninstall()
    _show(plan, dry_run)
    if dry_run:
        return 0
    return _confirm_and_carry_out(plan, yes, partial(steps.record, "uninstall", plan, reason), "uninstalled.")


@click.command()
def fence() -> None:
    """Set up the fence again after a reboot.

    The fence is the device filter that enforces leases. This needs root, and normally runs by itself at boot.
    """
    fence_steps.attach_installed()


def _documents() -> dict[str, str]:
    """The manual pages and the completion scripts, by the paths at which they are installed."""
    from gpurun.cli import completion, manual

    documents = {f"{_SHARE}/man/man1/{name}.1": page() for name, page in manual.PAGES.items()}
    for name in ("gpurun", "gpuctl"):  # Each shell looks for a file with the command's name.
        documents[f"{_SHARE}/bash-completion/completions/{name}"] = completion.SCRIPTS["bash"]()
        documents[f"/etc/fish/completions/{name}.fish"] = completion.SCRIPTS["fish"]()
    documents[f"{_SHARE}/zsh/site-functions/_gpurun"] = completion.zsh_autoloaded()
    return documents


def _show(plan: Plan, dry_run: bool) -> None:
    click.echo("This would:" if dry_run else "This will:")
    for step in plan.steps:
        click.echo(f"  {step.description}")
    width = min(shutil.get_terminal_size().columns, 100)
    for warning in plan.warnings:
        click.echo("\n" + textwrap.fill(warning, width, break_on_hyphens=False, break_long_words=False))


def _confirm_and_carry_out(plan: Plan, yes: bool, record: Callable[[], None], success_message: str) -> int:
    """Carry out the plan if the administrator agrees, and return the exit status."""
    if not yes and not _ask_to_go_ahead():
        say("nothing was changed.")
        return 1
    plan.carry_out(record)
    say(success_message)
    return 0


def _ask_to_go_ahead() -> bool:
    if not os.isatty(0):
        raise UsageError("nothing was changed, because there is no terminal to ask on.\nTo go ahead, add --yes.")
    click.echo("\nGo ahead? [y/N] ", nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
