"""The loop of a reader process, which answers its keeper while starting NVML as seldom as possible.

Readers take turns, so that those that arrive together use one reading. Without persistence mode, starting NVML takes
seconds. So a reader whose start was slow opens a control socket, reads the driver for any other reader that calls, and
stays for as long as other readers are connected."""

import re
import signal
import socket
from contextlib import closing, suppress

from gpurun import log
from gpurun.driver import nodes
from gpurun.driver.query import Driver
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.errors import GpurunError
from gpurun.host import limits, system
from gpurun.host.system import ready
from gpurun.ledger import locks, readings, sockets
from gpurun.ledger.folder import Folder
from gpurun.ledger.sockets import Call, ControlSocket
from gpurun.model.gpu import Reading
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import PartialReading, Read, Refused, Rest

_SLOW_START = 0.5  # Seconds. A reader that took this long to start NVML serves other readers too.
_LINGER = 5.0  # Seconds for which such a reader stays once its keeper and all other readers have left.
_MAX_RESTS = 100  # A reader is replaced now and then, in case NVML leaks a little memory at each start.
_SOCKET_KIND = "reader"
_SOCKET_NAME = rf"({_SOCKET_KIND}\.[0-9.]+)\.sock"


class ReaderLoop:
    """Answers one keeper's requests for readings, and after a slow start those of other readers too."""

    def __init__(self, keeper: Channel) -> None:
        self._keeper = keeper
        self._driver = Driver()
        self._rests = 0
        self._latest: Reading | None = None
        self._control_socket: ControlSocket | None = None
        self._peer_connections: list[socket.socket] = []  # While these are open, the readers behind them stay.

    def run(self) -> None:
        """Serve until nobody needs this reader. An error is sent to the keeper, and ends the loop."""
        with suppress(EOFError):  # The keeper has left.
            request = self._keeper.receive(Read)
            try:
                self._serve(Folder(request.ledger, follow=True, create=False), request)
            except GpurunError as error:
                self._keeper.send(Refused.of(error))
            except (OSError, RuntimeError, MemoryError) as error:
                if (exhausted := limits.explain(error)) is None:
                    raise
                self._keeper.send(Refused.of(exhausted))

    def _serve(self, folder: Folder, request: Read) -> None:
        while True:
            self._answer_keeper(folder, request)
            self._serve_peers_until_keeper_writes(folder, request)
            next_request = self._next_request(request)
            if next_request is None:
                break
            request = next_request
            folder.refresh()
        self._linger(folder, request)

    def _next_request(self, last: Read) -> Read | None:
        """None if the keeper has left, or if this reader can close the driver only by exiting."""
        with suppress(EOFError):
            while isinstance(message := self._keeper.receive(Read, Rest), Rest):
                self._rests += 1
                if self._control_socket or self._rests > _MAX_RESTS or not self._close_driver(last):
                    self._keeper.hang_up()
                    return None
            request: Read = message
            return request
        return None

    def _close_driver(self, last: Read) -> bool:
        while self._peer_connections:
            self._peer_connections.pop().close()
        signal.alarm(int(last.timeout) + 1)
        is_closed = self._driver.close()
        signal.alarm(0)
        return is_closed

    def _answer_keeper(self, folder: Folder, request: Read) -> None:
        """Send the keeper a reading. NVML is started only if no other reader can supply one."""
        if self._driver.start_took is not None and request.only:
            self._read_part(request)
            return
        if self._driver.start_took is not None:
            self._read_driver(folder, request, for_keeper=True)
            return
        with locks.turn_to_read(folder, request.timeout / 2):
            peers = [match[1] for name in folder.names() if (match := re.fullmatch(_SOCKET_NAME, name))]
            self._peer_connections = [connection for peer in peers if (connection := sockets.connect(folder, peer))]
            if self._load_published(folder, request) or any(self._ask_peer(folder, peer, request) for peer in peers):
                self._keeper.send(self._latest)
                return
            self._read_driver(folder, request, for_keeper=True)
            # This happens before our turn ends, so that the next reader finds the socket instead of starting NVML.
            if (self._driver.start_took or 0) >= _SLOW_START and self._latest and not self._latest.has_lost_gpu:
                self._open_control_socket(folder)

    def _load_published(self, folder: Folder, request: Read) -> bool:
        """Load the newest published reading, and return whether what we now have is recent and detailed enough."""
        self._latest = readings.newest(folder, nodes.view(), system.now()) or self._latest
        if self._latest is None or self._latest.begun < request.not_before:
            return False
        return self._latest.detailed or not request.detailed

    def _ask_peer(self, folder: Folder, peer: str, request: Read) -> bool:
        """Ask another reader to publish a new reading, and return whether we then have one that will do."""
        if connection := sockets.connect(folder, peer):
            with closing(connection):
                if sockets.send(connection, b'{"detailed":%d}\n' % request.detailed):
                    ready([connection.fileno()], request.timeout / 10)
        return self._load_published(folder, request)

    def _read_driver(self, folder: Folder, request: Read, *, for_keeper: bool) -> None:
        """Make a new reading, and publish it."""
        signal.alarm(int(request.timeout * MAX_ANSWER_FACTOR) + 1)  # In case our keeper is not there to kill us.
        self._latest = self._driver.read(request.timeout, self._latest, request.detailed)
        if for_keeper:  # Answer first, as a launch is waiting. Once answered, the keeper does not kill us.
            self._keeper.send(self._latest)
        readings.publish(folder, self._latest)
        signal.alarm(0)
        if self._latest.has_lost_gpu:  # Only a new start of NVML can find it again, so others must not rely on us.
            self._close_control_socket()

    def _read_part(self, request: Read) -> None:
        signal.alarm(int(request.timeout) + 1)
        begun = system.now()
        self._keeper.send(PartialReading(begun, self._driver.read_only(request.only, request.timeout / 4)))
        signal.alarm(0)

    def _serve_peers_until_keeper_writes(self, folder: Folder, request: Read) -> None:
        keeper_fd = self._keeper.fileno()
        while self._control_socket:
            if keeper_fd in ready([keeper_fd, *self._control_socket.fds()], None):
                return
            self._answer_peers(self._control_socket.calls(), folder, request)

    def _linger(self, folder: Folder, request: Read) -> None:
        """After the keeper has left, serve other readers until none has been connected for a while."""
        while self._control_socket:
            timeout = None if self._control_socket.is_watched else _LINGER
            if not ready(self._control_socket.fds(), timeout):
                break
            self._answer_peers(self._control_socket.calls(), folder, request)
        self._close_control_socket()

    def _answer_peers(self, calls: list[Call], folder: Folder, request: Read) -> None:
        """Publish one reading for all of these calls, and then close their connections, which tells them so."""
        if not calls:
            return
        detailed = any(call.fields.get("detailed") for call in calls)
        self._read_driver(folder, request._replace(detailed=detailed), for_keeper=False)
        for call in calls:
            call.answer(b"")

    def _open_control_socket(self, folder: Folder) -> None:
        if not folder.exists:
            return
        with log.on_failure("cannot offer this reader to other keepers", GpurunError):
            self._control_socket = ControlSocket(folder, folder.own_name(_SOCKET_KIND))

    def _close_control_socket(self) -> None:
        if self._control_socket:
            self._control_socket.close()
        self._control_socket = None
