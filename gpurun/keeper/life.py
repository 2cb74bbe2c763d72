"""A keeper, from start to finish."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpurun.config import files
from gpurun.errors import Cancelled, GpurunError
from gpurun.host import daemon, processes, system, users
from gpurun.host.processes import Pinned
from gpurun.keeper import books, drafting
from gpurun.keeper.holding import Holding
from gpurun.keeper.machine import Machine
from gpurun.keeper.protocol import Ask, Channel, Refused
from gpurun.keeper.reader import Reader
from gpurun.keeper.sensor import Sensor
from gpurun.keeper.waiting import Done, Waiting
from gpurun.ledger import history, locks
from gpurun.model.ticket import PREEMPTED, Ticket

_ASK_AGAIN_WITHIN = 30.0


def serve(client: Channel, reader: Reader | None) -> None:
    with reporting(client):
        daemon.retitle("gpurun-keeper")
        # The driver is read while the client still parses. But `gpurun --help` must not make the ledger, and own it.
        ask = client.receive(Ask, timeout=0 if os.path.isdir(files.ledger_path()) else None)
        machine = Machine()
        sensor = Sensor(machine, reader)
        if ask is None:
            sensor.fetch(system.now(), shared=False)
        keep(client, ask or client.receive(Ask), machine, sensor)


@contextmanager
def reporting(client: Channel) -> Iterator[None]:
    """A keeper has nobody to tell of a failure but its client."""
    try:
        yield
    except (EOFError, Done):
        pass
    except GpurunError as error:
        client.send(Refused.of(error))
    except Exception as error:
        client.send(
            Refused.of(GpurunError(f"the keeper failed: {error!r}.\nThis is a bug in gpurun. Please report it."))
        )


def keep(client: Channel, ask: Ask, machine: Machine, sensor: Sensor) -> None:
    os.chdir("/")
    daemon.reap_children()
    post = None
    ask, process = _believed(ask, machine)
    while True:
        post = Waiting(machine, sensor, client, ask, process, post).run()
        if parent := post.ticket.parent and machine.entry(post.ticket.parent):
            processes.set_mark(parent.ticket.job.mark)  # So the job around this one lasts as long as we do.
        record = Holding(post, sensor, client, ask, process).run()
        process.close()
        again = _asked_again(client, machine) if record.cause == PREEMPTED and ask.supervised else None
        if again is None:
            post.leave(record)
            if ask.supervised and record.detail:  # It may be about to ask again, for a job that was then cancelled.
                client.send(Refused.of(Cancelled(f"job {record.id}: {record.detail}.")), droppable=True)
            return
        ask, process, ticket = again
        history.append(machine.folder, record._replace(requeued=True))
        with locks.mutex(machine.folder):
            books.settle(machine, record)
            post.restart(ticket._replace(id=record.id, request=post.ticket.request, arrived=post.ticket.arrived))


def _believed(ask: Ask, machine: Machine) -> tuple[Ask, Pinned]:
    """The process is pinned from the start, or a short job's exit status would be gone before we asked."""
    if not machine.folder.enforced:
        return ask, Pinned(ask.pid)
    if not users.is_serving():  # We were forked just before the install. The client will start root's keeper instead.
        raise Done
    from gpurun.keeper import enclosure, vetting

    process = vetting.own_process(ask.pid)
    return vetting.vetted(ask, enclosure.applies(enclosure.standing_fence(machine), ask.pid)), process


def _asked_again(client: Channel, machine: Machine) -> tuple[Ask, Pinned, Ticket] | None:
    with suppress(EOFError, ValueError, GpurunError):
        if ask := client.receive(Ask, timeout=_ASK_AGAIN_WITHIN):
            ask, process = _believed(ask, machine)
            return ask, process, drafting.first_draft(ask, process.start)
    return None
