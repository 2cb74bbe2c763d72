"""gpurun beside its peers, on one stand-in GPU: what each costs, and what each does when a job goes astray.

Run it with scripts/compare, which installs the peers. Name some tools, such as `gpurun flock`, to measure only those.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import bench
import family
import psutil
import tools
from launch import JOB_MS, WAITERS, gaps_in
from tools import Tool

ROUNDS = 20
CROWD = 100
SETTLE = 3
STEADY = 20
WATCH = 35  # Seconds for which each tool has its chance to go wrong. gpurun's first waiter plans every 30.

VERSION = "Version"
LAUNCH = f"Launch of `true`, median of {ROUNDS}"
GAP = f"Gap between jobs, {WAITERS} waiting, median"
MEMORY = f"Memory (PSS), {CROWD} waiting"
CPU = f"CPU (of one core), {CROWD} waiting"
WRAPPER = "SIGKILL to the wrapper, which is"
JOB = "... the job"
BESIDE = "... the next job starts beside it"
FREED = "... the GPU is freed when it ends"
WORKER = "A detached worker outlives the command"
ROWS = (VERSION, LAUNCH, GAP, MEMORY, CPU, WRAPPER, JOB, BESIDE, FREED, WORKER)

Cells = dict[str, str]

# On one line, as simple-gpu-scheduler needs.
WITH_WORKER = (
    "import os, sys; from subprocess import DEVNULL, Popen; "
    "Popen(sys.argv[1:3], start_new_session=True, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL); "
    "os.execvp(sys.argv[3], sys.argv[3:])"
)


class Held:
    """A command that runs until it is released, and then succeeds. It opens no GPU, which only gpurun would notice."""

    def __init__(self, gate: Path) -> None:
        os.mkfifo(gate)
        self.gate = gate
        self.command = ["/bin/cat", str(gate)]  # By its path, which srun would put in anyway.

    def process(self) -> psutil.Process | None:
        return family.find(self.command)

    def release(self) -> None:
        os.close(os.open(self.gate, os.O_WRONLY | os.O_NONBLOCK))


@contextmanager
def fresh(kind: type[Tool], sandbox: Path) -> Iterator[Tool]:
    folder = Path(tempfile.mkdtemp(dir=sandbox))
    tool = kind(folder)
    try:
        tool.start()
        yield tool
    except Exception:
        for log in folder.glob("*log"):
            print(f"{kind.name}, {log.name}:\n{log.read_text()[-2000:]}", file=sys.stderr)
        raise
    finally:
        family.end()
        tool.clean_up()


def noted(cell: str, note: str) -> str:
    return f"{cell} ({note})" if note else cell


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1000:.1f} ms"


def queue(tool: Tool, first: Sequence[str], held: Held, waiters: Sequence[Sequence[str]]) -> None:
    tool.submit(first)
    bench.until(held.process, 30)
    for command in waiters:
        tool.submit(command)
    bench.until(lambda: tool.waiting() == len(waiters), 180)
    time.sleep(1)


def appears(mark: Path) -> bool:
    """Whether it does within WATCH. There is no need to wait once nothing is left that could make it."""
    deadline = time.monotonic() + WATCH
    while not mark.exists() and time.monotonic() < deadline and family.members():
        time.sleep(0.05)
    return mark.exists()


def handed_on(mark: Path, held: Held) -> str:
    """End what is held, and say whether the next job then starts."""
    if held.process():
        held.release()
    began = time.monotonic()
    if appears(mark):
        return f"yes, after {time.monotonic() - began:.1f} s"
    return f"not within {WATCH} s" if family.members() else "the queue is lost"


def launches(everyone: Sequence[Tool]) -> list[Cells]:
    """In turns, as `bench.medians` times commands."""
    times: list[list[float]] = [[] for _ in everyone]
    for _ in range(ROUNDS + 2):
        for tool, taken in zip(everyone, times, strict=True):
            time.sleep(0.05)  # For the last tool to tidy up.
            family.reap()
            began = time.perf_counter()
            tool.run(["/bin/true"])  # By its path, or a shell would use its own.
            taken.append(time.perf_counter() - began)
    return [
        {VERSION: tool.version(), LAUNCH: noted(milliseconds(taken[2:]), tool.launch_note)}
        for tool, taken in zip(everyone, times, strict=True)
    ]


def gap(tool: Tool) -> Cells:
    job, stamps = Held(tool.folder / "job"), tool.folder / "stamps"
    stamps.touch()
    queue(tool, job.command, job, [[str(tool.folder.parent / "stamp"), str(stamps), str(JOB_MS)]] * WAITERS)
    job.release()

    def done() -> bool:
        family.reap()
        return stamps.read_text().count("\n") == WAITERS

    bench.until(done, 120)
    gaps = gaps_in(stamps)
    return {GAP: milliseconds(gaps) if min(gaps) > 0 else "jobs overlapped"}


def crowd(tool: Tool) -> Cells:
    job = Held(tool.folder / "job")
    queue(tool, job.command, job, [["true"]] * CROWD)
    time.sleep(SETTLE)
    share = family.cpu_share(STEADY)
    running = job.process()
    assert running is not None and tool.waiting() == CROWD
    return {MEMORY: noted(f"{family.pss(without=running) / 2**20:.0f} MiB", tool.waiting_note), CPU: f"{share:.2%}"}


def killed_wrapper(tool: Tool) -> Cells:
    job, mark = Held(tool.folder / "job"), tool.folder / "next"
    queue(tool, job.command, job, [["touch", str(mark)]])
    wrapper = tool.wrapper()
    assert wrapper in family.members()
    wrapper.kill()
    started = appears(mark)
    runs_on = job.process() is not None
    beside = started and runs_on
    return {
        WRAPPER: tool.wrapper_name,
        JOB: "runs on" if runs_on else "is ended",
        BESIDE: "yes" if beside else "no",
        FREED: "already handed on" if beside else "yes" if started else handed_on(mark, job),
    }


def stray_worker(tool: Tool) -> Cells:
    job, worker, mark = Held(tool.folder / "job"), Held(tool.folder / "worker"), tool.folder / "next"
    queue(tool, [sys.executable, "-c", WITH_WORKER, *worker.command, *job.command], job, [["touch", str(mark)]])
    assert worker.process()
    job.release()
    started = appears(mark)
    if not worker.process():
        outcome = "worker killed"
    elif started:
        outcome = "GPU handed on under it"
    else:
        outcome = "GPU held until it ends" if handed_on(mark, worker).startswith("yes") else "GPU never handed on"
    return {WORKER: noted(outcome, tool.worker_note)}


TRIALS: tuple[Callable[[Tool], Cells], ...] = (gap, crowd, killed_wrapper, stray_worker)


def measure(kinds: Sequence[type[Tool]], sandbox: Path) -> dict[type[Tool], Cells]:
    bench.build("stamp", sandbox)
    with ExitStack() as stack:
        columns = dict(zip(kinds, launches([stack.enter_context(fresh(kind, sandbox)) for kind in kinds]), strict=True))
    # One tool at a time from here on, so that every descendant is that tool's.
    for trial in TRIALS:
        for kind in kinds:
            with fresh(kind, sandbox) as tool:
                cells = trial(tool)
            print(f"{kind.name}, {trial.__name__}: {'; '.join(cells.values())}", file=sys.stderr)
            columns[kind] |= cells
    return columns


def main(names: Sequence[str]) -> None:
    known = {kind.name.lower(): kind for kind in tools.ALL}
    if not {name.lower() for name in names} <= set(known):
        sys.exit(f"usage: scripts/compare [TOOL...], where the tools are: {' '.join(known)}")
    kinds = [kind for name, kind in known.items() if not names or name in map(str.lower, names)]
    obstacles = {kind: kind.obstacle() for kind in kinds}

    with bench.sandbox(1) as hardware:
        columns = measure([kind for kind in kinds if not obstacles[kind]], hardware.folder)
    for kind, obstacle in obstacles.items():
        if obstacle:
            columns[kind] = dict.fromkeys(ROWS, "not run") | {VERSION: f"not run ({obstacle})"}

    table = [["Measure", *(kind.name for kind in kinds)], ["---"] * (len(kinds) + 1)]
    table += [[row, *(columns[kind][row] for kind in kinds)] for row in ROWS]
    for line in table:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
