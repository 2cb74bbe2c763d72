"""A keeper, from start to finish."""

import os
from contextlib import suppress

from gpurun.errors import Cancelled, GpurunError
from gpurun.host import daemon, processes
from gpurun.host.processes import Pinned
from gpurun.keeper import books, drafting
from gpurun.keeper.holding import Holding
from gpurun.keeper.machine import Machine
from gpurun.keeper.post import Post
from gpurun.keeper.protocol import Ask, Channel, Refused
from gpurun.keeper.reader import Reader
from gpurun.keeper.sensor import Sensor
from gpurun.keeper.waiting import Done, Waiting
from gpurun.ledger import history, locks
from gpurun.model.ticket import PREEMPTED, Record


def serve(client: Channel, reader: Reader | None) -> None:
    try:
        daemon.retitle("gpurun-keeper")
        ask = client.receive(Ask)
        machine = Machine()
        os.chdir("/")
        _keep(client, ask, machine, Sensor(machine, reader))
    except (EOFError, Done):
        pass
    except GpurunError as error:
        client.send(Refused.of(error))
    except Exception as error:
        client.send(
            Refused.of(GpurunError(f"the keeper failed: {error!r}.\nThis is a bug in gpurun. Please report it."))
        )


def _keep(client: Channel, ask: Ask, machine: Machine, sensor: Sensor) -> None:
    post = None
    while True:
        process = Pinned(ask.pid)  # From the start, or a short job's exit status would be gone before we asked.
        post = Waiting(machine, sensor, client, ask, process, post).run()
        if parent := post.ticket.parent and machine.tickets.entry(post.ticket.parent):
            processes.set_mark(parent.ticket.job.mark)  # So the job around this one lasts as long as we do.
        record = Holding(post, sensor, client, ask, process).run()
        process.close()
        again = _asked_again(client) if record.cause == PREEMPTED and ask.supervised else None
        if again is None:
            post.leave(record)
            if ask.supervised and record.detail:  # It may be about to ask again, for a job that was then cancelled.
                client.send(Refused.of(Cancelled(f"job {record.id}: {record.detail}.")), droppable=True)
            return
        ask = again
        _requeue(post, record, ask)


def _asked_again(client: Channel) -> Ask | None:
    with suppress(EOFError, ValueError):
        ask: Ask | None = client.receive(Ask, timeout=30)
        return ask
    return None


def _requeue(post: Post, record: Record, ask: Ask) -> None:
    ticket = drafting.first_draft(ask)._replace(id=record.id, request=post.ticket.request)
    history.append(post.machine.folder, record._replace(requeued=True))
    with locks.mutex(post.machine.folder):
        books.settle(post.machine, record)
        post.restart(ticket)
