"""`gpuctl sandbox`."""

import signal

import click

from gpurun.cli.commands import params
from gpurun.cli.common import say
from gpurun.driver.standin import MAX_GPUS
from gpurun.errors import UsageError
from gpurun.sandbox import runner

_DEFAULT_GPUS = 4


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-g", "--gpus", type=params.COUNT, help=f"The number of stand-in GPUs. [default: {_DEFAULT_GPUS}]")
@click.option("--from", "report", metavar="FILE", help="Imitate the GPUs in a file from gpuctl doctor --report.")
@click.argument("command", metavar="[-- COMMAND [ARG ...]]", nargs=-1, type=click.UNPROCESSED)
def sandbox(gpus: int | None, report: str | None, command: tuple[str, ...]) -> int:
    """Run a command, or a shell, on stand-in GPUs.

    Use it to try gpurun. Stand-in GPUs compute nothing, and have a queue of their own. They need a C compiler, but no
    real GPU or driver.
    """
    if gpus and report is not None:
        raise UsageError("the report says how many GPUs there are, so --gpus cannot go with --from.")
    if gpus and gpus > MAX_GPUS:
        raise UsageError(f"a sandbox has at most {MAX_GPUS} GPUs.")
    status = runner.run(gpus or _DEFAULT_GPUS, report, command, say)
    if status in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP):
        # Die of the same signal as the command, because a shell treats that differently from an exit status.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
