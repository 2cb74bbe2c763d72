"""The interface of a keeper, as the agent sees it. `local_keeper` and `root_keeper` implement it."""

from typing import Protocol

from gpurun.keeper.clients import Receiver


class AgentKeeper(Receiver, Protocol):
    """Takes the requests of an agent's clients."""

    @property
    def is_idle(self) -> bool: ...

    @property
    def job_count(self) -> int: ...

    def expect_request(self, arrived: float) -> None:
        """A client has connected. Begin what its request will probably need."""
