"""The program in a call's process. It waits for the grant, and only then loads the call, whose imports may use CUDA."""

import io
import os
import pickle
import signal
import sys
from functools import partial
from typing import IO, NamedTuple

from gpurun.agent import environment
from gpurun.errors import GpurunError
from gpurun.executor import pickling
from gpurun.host import linux, processes
from gpurun.model.request import Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted

_PR_SET_PDEATHSIG = 1


class Setup(NamedTuple):
    """What the process needs besides the call. It comes first in the call's file."""

    parent: int
    mark: int
    request: Request
    path: list[str]
    argv: list[str]


def main() -> None:
    """The arguments are three descriptors: the socket for the grant, the call's file and the outcome's file."""
    grant_fd, call_fd, outcome_fd = fds = [int(word) for word in sys.argv[1:]]
    for fd in fds:
        os.set_inheritable(fd, False)
    _on_interrupt(signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    with open(call_fd, "rb") as call_file:
        setup: Setup = pickle.load(call_file)
        _die_with(setup.parent)
        _enter_job(Channel(grant_fd), setup)
        outcome = _run(call_file)
    try:
        with open(outcome_fd, "wb") as outcome_file:
            pickle.dump(outcome, outcome_file)
    except OSError as error:
        sys.exit(f"gpurun: cannot store a call's result: {error.strerror}.\nSet TMPDIR to a folder with more room.")
    sys.exit(1 if outcome.raised else 0)


def _die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends. The keeper then ends whatever the call has started."""
    linux.libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:  # It had ended already.
        sys.exit(GpurunError.status)


def _enter_job(parent: Channel, setup: Setup) -> None:
    """Wait for the grant, and take the job's mark and environment, and the caller's path and arguments."""
    try:
        granted = parent.receive(Granted)
    except EOFError:
        sys.exit(GpurunError.status)
    for lock in parent.take_fds():
        os.set_inheritable(lock, True)
    parent.close()
    processes.set_mark(setup.mark)
    variables = environment.for_job(os.environ, granted, setup.request)
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notebook or a log would otherwise get the output only at the end.
        sys.stdout.reconfigure(line_buffering=True)


def _run(call_file: IO[bytes]) -> pickling.Outcome:
    try:
        _on_interrupt(_interrupt_once)
        function, args, kwargs = pickling.load_call(call_file)
        _publish_globals(function)
        return pickling.returned(function(*args, **kwargs))
    except BaseException as error:
        return pickling.raised(error)
    finally:
        _on_interrupt(_ignore)


def _publish_globals(function: object) -> None:
    """Put what a script's function uses into `__main__`, where plain pickle looks for it, as in `torch.save(model)`."""
    while isinstance(function, partial):
        function = function.func
    variables = getattr(function, "__globals__", {})
    if variables.get("__name__") == "__main__":
        public = {name: value for name, value in variables.items() if not name.startswith("__")}
        vars(sys.modules["__main__"]).update(public)


def _on_interrupt(handler: "signal._HANDLER") -> None:
    """Handle SIGINT like this, unless the caller's program ignores it."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler)


def _interrupt_once(*_: object) -> None:
    """One Ctrl-C arrives both from the terminal and from the executor. The second must not interrupt the clean-up."""
    _on_interrupt(_ignore)
    raise KeyboardInterrupt


def _ignore(*_: object) -> None:
    """Do nothing. Unlike SIG_IGN, a handler is not inherited by the programs that the call starts."""
