"""Inside a reader: answering its keeper, while starting NVML as seldom as can be.

Readers take turns, so that those who arrive together use one reading. Without persistence mode a start takes seconds,
so a reader that has paid for one opens a control_socket, reads for whoever knocks, and stays for as long as others are about.
"""

import signal
import socket
from contextlib import closing, suppress

from gpurun.driver import nodes
from gpurun.driver.query import Driver
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.errors import GpurunError
from gpurun.host import processes, system
from gpurun.host.system import ready
from gpurun.ledger import locks, readings, sockets
from gpurun.ledger.folder import Folder
from gpurun.ledger.sockets import ControlSocket
from gpurun.model.gpu import Reading
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Read, Refused

_SLOW_START = 0.5
_STAY = 5.0
_SOCKET_KIND = "reader"


class Readings:
    def __init__(self, keeper: Channel) -> None:
        self._keeper = keeper
        self._driver = Driver()
        self._latest: Reading | None = None
        self._control_socket: ControlSocket | None = None
        self._keeping_warm: list[socket.socket] = []

    def run(self) -> None:
        with suppress(EOFError):
            read = self._keeper.receive(Read)
            try:
                folder = Folder(read.ledger, follow=True)
                while True:
                    self._answer(folder, read)
                    while self._control_socket and self._keeper.fileno() not in ready(
                        [self._keeper.fileno(), *self._control_socket.fds()], None
                    ):
                        self._oblige(folder, read)
                    try:
                        read = self._keeper.receive(Read)
                    except EOFError:
                        return self._stay(folder, read)
                    folder.refresh()
            except GpurunError as error:
                self._keeper.send(Refused.of(error))

    def _answer(self, folder: Folder, read: Read) -> None:
        if self._driver.start_took is not None:
            self._read(folder, read, answer=True)
            return
        with locks.turn_to_read(folder, read.timeout / 2):
            warm = [name.removesuffix(".sock") for name in folder.names() if name.startswith(f"{_SOCKET_KIND}.")]
            self._keeping_warm = [line for name in warm if (line := sockets.connect(folder, name))]
            if self._is_published(folder, read) or any(self._knock(folder, name, read) for name in warm):
                self._keeper.send(self._latest)
                return
            self._read(folder, read, answer=True)
            if (self._driver.start_took or 0) >= _SLOW_START and self._latest and not self._latest.has_lost_gpu:
                processes.set_mark(processes.NO_LEASE)  # We may outlive a job that our keeper is nested in.
                with suppress(GpurunError):
                    self._control_socket = ControlSocket(folder, folder.own_name(_SOCKET_KIND))

    def _is_published(self, folder: Folder, read: Read) -> bool:
        found = self._latest = readings.newest(folder, nodes.view(), system.now()) or self._latest
        return found is not None and found.begun >= read.not_before and found.detailed >= read.detailed

    def _knock(self, folder: Folder, name: str, read: Read) -> bool:
        if line := sockets.connect(folder, name):
            with closing(line), suppress(OSError):
                line.send(b'{"detailed":%d}\n' % read.detailed, socket.MSG_NOSIGNAL)
                ready([line.fileno()], read.timeout / 10)
        return self._is_published(folder, read)

    def _read(self, folder: Folder, read: Read, *, answer: bool) -> None:
        signal.alarm(int(read.timeout * MAX_ANSWER_FACTOR) + 1)  # In case our keeper is not there to kill us.
        self._latest = self._driver.read(read.timeout, self._latest, read.detailed)
        if answer:  # First, as a launch waits for it. Our keeper lets us finish before it dismisses us.
            self._keeper.send(self._latest)
        readings.publish(folder, self._latest)
        signal.alarm(0)
        if self._latest.has_lost_gpu:  # Only a new start of NVML can find it again.
            self._shut()

    def _oblige(self, folder: Folder, read: Read) -> None:
        if calls := self._control_socket.calls() if self._control_socket else []:
            self._read(folder, read._replace(detailed=any(call.fields.get("detailed") for call in calls)), answer=False)
        for call in calls:
            call.answer(b"")

    def _stay(self, folder: Folder, read: Read) -> None:
        while self._control_socket and ready(
            self._control_socket.fds(), None if self._control_socket.is_watched else _STAY
        ):
            self._oblige(folder, read)
        self._shut()

    def _shut(self) -> None:
        if self._control_socket:
            self._control_socket.close()
        self._control_socket = None
