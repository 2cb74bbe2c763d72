"""A keeper, from start to finish."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpurun.config import files
from gpurun.driver.reader import Reader
from gpurun.errors import Cancelled, GpurunError
from gpurun.host import daemon, processes, system, users
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import transitions
from gpurun.keeper.holding import Holding
from gpurun.keeper.waiting import Done, Waiting
from gpurun.ledger import history, locks
from gpurun.model.ticket import PREEMPTED, Ticket
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest, Refused
from gpurun.state import accounting
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_ASK_AGAIN_WITHIN = 30.0


def serve(client: Channel, reader: Reader | None) -> None:
    with reporting(client):
        daemon.set_title("gpurun-keeper")
        # The driver is read while the client still parses. But `gpurun --help` must not make the ledger, and own it.
        ask = client.receive(LeaseRequest, timeout=0 if os.path.isdir(files.ledger_path()) else None)
        machine = Machine()
        poller = GpuPoller(machine, reader)
        if ask is None:
            poller.fetch(system.now(), shared=False)
        keep(client, ask or client.receive(LeaseRequest), machine, poller)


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


def keep(client: Channel, ask: LeaseRequest, machine: Machine, poller: GpuPoller) -> None:
    os.chdir("/")
    daemon.reap_children()
    registration = None
    ask, process = _believed(ask, machine)
    while True:
        registration = Waiting(machine, poller, client, ask, process, registration).run()
        if parent := registration.ticket.parent and machine.entry(registration.ticket.parent):
            processes.set_mark(parent.ticket.job.mark)  # So the job around this one lasts as long as we do.
        record = Holding(registration, poller, client, ask, process).run()
        process.close()
        again = _asked_again(client, machine) if record.cause == PREEMPTED and ask.supervised else None
        if again is None:
            registration.leave(record)
            if ask.supervised and record.detail:  # It may be about to ask again, for a job that was then cancelled.
                client.send(Refused.of(Cancelled(f"job {record.id}: {record.detail}.")), droppable=True)
            return
        ask, process, ticket = again
        history.append(machine.folder, record._replace(requeued=True))
        with locks.mutex(machine.folder):
            accounting.charge_job(machine, record)
            registration.restart(
                ticket._replace(id=record.id, request=registration.ticket.request, arrived=registration.ticket.arrived)
            )


def _believed(ask: LeaseRequest, machine: Machine) -> tuple[LeaseRequest, ProcessHandle]:
    """The process is pinned from the start, or a short job's exit status would be gone before we asked."""
    if not machine.folder.root_only:
        return ask, ProcessHandle(ask.pid)
    if not users.is_serving():  # We were forked just before the install. The client will start root's keeper instead.
        raise Done
    from gpurun.enforced import job_cgroups, validation

    process = validation.own_process(ask.pid)
    return validation.vetted(ask, job_cgroups.applies(job_cgroups.standing_fence(machine), ask.pid)), process


def _asked_again(client: Channel, machine: Machine) -> tuple[LeaseRequest, ProcessHandle, Ticket] | None:
    with suppress(EOFError, ValueError, GpurunError):
        if ask := client.receive(LeaseRequest, timeout=_ASK_AGAIN_WITHIN):
            ask, process = _believed(ask, machine)
            return ask, process, transitions.new_ticket(ask, process.start)
    return None
