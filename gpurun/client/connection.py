"""The client's side of one request. A keeper that dies is replaced, and the request keeps its place."""

from gpurun import log
from gpurun.client.start import require_keeper_support, send_request
from gpurun.errors import GpurunError
from gpurun.host import limits, system
from gpurun.host.system import ready
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Ending, Granted, LeaseRequest, Notice, Queued, Refused, Unshared

_MAX_DEATHS = 8  # After this many keepers in a row have died without a message, the client slows down or gives up.
_RESTART_DELAY = 2.0
_KINDS = (Queued, Granted, Refused, Ending, Notice, Unshared)
KeeperMessage = Queued | Granted | Refused | Ending | Notice


class KeeperConnection:
    """A connection to the keeper of one request, which asks another keeper if that one dies."""

    keeper: Channel

    def __init__(self, asked: LeaseRequest, stderr: int = 2) -> None:
        self.asked = asked
        self._stderr = stderr
        self._deaths = 0  # Since the last message.
        self._has_ticket = False
        self.is_granted = False
        self._restart_at: float | None = None  # Set while there is no keeper.
        require_keeper_support(asked)
        while True:
            try:
                self.keeper = send_request(asked, stderr, direct=False)
                return
            except EOFError:
                self._count_death()

    def ask_again(self, asked: LeaseRequest) -> None:
        """Queue a preempted job again, with a new process."""
        self.asked, self.is_granted = asked, False
        self.keeper.send(asked)

    def fds(self) -> list[int]:
        """The descriptors to wait on. While there is no keeper there are none, and `receive` must be polled."""
        return [self.keeper.fileno()] if self._restart_at is None else []

    def receive(self, timeout: float | None = None, *, restart: bool = True) -> KeeperMessage | None:
        """The keeper's next message, or None if there is none yet. A dead keeper is replaced only if `restart`."""
        if self._restart_at is not None:
            ready([], min(self._restart_at - system.now(), _RESTART_DELAY if timeout is None else timeout))
            if restart and system.now() >= self._restart_at:
                self.reconnect()
            return None
        try:
            message: KeeperMessage | Unshared | None = self.keeper.receive(*_KINDS, timeout=timeout)
        except EOFError:
            self._restart_at = system.now() + self._count_death()
            return self.receive(0, restart=restart)
        if isinstance(message, Unshared):
            self.reconnect(direct=True)
            return self.receive(timeout, restart=restart)
        if isinstance(message, Refused) and self._has_ticket and self._deaths and message.error().transient:
            # The keeper that died would have waited for the fault to pass, so its replacement must not end the job.
            log.debug(f"a new keeper cannot take over yet: {message.message}")
            self._restart_at = system.now() + _RESTART_DELAY
            return None
        if message is not None and not isinstance(message, Notice):
            self._deaths = 0
            self._has_ticket = True
            self.is_granted = self.is_granted or isinstance(message, Granted)
        return message

    def reconnect(self, *, direct: bool = False, with_notices: bool = True) -> bool:
        """Ask another keeper to take over, and return whether one could be reached. See `send_request` for `direct`."""
        log.debug(f"replacing the keeper of process {self.asked.pid}")
        try:
            asked = self.asked._replace(resumed=True, granted=self.is_granted)
            keeper = send_request(asked, self._stderr if with_notices else None, direct=direct)
        except (EOFError, OSError, GpurunError) as error:
            log.warning("cannot start a new keeper yet", error)
            self._restart_at = system.now() + _RESTART_DELAY
            return False
        self.keeper.close()
        self.keeper, self._restart_at = keeper, None
        return True

    def _count_death(self) -> float:
        """Count a keeper's death, and return how long to wait before asking another."""
        self._deaths += 1
        if self._deaths <= _MAX_DEATHS:
            return 0
        if not self._has_ticket:
            raise limits.low_memory() or GpurunError(
                f"the keeper dies as soon as it starts.\nIs the machine out of memory? {log.HINT}"
            ) from None
        return _RESTART_DELAY
