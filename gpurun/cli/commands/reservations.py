"""Commands that keep GPUs from the queue."""

import time

import click

from gpurun import units
from gpurun.agent import options
from gpurun.cli.commands import params
from gpurun.cli.common import Parsed, say
from gpurun.client.mode import open_queue
from gpurun.control import reserving
from gpurun.errors import BadValue, UsageError
from gpurun.state import explain

_GPUS = click.argument("gpus", metavar="LIST|all", type=params.GPU_LIST)


def _future(text: str) -> float:
    if (when := units.parse_when(text, time.time())) < time.time() - 60:
        raise BadValue("is in the past", "14:00")
    return when


@click.command()
@click.option("-g", "--gpus", metavar="N|all", help="How many GPUs. [default: 1]")
@click.option("-t", "--time", "length", type=params.DURATION, required=True, help="For how long.")
@click.option("--devices", type=params.GPU_LIST, help="Exactly these GPUs.")
@click.option("--pool", type=params.TEXT, metavar="NAME", help="Choose only in this pool.")
@click.option("--gpu-model", "model", type=params.TEXT, help="Choose only GPUs whose name has TEXT.")
@click.option("-n", "--name", type=params.TEXT, default="", help="A label for listings.")
@click.option("--at", type=Parsed("when", _future), help="Begin then: 14:00, 2030-01-31T14:00. For administrators.")
@click.option("--for", "holder", type=params.TEXT, metavar="USER|@GROUP", help="For others. For administrators.")
def reserve(
    gpus: str | None,
    length: float,
    devices: tuple[str, ...] | None,
    pool: str | None,
    model: str | None,
    name: str,
    at: float | None,
    holder: str | None,
) -> None:
    """Hold GPUs with no command, and print the reservation's id.

    The holder's gpurun calls draw on them. Others can use them only for jobs that will be over before it begins.
    """
    from gpurun.cli.views.parts import moment

    count = Parsed("n", options.gpu_count).convert(gpus, None, None) if gpus else None if devices else 1
    request = reserving.request_for(count, length, devices or (), pool, model, name)
    held, warnings = open_queue().reserve(request, at, holder)
    period = f"from {moment(held.start)} until {moment(held.end)}" if at else f"until {moment(held.end)}"
    say(
        f"GPU {','.join(held.labels)} reserved for {explain.holder_of(held)} {period}. "
        f"To end it: gpuctl release {held.id}"
    )
    for warning in warnings:
        say(f"warning: {warning}")
    click.echo(held.id)


@click.command()
@click.argument("numbers", metavar="[ID]...", type=params.JOB, nargs=-1)
def release(numbers: tuple[int, ...]) -> None:
    """End reservations: by default, all that you hold for yourself."""
    queue = open_queue()
    numbers = numbers or tuple(held.id for held in reserving.own_reservations(queue.machine))
    if not numbers:
        raise UsageError("you hold no reservation.\nTo see all of them: gpuctl status")
    queue.release(numbers)
    say(f"reservation {', '.join(map(str, numbers))} released.")


@click.command()
@_GPUS
@click.option("--reason", type=params.TEXT, default="", help="Shown to everyone who wonders.")
def drain(gpus: tuple[str, ...], reason: str) -> None:
    """Take GPUs out of service, across reboots. Running jobs go on."""
    labels = ",".join(open_queue().set_drained(gpus, True, reason))
    say(f"GPU {labels} drained: running jobs go on, and no new ones start. To undo: gpuctl resume {labels}")


@click.command()
@_GPUS
def resume(gpus: tuple[str, ...]) -> None:
    """Put drained GPUs back in service."""
    say(f"GPU {','.join(open_queue().set_drained(gpus, False))} back in service.")
