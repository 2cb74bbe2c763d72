"""The start of a keeper in cooperative mode. Root's starts in `enforced.server`."""

import os

from gpurun.config import files
from gpurun.driver.reader import Reader
from gpurun.host import daemon, system, users
from gpurun.keeper import lifecycle
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.machine import Machine
from gpurun.state.marks import MarkConfinement
from gpurun.state.poller import GpuPoller


def serve(client: Channel, reader: Reader | None) -> None:
    """Serve the one request that the client will send."""
    with lifecycle.reporting_errors(client):
        daemon.set_title("gpurun-keeper")
        ledger = files.ledger_path()
        # Read the driver while the client still parses its options. But if there is no ledger, wait for the request:
        # `gpurun --help` must not create the ledger, and so make its user the administrator.
        asked = client.receive_request(LeaseRequest, timeout=0 if os.path.isdir(ledger) else None)
        machine = Machine(ledger, users.current(), MarkConfinement(), other_ledger=files.other_ledger_path(ledger))
        poller = GpuPoller(machine, reader)
        if asked is None:
            poller.fetch(system.now(), shared=False)
            asked = client.receive_request(LeaseRequest)
        lifecycle.keep(client, asked, machine, poller)
