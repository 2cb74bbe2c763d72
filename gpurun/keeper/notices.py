"""Messages to a job's user, on the job's stderr."""

from gpurun import log
from gpurun.keeper.clients import Client


class Notices:
    """Sends one job's messages, and remembers which advice it has given."""

    def __init__(self, client: Client, quiet: bool) -> None:
        self.client = client
        self.quiet = quiet
        self._advised: set[str] = set()

    def advise(self, topic: str, text: str) -> None:
        """Say something once for each topic, unless the job was started with -q."""
        if not self.quiet:
            self.warn_once(topic, text)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._advised:
            self._advised.add(topic)
            self.say(text)

    def forget(self, topic: str) -> None:
        self._advised.discard(topic)

    def say(self, text: str) -> None:
        """The message is dropped if stderr is closed or full."""
        log.debug(text)
        self.client.notify(text)
