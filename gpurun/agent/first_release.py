"""A keeper for a Python program that imported gpurun 0.1.0 before an upgrade in place."""

from gpurun.agent import start
from gpurun.agent.local_keeper import LocalKeeper
from gpurun.host import daemon
from gpurun.host.loop import Loop
from gpurun.keeper.clients import ConnectedClient
from gpurun.protocol import context
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import LeaseRequest


def spawned() -> None:
    """Serve the one request that comes on stdin, in a child."""
    daemon.fork(_serve)


def _serve() -> None:
    channel, stderr = Channel(daemon.above_stdio(0)), daemon.above_stdio(2)
    start.detach([channel.fileno(), stderr], context.variables(context.own()), "gpurun-agent")
    daemon.reap_children()
    loop = Loop()
    keeper = LocalKeeper(loop, None, resident=False)
    ConnectedClient(loop, keeper, channel, stderr, channel.receive_request(LeaseRequest))
    loop.run_until(lambda: keeper.is_idle)
