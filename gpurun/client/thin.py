"""The thin client: it sends its command line to the agent, writes what it is told, and executes what it is told.

It runs at every launch, and stays for the whole wait, so it imports nothing slow or large.
"""

import _socket
import os
import sys
import time

from gpurun.client import agent_socket, execution
from gpurun.client.agent_socket import Connection
from gpurun.errors import GpurunError
from gpurun.protocol import words

_MAX_QUICK_RETRIES = 8
_RETRY_DELAY = 2.0


def run(arguments: list[str]) -> int | bytes | None:
    """Become the job, or return an exit status, or a background job's submission.

    None means that the caller must interpret `arguments` itself.
    """
    launch = _Launch(arguments)
    while True:
        try:
            return launch.ask_agent()
        except (EOFError, ConnectionError):  # The agent has died, or has left this request to another.
            pass
        except (GpurunError, OSError, ImportError, MemoryError) as error:
            if launch.is_granted:
                raise
            if not launch.state:  # Nothing is lost yet, and the full client can explain.
                return None
            launch.report(error)
        launch.failures += 1
        if launch.failures > _MAX_QUICK_RETRIES:
            if not launch.state:
                return None
            time.sleep(_RETRY_DELAY)


class _Launch:
    """One command line, which may outlast several agents."""

    def __init__(self, arguments: list[str]) -> None:
        self.state = b""  # With this, the next agent goes on where the last one stopped.
        self.failures = 0  # Since an agent last wrote to us.
        self.is_granted = False
        self._arguments = [os.fsencode(argument) for argument in arguments]
        self._variables: dict[bytes, bytes] = {}
        self._has_stderr = sys.stderr is not None
        self._has_reported = False

    def ask_agent(self) -> int | bytes | None:
        # After a long wait, the files on disk may be of another version than the modules that a fork would inherit.
        connection = agent_socket.connect(may_fork=not self.state)
        try:
            self._send(connection)
            while True:
                verb, given = connection.receive()
                if verb == words.WRITE:
                    self._write(given[0])
                elif verb == words.STATE:
                    self.state, self.failures = given[0], 0
                elif verb == words.EXEC:
                    self.is_granted = True
                    self._execute(given, connection.fds)
                elif verb == words.FORWARD:
                    return given[0]
                else:
                    return int(given[0]) if verb == words.EXIT else None
        finally:
            connection.close()

    def report(self, error: Exception) -> None:
        if not self._has_reported:
            self._has_reported = True
            text = (
                f"gpurun: the agent has ended, and a new one cannot be started yet: {error}\nThe job keeps its place.\n"
            )
            self._write(text.encode(errors="replace"))

    def _send(self, connection: Connection) -> None:
        with open("/proc/self/environ", "rb", buffering=0) as file:  # Python adds to its own copy.
            environment = file.readall()
        message = words.encode(words.LAUNCH, self.state, environment, *self._arguments)
        directory = os.open("/proc/self/cwd", execution.O_PATH)
        try:
            fds = [directory, 2] if self._has_stderr else [directory]
            packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
            sent = connection.socket.sendmsg([message], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
        finally:
            os.close(directory)
        if sent < len(message):
            connection.socket.sendall(message[sent:])
        for entry in environment.split(b"\0"):
            name, equals, value = entry.partition(b"=")
            if name and equals:
                self._variables.setdefault(name, value)

    def _execute(self, given: list[bytes], fds: list[int]) -> None:
        mark, cpus, path, changes, *arguments = given
        for change in changes.split(b"\0"):
            name, equals, value = change.partition(b"=")
            if equals:
                self._variables[name] = value
            else:
                self._variables.pop(name, None)
        execution.execute(path, arguments, self._variables, int(mark), [int(cpu) for cpu in cpus.split()], fds)

    def _write(self, text: bytes) -> None:
        try:
            if self._has_stderr:
                os.write(2, text)
        except OSError:  # A closed or full stderr is no reason not to run.
            pass
