"""A keeper, from its client's request until the job has ended."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpurun import log
from gpurun.errors import Cancelled, GpurunError
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import transitions
from gpurun.keeper.holding import Holding
from gpurun.keeper.registration import Registration
from gpurun.keeper.waiting import Done, Waiting
from gpurun.ledger import history, locks
from gpurun.model.ticket import PREEMPTED, Record, Ticket
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest, Refused
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_REQUEUE_WITHIN = 30.0


@contextmanager
def reporting_errors(client: Channel) -> Iterator[None]:
    """Send any error in the block to the client, and log one that was not expected."""
    try:
        yield
    except (EOFError, Done):
        pass
    except GpurunError as error:
        log.debug(f"refused the request: {error}")
        client.send(Refused.of(error))
    except Exception as error:
        log.error("the keeper failed", error)
        message = f"the keeper failed: {error!r}.\nThis is a bug in gpurun. Please report it. {log.HINT}"
        client.send(Refused.of(GpurunError(message)))


def keep(client: Channel, asked: LeaseRequest, machine: Machine, poller: GpuPoller) -> None:
    """Queue for a lease, hold it until the job ends, and record the job. A preempted job may queue again."""
    os.chdir("/")
    daemon.reap_children()
    if asked.debug:
        log.enable_debugging()
    log.debug(f"request for pid {asked.pid}: {asked.request}")
    # The process is opened at the start, or a short job's exit status would be gone before we asked for it.
    asked, process = machine.confinement.accept(machine, asked)
    registration = None
    while True:
        waiting = Waiting(machine, poller, client, asked, process, registration)
        try:
            registration = waiting.run()
            record = _hold(registration, poller, client, asked, process)
            again = _next_request(client, machine) if record.cause == PREEMPTED and asked.supervised else None
            if again is None:
                _finish(registration, record, client, asked)
                return
            asked, process, ticket = again
            _requeue(registration, record, ticket)
        except Done:
            raise
        except Exception as error:
            if waiting.registration:
                if isinstance(error, GpurunError):  # `reporting_errors` logs every other kind.
                    log.error("the keeper cannot go on", error)
                waiting.registration.note_failure()
            raise


def _hold(
    registration: Registration, poller: GpuPoller, client: Channel, asked: LeaseRequest, process: ProcessHandle
) -> Record:
    ticket = registration.ticket
    log.debug(f"job {ticket.id} was granted GPUs {list(ticket.labels)}")
    if ticket.parent:
        with log.on_failure(f"cannot read the ticket of job {ticket.parent}", GpurunError):
            if parent := registration.machine.entry(ticket.parent):
                processes.set_mark(parent.ticket.job.mark)  # The outer job then lasts as long as this keeper.
    record = Holding(registration, poller, client, asked, process).run()
    process.close()
    log.debug(f"job {record.id} has ended: {explain.outcome(record)}")
    return record


def _finish(registration: Registration, record: Record, client: Channel, asked: LeaseRequest) -> None:
    registration.leave(record)
    if asked.supervised and record.detail:  # The supervisor may be about to requeue a job that was then cancelled.
        client.send(Refused.of(Cancelled(f"job {record.id}: {record.detail}.")), droppable=True)


def _next_request(client: Channel, machine: Machine) -> tuple[LeaseRequest, ProcessHandle, Ticket] | None:
    """The request with which a supervisor queues its preempted job again, with the new process and its ticket."""
    try:
        asked = client.receive_request(LeaseRequest, timeout=_REQUEUE_WITHIN)
        if asked is None:
            return None
        asked, process = machine.confinement.accept(machine, asked)
        return asked, process, transitions.new_ticket(machine, asked, process.start)
    except EOFError:
        return None
    except (ValueError, GpurunError) as error:
        log.warning("a preempted job cannot be queued again", error)
        return None


def _requeue(registration: Registration, record: Record, ticket: Ticket) -> None:
    """Record the preempted run, and queue again with the same id and time of arrival."""
    machine, old = registration.machine, registration.ticket
    history.append(machine.folder, record._replace(requeued=True))
    with locks.mutex(machine.folder) as mutex:
        accounting.charge_job(mutex, machine, record)
        registration.restart(mutex, ticket._replace(id=record.id, request=old.request, arrived=old.arrived))
