"""What the benchmarks share: a sandbox, and timing that takes turns so that noise falls on every rival alike."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import family

from gpurun.driver import standin

AFTER_COLD_LAUNCH = 0.15


@contextmanager
def public_folder() -> Iterator[Path]:
    """A temporary folder that other users can enter. Every descendant process is ended before it is removed."""
    family.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="gpurun-bench-", ignore_cleanup_errors=True) as name:
        os.chmod(name, 0o755)
        try:
            yield Path(name)
        finally:
            family.end()


@contextmanager
def sandbox(gpus: int) -> Iterator[standin.Hardware]:
    before = dict(os.environ)
    with public_folder() as folder:
        standin.build(folder)
        hardware = standin.Hardware.create(folder, gpus)
        (folder / "config.toml").touch()
        for variable in list(os.environ):
            if variable.startswith(("GPURUN_", "CUDA_")) or variable == "PYTHONDONTWRITEBYTECODE":
                del os.environ[variable]
        os.environ.update(
            hardware.environment(folder),
            GPURUN_STATE_DIR=str(folder / "ledger"),
            GPURUN_CONFIG=str(folder / "config.toml"),
            XDG_CONFIG_HOME=str(folder),
            XDG_STATE_HOME=str(folder),
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        )
        try:
            yield hardware
        finally:
            os.environ.clear()
            os.environ.update(before)


def build(program: str, folder: Path) -> None:
    """Compile one of the benchmarks' C programs into `folder`."""
    subprocess.run(["cc", "-O2", "-o", folder / program, Path(__file__).with_name(f"{program}.c")], check=True)


def timed(command: Sequence[str]) -> float:
    """Run a command, and return the seconds that it took."""
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def settle() -> None:
    """Let gpurun finish with the last job, because that work is no part of the next command's time."""
    time.sleep(0.03)
    family.reap()


def end_gpurun(spare: int | None = None) -> None:
    """End every descendant except `spare`, so that the next launch finds no agent.

    It waits first, because a ticket that the agent had no time to remove would be extra work for the next launch.
    """
    time.sleep(AFTER_COLD_LAUNCH)
    family.end(spare)


def medians(
    commands: Mapping[str, Sequence[str]],
    rounds: int,
    before: Callable[[], None] = settle,
    timer: Callable[[Sequence[str]], float] = timed,
) -> dict[str, float]:
    """The median seconds of each command, after two rounds of warm-up. `before` precedes each run and is not timed."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 2):
        for name, command in commands.items():
            before()
            times[name].append(timer(command))
    return {name: statistics.median(taken[2:]) for name, taken in times.items()}


def jobs(state: str) -> int:
    answer = subprocess.run(["gpuctl", "status", "--json"], check=True, capture_output=True).stdout
    return sum(job["state"] == state for job in json.loads(answer)["jobs"])


def until(condition: Callable[[], object], timeout: float = 600, interval: float = 0.1) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark's set-up did not finish")
        time.sleep(interval)
