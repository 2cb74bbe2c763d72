"""The agent's side of one thin client: from its command line to the message that makes it execute the job."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gpurun import codec, log
from gpurun.agent import command, display, environment, interpret
from gpurun.agent.interpret import Foreground, Invocation
from gpurun.errors import GpurunError
from gpurun.host import processes, system, threads
from gpurun.host.loop import Loop
from gpurun.host.stderr import JobStderr
from gpurun.keeper.clients import Client, Receiver
from gpurun.protocol import wire, words
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest, Notice, Queued, Refused, Unshared
from gpurun.protocol.submission import Submission
from gpurun.spool import wakeups

_RETRY_DELAY = 2.0
_TICKET_WITHIN = 2.0


class _State(NamedTuple):
    """What the client keeps for us. With it, another agent need not read files that may have changed meanwhile."""

    asked: LeaseRequest
    path: str
    verbose: bool = False
    has_ticket: bool = False


class Launch(Client):
    """Asks the keeper for a lease on a thin client's behalf, and shows the wait on that client's stderr."""

    version = wire.VERSION
    last_submission = 0.0  # When this agent last passed a background job on.

    def __init__(
        self, loop: Loop, keeper: Receiver, channel: Channel, context: bytes, on_close: Callable[["Launch"], None]
    ) -> None:
        self._loop = loop
        self._context = context
        self._keeper = keeper
        self._channel: Channel | None = channel
        self._on_close = on_close
        self._fds = channel.take_fds()  # The client's directory and its stderr.
        self._stderr = JobStderr(self._fds.pop() if len(self._fds) > 1 else None)
        self._output = bytearray()
        self._job: Foreground | None = None
        self._line: display.WaitLine | None = None
        self._pid = 0
        self._has_ticket = False
        self._is_answered = False  # The client has been told to execute, to exit, or to interpret for itself.
        self._is_with_keeper = False
        self._is_retrying = False

    def begin(self, pid: int, arrived: float, given: Sequence[bytes]) -> None:
        self._pid = pid
        self._watch()
        try:
            self._begin(pid, arrived, given)
        except (ValueError, IndexError) as error:  # The line is malformed, or its descriptors did not arrive.
            log.warning(f"cannot read the launch of process {pid}", error)
            self._submit(None)

    def _begin(self, pid: int, arrived: float, given: Sequence[bytes]) -> None:
        state, variables, *arguments = given
        directory = self._fds.pop()
        invocation = Invocation(
            tuple(map(os.fsdecode, arguments)), environment.parse(variables), f"/proc/self/fd/{directory}", pid
        )
        if state:
            os.close(directory)
            self._resume(invocation, codec.build(_State, codec.parse(state)))
        else:
            threads.start(partial(self._interpret, invocation, directory, arrived))

    def _interpret(self, invocation: Invocation, directory: int, arrived: float) -> None:
        """This runs in a thread, because it reads the user's files, which may hang."""
        job = None
        with suppress(Exception):  # The client meets the same error when it interprets the line, and reports it.
            job = interpret.job_of(invocation, arrived)
            if isinstance(job, Submission):
                Launch.last_submission = system.now()
            elif arrived - Launch.last_submission < _TICKET_WITHIN:  # That job must get its GPU before this one.
                wakeups.await_submissions(self._context)
        os.close(directory)
        self._loop.call_from_thread(partial(self._submit, job))

    def _resume(self, invocation: Invocation, state: _State) -> None:
        self._has_ticket = state.has_ticket
        self._submit(interpret.resumed(invocation, state.asked._replace(resumed=True), state.path, state.verbose))

    def _submit(self, job: Foreground | Submission | None) -> None:
        if isinstance(job, Submission):
            self._answer(words.encode(words.FORWARD, wire.encode(job._replace(announce=self.is_terminal()))))
            self.close()
            return
        if self._channel is None or job is None:
            self._answer(words.encode(words.INTERPRET))
            self.close()
            return
        self._job = job
        self._line = display.WaitLine(job.asked, self)
        if not job.asked.resumed:
            self._send_state()
        self._ask_keeper()

    def _ask_keeper(self) -> None:
        self._is_retrying = False
        if self._job is None or self._channel is None:
            self.close()
            return
        self._is_with_keeper = True
        self._keeper.receive(self, self._job.asked)

    def _send_state(self) -> None:
        assert self._job is not None
        state = _State(self._job.asked, self._job.command.path or "", self._job.verbose, self._has_ticket)
        self._put(words.encode(words.STATE, codec.dumps(state)))

    # What the keeper sends.

    def send(self, message: Any, fds: Sequence[int] = (), *, droppable: bool = False) -> bool:
        job, line = self._job, self._line
        if job is None or line is None or self._is_answered:
            return True
        if isinstance(message, Queued):
            if line.queued is None:
                self._has_ticket = True
                self._send_state()
            line.queued = message
            self._show_wait()
        elif isinstance(message, Notice):
            line.say(message.text)
        elif isinstance(message, Granted):
            self._execute(job, line, message, fds)
        elif isinstance(message, Refused):
            self._refuse(job, line, message)
        elif isinstance(message, Unshared) and not self._has_ticket:  # One with a ticket would lose it, so tries again.
            self._answer(words.encode(words.INTERPRET))
        return True

    def _show_wait(self) -> None:
        delay = self._line.show() if self._line and not self._is_answered else None
        self._loop.schedule(self._show_wait, None if delay is None else system.now() + delay)

    def _execute(self, job: Foreground, line: display.WaitLine, granted: Granted, fds: Sequence[int]) -> None:
        asked = job.asked
        line.announce(granted, verbose=job.verbose)
        line.describe(granted, verbose=job.verbose)
        if warning := command.warning_after_grant(job.command, granted, asked.request):
            line.say(warning)
        arguments, variables = command.adapted(job.command, granted, asked.mark, asked.request)
        changes = [f"{name}={value}" for name, value in variables.items() - job.environment.items()]
        entries = "\0".join([*changes, *job.environment.keys() - variables.keys()])
        texts = [str(asked.mark), " ".join(map(str, granted.cpus)), job.command.path or "", entries, *arguments]
        self._fds = [os.dup(fd) for fd in fds]
        self._answer(words.encode(words.EXEC, *map(os.fsencode, texts)))
        self._job = self._line = None  # The job's environment is of no more use to us.

    def _refuse(self, job: Foreground, line: display.WaitLine, refused: Refused) -> None:
        if job.asked.resumed and self._has_ticket and line.queued is None and refused.error().transient:
            # The keeper that died would have waited for the fault to pass, so its replacement must not end the wait.
            log.debug(f"a new keeper cannot take over yet: {refused.message}")
            self._is_retrying = True
            self._loop.schedule(self._ask_keeper, system.now() + _RETRY_DELAY)
            return
        error: GpurunError = display.refusal(refused, job.asked, job.retype)
        line.clear()
        text = f"gpurun: {error}\n".encode(errors="backslashreplace")
        self._answer(words.encode(words.WRITE, text) + words.encode(words.EXIT, b"%d" % error.status))

    def notify(self, text: str) -> None:
        self._stderr.write(f"gpurun: {text}")

    def close_stderr(self) -> None:
        self._stderr.close()

    def close(self) -> None:
        """The connection stays open until the client has read our answer."""
        self._is_with_keeper = False
        if self._is_retrying and self._channel:
            return
        self._loop.forget(self._show_wait, self._ask_keeper)
        self._stderr.close()
        if not self._output:
            self._hang_up()
            self._on_close(self)

    # The client's stderr, as `display.Screen`.

    def write(self, text: str) -> None:
        if not self._output:  # A client that does not read, because its terminal is stopped, misses the text.
            self._put(words.encode(words.WRITE, text.encode(errors="replace")))

    def is_terminal(self) -> bool:
        return self._stderr.fd is not None and os.isatty(self._stderr.fd)

    def is_watched(self) -> bool:
        is_dumb = self._job is None or self._job.environment.get("TERM") == "dumb"
        return self._stderr.fd is not None and not is_dumb and processes.is_in_foreground(self._pid, self._stderr.fd)

    def columns(self) -> int:
        return 0 if self._stderr.fd is None else os.get_terminal_size(self._stderr.fd).columns

    # The connection.

    def _answer(self, data: bytes) -> None:
        self._is_answered = True
        self._loop.forget(self._show_wait)
        self._put(data)

    def _put(self, data: bytes) -> None:
        if self._channel:
            self._output += data
            self._flush(self._channel)

    def _flush(self, channel: Channel) -> None:
        if sent := channel.send_part(bytes(self._output), self._fds):
            del self._output[:sent]
            self._close_fds()
        self._watch()

    def _watch(self) -> None:
        if self._channel:
            self._loop.watch(self._on_ready, [self._channel.fileno()], writable=bool(self._output))

    def _on_ready(self) -> None:
        """The client sends nothing after its launch, so if there is something to read, it has left or has executed."""
        if self._channel is None:
            return
        if system.ready([self._channel.fileno()], 0):
            self._hang_up()
            if self._is_with_keeper:
                self._keeper.disconnect(self)
        elif self._output:
            self._flush(self._channel)
        if not self._is_with_keeper and (self._channel is None or self._is_answered):
            self.close()

    def _hang_up(self) -> None:
        self._loop.forget(self._on_ready, self._show_wait)
        self._output.clear()
        self._close_fds()
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _close_fds(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
