"""`gpuctl sandbox`."""

import signal

import click

from gpurun.cli.commands import params
from gpurun.cli.common import say
from gpurun.driver.standin import MAX_GPUS
from gpurun.errors import UsageError
from gpurun.sandbox import runner

_SANDBOX_GPUS = 4


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-g", "--gpus", type=params.COUNT, help=f"How many stand-in GPUs. [default: {_SANDBOX_GPUS}]")
@click.option("--from", "report", metavar="FILE", help="Replay the GPUs in a file from doctor --report.")
@click.argument("words", metavar="[-- COMMAND [ARG ...]]", nargs=-1, type=click.UNPROCESSED)
def sandbox(gpus: int | None, report: str | None, words: tuple[str, ...]) -> int:
    """Run a command, or a shell, on stand-in GPUs.

    They have a ledger of their own, and need a C compiler but no GPU or driver.
    """
    if gpus and report is not None:
        raise UsageError("the report says how many GPUs there are, so --gpus cannot go with --from.")
    if (gpus or 0) > MAX_GPUS:
        raise UsageError(f"a sandbox has at most {MAX_GPUS} GPUs.")
    status = runner.run(gpus or _SANDBOX_GPUS, report, words, say)
    if status in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP):  # A shell tells these from an exit status.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
