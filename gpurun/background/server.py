"""The dispatcher's process: accepting clients, and exiting when it has had nothing to do for a while."""

import gc
import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import gpurun.client.root_queue  # noqa: F401  This may be needed after an upgrade has moved it.
from gpurun import log, paths
from gpurun.agent import root_connection
from gpurun.agent.server import import_the_rest
from gpurun.background import publishing, recovery, submit
from gpurun.background.dispatcher import Dispatcher
from gpurun.background.intake import Intake
from gpurun.background.submitter import AwaitingTickets, Submitter
from gpurun.config import files
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.ledger.sockets import peer_of
from gpurun.protocol import context, wire, words
from gpurun.protocol.channel import Channel
from gpurun.protocol.submission import Submission
from gpurun.spool import database, location, payloads, queries
from gpurun.text import printable

IDLE_EXIT = 10.0
_CHECK_INTERVAL = 1.0
_TIDY_INTERVAL = 3600.0


class Server:
    """Serves the clients of one context."""

    def __init__(self, own_context: bytes, listener: socket.socket | None) -> None:
        self._context = own_context
        self._listener = listener
        self._loop = Loop()
        self._clients: set[Channel] = set()
        self._notices: list[str] = []  # For the first client.
        self._is_done = False
        self._last_used = self._had_ledger_at = system.now()
        self._is_root_too_old = paths.is_enforced() and _roots_version() < wire.SPOOL_VERSION
        self._location = location.usable()
        spool = database.open_checked(self._location.path, self._notices.append)
        self._dispatcher = Dispatcher(self._loop, spool, _revive)
        self._intake = Intake(self._dispatcher, may_store=not self._location.is_temporary)
        self._awaiting_tickets = AwaitingTickets(self._dispatcher, own_context)

    def serve(self, first: socket.socket) -> None:
        if self._is_root_too_old:
            with suppress(OSError):
                first.sendall(words.encode(words.HELLO, self._context) + words.encode(words.INTERPRET))
                while first.recv(1 << 16):
                    pass
            return
        import_the_rest()
        gc.freeze()
        self._greet(first)
        if self._listener:
            self._listener.setblocking(False)
            self._loop.watch(partial(self._accept, self._listener), [self._listener.fileno()])
        self._recover()
        self._loop.soon(self._tidy)
        self._loop.soon(self._check_if_done)
        self._loop.run_until(lambda: self._is_done or self._dispatcher.damaged is not None)

    def _recover(self) -> None:
        dispatcher, own = self._dispatcher, self._intake.context
        with log.on_failure("cannot take over the jobs of an earlier dispatcher yet", GpurunError):
            dispatcher.publish(*recovery.recover(dispatcher.spool, dispatcher.queue, own))
            if recovery.adopt(dispatcher.spool, own, dispatcher.lock):
                publishing.publish_all(dispatcher.spool, dispatcher.queue)
            dispatcher.update()
            return
        self._last_used = system.now() if os.path.exists(dispatcher.spool.path) else self._last_used
        self._loop.schedule(self._recover, system.now() + _CHECK_INTERVAL)

    def _tidy(self) -> None:
        self._loop.schedule(self._tidy, system.now() + _TIDY_INTERVAL)
        with log.on_failure("cannot erase old jobs yet", GpurunError):
            payloads.forget_old_jobs(self._dispatcher.spool)

    def _check_if_done(self) -> None:
        dispatcher, spool, now = self._dispatcher, self._dispatcher.spool, system.now()
        self._loop.schedule(self._check_if_done, now + _CHECK_INTERVAL)
        if os.path.isdir(os.path.dirname(files.ledger_path())):
            self._had_ledger_at = now
        self._is_done = now - self._had_ledger_at >= IDLE_EXIT  # As when a sandbox is removed. The rows stay.
        with suppress(GpurunError):  # The dispatcher reports it.
            if self._clients or dispatcher.is_busy or queries.has_work(spool, dispatcher.lock):
                self._last_used = now
            elif now - self._last_used >= IDLE_EXIT:
                self._is_done = self._is_done or self._give_up_rows()

    def _give_up_rows(self) -> bool:
        """Whoever releases a row after this sees that it has no owner, and starts another dispatcher."""
        spool, lock = self._dispatcher.spool, self._dispatcher.lock
        if not spool.in_place:
            return True
        with spool.transaction():
            if queries.has_work(spool, lock):
                return False
            spool.execute(f"UPDATE jobs SET owner = NULL WHERE {queries.LIVE} AND owner = ?", lock)
        self._dispatcher.writer.end()
        return True

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError):
            connection, _ = listener.accept()
            pid, uid = peer_of(connection)
            if uid == os.geteuid() and context.admits(self._context, pid):
                self._greet(connection)
            else:
                with closing(Channel(connection.detach())) as channel:
                    channel.send_part(words.encode(words.DECLINE))

    def _greet(self, connection: socket.socket) -> None:
        pid, _ = peer_of(connection)
        channel = Channel(connection.detach())
        channel.send_part(words.encode(words.HELLO, self._context))
        self._clients.add(channel)
        first_line: list[tuple[bytes, list[bytes]]] = []

        def close() -> None:
            self._loop.forget(read)
            self._clients.discard(channel)
            self._last_used = system.now()
            channel.close()

        def read() -> None:
            try:
                if not first_line and (line := channel.read_line(0)):
                    first_line.append(words.decode(line))
                if first_line and self._serve(channel, pid, *first_line[0], close):
                    self._loop.forget(read)
            except (EOFError, ValueError, IndexError, OSError):
                close()

        self._loop.watch(read, [channel.fileno()])

    def _serve(self, channel: Channel, pid: int, verb: bytes, given: list[bytes], close: Callable[[], None]) -> bool:
        """Returns False if the rest of the client's message has yet to arrive."""
        submission = channel.receive(Submission, timeout=0) if verb == words.SUBMIT else None
        if verb == words.SUBMIT and submission is None:
            return False
        if submission and submission.store and self._location.is_temporary:
            self._notices.append(
                f"warning: cannot use the folder {printable(paths.state_folder())}, so the job is kept in memory only. "
                "To store it, set XDG_STATE_HOME to a folder of yours."
            )
        while self._notices:
            channel.send_part(words.encode(words.WRITE, f"gpurun: {self._notices.pop(0)}\n".encode(errors="replace")))
        if submission:
            submitter = Submitter(self._dispatcher, self._intake, self._awaiting_tickets, channel, submission, close)
            submitter.submit(pid, int(given[0]))
        else:
            self._recover()
            channel.send_part(words.encode(words.EXIT, b"0"))
            close()
        return True


def _roots_version() -> int:
    with suppress(GpurunError):  # Nobody may be waiting to try again, so one failure is not enough to give up.
        return root_connection.protocol_version()
    return root_connection.protocol_version()


def _revive() -> None:
    """A supervisor calls this when its dispatcher has died."""
    with closing(submit.connect()) as connection:
        connection.socket.sendall(words.encode(words.RECOVER))
