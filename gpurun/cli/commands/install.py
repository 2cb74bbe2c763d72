"""Commands that change the machine for all its users."""

import os
import shutil
import sys
import textwrap

import click

from gpurun.cli.common import say
from gpurun.errors import UsageError
from gpurun.install import steps

_SHARE = "/usr/local/share"
_YES = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
_DRY_RUN = click.option("--dry-run", is_flag=True, help="Only show what would change.")


@click.command()
@click.option("--fence/--no-fence", default=None, help="Enforce leases in the kernel. [default: fence]")
@click.option("--guard/--no-guard", default=None, help="Turn the guard on for every login. [default: no-guard]")
@click.option("--python", metavar="FILE", help="The interpreter for root's copy. Only root may be able to change it.")
@_YES
@_DRY_RUN
def install(fence: bool | None, guard: bool | None, python: str | None, yes: bool, dry_run: bool) -> int:
    """Enforce leases for all users. Run it again to upgrade.

    A user can then open only the GPUs leased to them. An upgrade keeps the earlier choices, and running jobs go on.
    """
    from gpurun.cli import completion, manual

    if not dry_run:
        steps.require_root()
    documents = {f"{_SHARE}/man/man1/{name}.1": page() for name, page in manual.PAGES.items()}
    for name in ("gpurun", "gpuctl"):  # Each shell looks for a file by the command's name.
        documents[f"{_SHARE}/bash-completion/completions/{name}"] = completion.SCRIPTS["bash"]()
        documents[f"/etc/fish/completions/{name}.fish"] = completion.SCRIPTS["fish"]()
    documents[f"{_SHARE}/zsh/site-functions/_gpurun"] = completion.zsh_autoloaded()
    return _offer(steps.install(documents, python, fence, guard), yes, dry_run, "installed. To check it: gpuctl doctor")


@click.command()
@_YES
@_DRY_RUN
def uninstall(yes: bool, dry_run: bool) -> int:
    """Undo gpuctl install."""
    steps.require_root()
    return _offer(steps.uninstall(), yes, dry_run, "uninstalled.")


@click.command()
def fence() -> None:
    """Put the fence up again. This runs at boot."""
    steps.raise_fence()


def _offer(plan: steps.Plan, yes: bool, dry_run: bool, done: str) -> int:
    click.echo("This would:" if dry_run else "This will:")
    for step in plan.steps:
        click.echo(f"  {step.text}")
    width = min(shutil.get_terminal_size().columns, 100)
    for warning in plan.warnings:
        click.echo("\n" + textwrap.fill(warning, width, break_on_hyphens=False, break_long_words=False))
    if dry_run:
        return 0
    if not yes:
        if not os.isatty(0):
            raise UsageError("nothing was changed, as there is no terminal to ask on.\nTo go ahead, add --yes.")
        click.echo("\nGo ahead? [y/N] ", nl=False)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            say("nothing was changed.")
            return 1
    plan.carry_out()
    say(done)
    return 0
