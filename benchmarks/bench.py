"""What the benchmarks share: a sandbox, and timing that takes turns so that noise falls on every rival alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpurun.driver import standin


@contextmanager
def sandbox(gpus: int) -> Iterator[standin.Hardware]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="gpurun-bench-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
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
            XDG_CONFIG_HOME=name,
            XDG_STATE_HOME=name,
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        )
        try:
            yield hardware
        finally:
            os.environ.clear()
            os.environ.update(before)


def build_stamp(folder: Path) -> None:
    subprocess.run(["cc", "-O2", "-o", folder / "stamp", Path(__file__).with_name("stamp.c")], check=True)


def medians(commands: Mapping[str, Sequence[str]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 2):
        for name, command in commands.items():
            time.sleep(0.03)  # For the last keeper to leave, which is no part of the next command's time.
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken[2:]) for name, taken in times.items()}


def jobs(state: str) -> int:
    answer = subprocess.run(["gpuctl", "status", "--json"], check=True, capture_output=True).stdout
    return sum(job["state"] == state for job in json.loads(answer)["jobs"])


def until(condition: Callable[[], object], timeout: float = 600) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark's set-up did not finish")
        time.sleep(0.1)
