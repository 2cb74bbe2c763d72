"""A process that stays in the job, and so keeps its lease, for as long as the job's container runs.

A container descends from the engine and not from the job. Without the watcher, the job would end with `docker run -d`.
"""

import os
import signal
import subprocess
from collections.abc import Sequence

from gpurun.agent.containers import LABEL, EngineCommand
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready


def start(run: EngineCommand, environment: dict[str, str], mark: int, locks: Sequence[int]) -> None:
    """Fork the watcher. The calling process must then exec `run`."""
    watcher = _Watcher(run, environment, mark, locks)
    processes.set_mark(mark)
    daemon.fork_detached(watcher.watch, own_session=False)


class _Watcher:
    """Waits for the containers that are labelled with one job's mark, and stops them on SIGTERM."""

    def __init__(self, run: EngineCommand, environment: dict[str, str], mark: int, locks: Sequence[int]) -> None:
        self._engine = run.engine
        self._environment = environment
        self._mark = mark
        self._locks = locks
        self._client = ProcessHandle(os.getpid())  # The process that becomes `docker run`.

    def watch(self) -> None:
        os.setpgid(0, 0)  # Ctrl-C must not reach it. It stays in the job's session, so that a time limit may signal it.
        daemon.close_all_except({fd for fd in (*self._locks, self._client.fd) if fd is not None})
        daemon.default_signals()
        daemon.set_title("gpurun-watcher")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, self._stop_containers)
        os.chdir("/")
        self._wait_for_client()
        self._wait_for_containers()

    def _wait_for_client(self) -> None:
        while self._client.alive:
            if self._client.fd is None:  # Without a pidfd, it can only poll.
                ready([], 0.5)
            else:
                ready([self._client.fd], None)

    def _wait_for_containers(self) -> None:
        running = self._list_containers()
        while running:
            if not self._call_engine("wait", *running):
                ready([], 1)
            listed = self._list_containers()
            if listed is not None:  # An engine that does not answer may be restarting, with the container still alive.
                running = listed

    def _stop_containers(self, *_: object) -> None:
        if running := self._list_containers():
            self._call_engine("stop", *running)

    def _list_containers(self) -> list[str] | None:
        return self._call_engine("ps", "--quiet", "--filter", f"label={LABEL}={self._mark}")

    def _call_engine(self, *words: str) -> list[str] | None:
        """The words that the engine prints, or None if it fails."""
        command = [*self._engine, *words]
        result = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)
        return None if result.returncode else result.stdout.split()
