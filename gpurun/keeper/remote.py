"""Giving a command to another process's keeper."""

from gpurun.errors import GpurunError
from gpurun.keeper.protocol import Channel, Command, Refused, Reply
from gpurun.ledger import doors
from gpurun.ledger.folder import Folder


def command(folder: Folder, number: int, order: Command, timeout: float) -> str | None:
    """The keeper's reply, or None if there is no keeper. Raises its refusal."""
    for _ in range(3):  # A keeper whose ticket changes hangs up on those who have not spoken yet.
        line = doors.connect(folder, number)
        if line is None:
            return None
        channel = Channel(line.detach())
        try:
            channel.send(order)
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
