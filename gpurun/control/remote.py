"""Giving a command to another process's keeper."""

from gpurun.client.root_queue import Visitor
from gpurun.errors import GpurunError
from gpurun.host import users
from gpurun.ledger import sockets
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import CANCEL, Command, Refused, Reply
from gpurun.protocol.root_calls import Cancel, Extend
from gpurun.state.machine import Machine


def command(machine: Machine, number: int, order: Command, timeout: float) -> str | None:
    """The keeper's reply, or None if there is no keeper. Raises its refusal."""
    if isinstance(machine, Visitor):
        return str(machine.ask(Cancel(number) if order.verb == CANCEL else Extend(number, order.seconds)).text)
    for _ in range(3):  # A keeper whose ticket changes hangs up on those who have not spoken yet.
        line = sockets.connect(machine.folder, number)
        if line is None:
            return None
        channel = Channel(line.detach())
        try:
            channel.send(order._replace(by=users.caller()))
            reply: Reply | Refused | None = channel.receive(Reply, Refused, timeout=timeout)
        except EOFError:
            continue
        finally:
            channel.close()
        if reply is None:
            raise GpurunError(
                f"the keeper of job {number} does not answer.\nIf it is stopped, it will act once resumed."
            )
        if isinstance(reply, Refused):
            raise reply.error()
        return reply.text
    return None
