"""Commands that reserve GPUs, or take them out of service."""

import time
from typing import Any

import click

from gpurun import units
from gpurun.agent import options
from gpurun.cli.commands import params
from gpurun.cli.common import Parsed, say
from gpurun.client.mode import open_queue
from gpurun.control import reserving
from gpurun.errors import BadValue
from gpurun.ledger import recurrence
from gpurun.model.request import ReservationOptions
from gpurun.model.ticket import Reservation
from gpurun.state import explain

_EXAMPLES = "'Tue 14:00'", "2030-06-30"
_GPUS = click.argument("gpus", metavar="LIST|all", type=params.GPU_LIST)


def _parse_future_time(text: str) -> float:
    try:
        when = units.parse_when(text, time.time())
    except BadValue as bad:
        raise BadValue(bad.problem, *_EXAMPLES) from None
    if when < time.time() - 60:
        raise BadValue("is in the past", *_EXAMPLES)
    return when


@click.command()
@click.option("-g", "--gpus", metavar="N|all", help="How many GPUs to reserve. [default: 1]")
@click.option(
    "-t", "--time", "length", type=params.DURATION, required=True, help="How long to reserve them, such as 3h."
)
@click.option("--devices", type=params.GPU_LIST, help="Reserve exactly these GPUs, such as 0,1.")
@click.option("--pool", type=params.TEXT, metavar="NAME", help="Choose only GPUs in this pool.")
@click.option("--gpu-model", "model", type=params.TEXT, help="Choose only GPUs whose model name contains TEXT.")
@click.option("-n", "--name", type=params.TEXT, default="", help="A name for the reservation, shown in the status.")
@click.option(
    "--at",
    type=Parsed("when", _parse_future_time),
    help="Begin at a later time: 14:00, 'Tue 14:00' or 2030-01-31T14:00. For administrators only.",
)
@click.option(
    "--for",
    "holder",
    type=params.TEXT,
    metavar="USER|@GROUP",
    help="Reserve for another user or for a group. For administrators only.",
)
@click.option("--every", type=params.DURATION, help="Repeat it with this period, such as 1w. For administrators only.")
@click.option("--until", type=Parsed("when", _parse_future_time), help="With --every, begin only before this time.")
@click.option(
    "--end-jobs",
    "ends_jobs",
    is_flag=True,
    help="Let other users' jobs without -t start until it begins, and end all their jobs on its GPUs then. "
    "For administrators only.",
)
@params.reason
def reserve(
    gpus: str | None,
    length: float,
    devices: tuple[str, ...] | None,
    pool: str | None,
    model: str | None,
    name: str,
    **others: Any,
) -> None:
    """Set GPUs aside for a period of time.

    This prints the reservation's id. The gpurun calls of the user or group that it is for use the reserved GPUs first.
    Other users can start a job on them only if it is preemptible, or if its time limit ends before the reservation
    begins. Without --end-jobs, a reservation never ends a running job.
    """
    if gpus:
        count = Parsed("n", options.gpu_count).convert(gpus, None, None)
    elif devices:
        count = None
    else:
        count = 1
    request = reserving.request_for(count, length, devices or (), pool, model, name)
    wanted = ReservationOptions(**others)
    reservation, warnings = open_queue().reserve(request, wanted)
    period = _period(reservation, is_later=wanted.at is not None)
    say(
        f"GPU {','.join(reservation.labels)} reserved for {explain.holder_of(reservation)} {period}. "
        f"To end it: gpuctl release {reservation.id}"
    )
    for warning in warnings:
        say(f"warning: {warning}")
    click.echo(reservation.id)


def _period(reservation: Reservation, *, is_later: bool) -> str:
    from gpurun.cli.views.parts import local_time

    text = f"until {local_time(reservation.end)}"
    if is_later:
        text = f"from {local_time(reservation.start)} {text}"
    if reservation.every is not None and reservation.occurrences != 1:
        text += f", and again every {units.format_duration(reservation.every)}"
        if reservation.occurrences:
            text += f", last on {local_time(recurrence.occurrence(reservation, reservation.occurrences - 1).start)}"
    return text


@click.command()
@_GPUS
@click.option(
    "--reason", type=params.TEXT, default="", help="Why the GPUs are out of service. All users see this in the status."
)
@click.option("--wait", is_flag=True, help="Return only when no job or other work is left on them.")
def drain(gpus: tuple[str, ...], reason: str, wait: bool) -> None:
    """Take GPUs out of service, for example before a repair.

    LIST names the GPUs, such as 2 or 0,1. Running jobs continue, and no new job starts on them. They stay drained,
    even after a reboot, until gpuctl resume. For administrators only. To test a drained GPU: gpurun --drained COMMAND
    """
    queue = open_queue()
    labels = queue.set_drained(gpus, True, reason)
    listed = ",".join(labels)
    say(f"GPU {listed} drained: running jobs go on, and no new ones start. To undo: gpuctl resume {listed}")
    if wait:
        from gpurun.report import occupants

        occupants.wait_until_empty(queue.machine, labels, say)
        say(f"nothing is left on GPU {listed}.")


@click.command()
@_GPUS
@params.reason
def resume(gpus: tuple[str, ...], reason: str) -> None:
    """Put drained GPUs back in service.

    LIST names the GPUs, such as 2 or 0,1. For administrators only. To resume a suspended job, use gpuctl release.
    """
    queue = open_queue()
    for ticket in queue.machine.scan().live.values():
        if ticket.is_suspended and str(ticket.id) in gpus:
            say(f"this command is for drained GPUs. To resume job {ticket.id}: gpuctl release {ticket.id}")
    say(f"GPU {','.join(queue.set_drained(gpus, False, reason))} back in service.")
