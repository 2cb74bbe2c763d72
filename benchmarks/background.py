"""What background jobs cost: a submission, a long queue, and short jobs, beside task-spooler.

Run it as root with: .venv/bin/python benchmarks/background.py [LENGTH...]
The lengths of the queue are 100, 10,000 and 100,000 unless others are given. The comparison needs `tsp`.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import bench
import family
import launch
import scale
import support

from gpurun.agent import interpret
from gpurun.background import submit
from gpurun.ledger.folder import Folder
from gpurun.protocol import wire, words

LENGTHS = (100, 10_000, 100_000)
ROUNDS = 40
GAPS = 20
SHORT_JOBS = 300
UMASK = 0o022
OTHER_USER = 62001
ON_ONE_GPU = ["-q", "--devices", "0"]
PYTHON = [sys.executable, "-c", "pass"]


def fill(count: int, *arguments: str) -> float:
    """Submit jobs as gpurun does, but without starting a Python for each. Returns the seconds that the last took."""
    invocation = interpret.Invocation(("-d", *arguments), dict(os.environ), "/proc/self/cwd", os.getpid())
    message = words.encode(words.SUBMIT, b"%d" % UMASK) + wire.encode(interpret.job_of(invocation, 0))
    times = []
    for _ in range(count):
        began = time.perf_counter()
        with closing(submit.connect()) as connection:
            connection.socket.sendall(message)
            assert connection.receive()[0] == words.QUEUED
        times.append(time.perf_counter() - began)
    return statistics.median(times[-200:])


def gap(stamps: Path) -> float:
    bench.until(lambda: stamps.read_text().count("\n") > GAPS)
    return statistics.median(launch.gaps_in(stamps))


def replace_dispatcher() -> None:
    """The new one reads the whole queue."""
    (dispatcher,) = (process for process in family.members() if process.name() == "gpurun-dispatch")
    dispatcher.kill()
    time.sleep(scale.SETTLE)
    bench.until(lambda: sum(process.name() == "gpurun-detached" for process in family.members()) == 6)
    time.sleep(scale.SETTLE)


def measure(length: int) -> dict[str, str]:
    """The figures with this many jobs queued. The gap is measured after the timed submissions have joined them."""
    with bench.sandbox(8) as hardware:
        folder, stamps = hardware.folder, hardware.folder / "stamps"
        bench.build("stamp", folder)
        Folder(os.environ["GPURUN_STATE_DIR"], follow=True).close()
        path = support.Copy(folder / "public").env["PATH"]
        other = [*scale.as_user(OTHER_USER, folder), f"PATH={path}", "gpurun", "-q", "true"]
        job = [*ON_ONE_GPU, str(folder / "stamp"), str(stamps), str(launch.JOB_MS)]
        stamps.touch()
        holder = launch.hold(["gpurun", *ON_ONE_GPU])
        figures = {}
        if length:
            subprocess.run(["gpurun", "-d", *job], check=True, stdout=subprocess.DEVNULL)
            figures["Time that the dispatcher needs for a submission"] = f"{fill(length - 1, *job) * 1000:.1f} ms"
            time.sleep(scale.SETTLE)
            figures["CPU use while they wait"] = f"{family.cpu_share(10):.2%}"
            figures["Processes of gpurun's"] = str(len(family.members()) - 1)
            figures["Memory (PSS) of those"] = f"{family.pss(without=family.find(['cat'])) / 2**20:.0f} MiB"
            replace_dispatcher()
            memory = family.pss(without=family.find(["cat"]))
            figures["The same, after the dispatcher was killed and replaced"] = f"{memory / 2**20:.0f} MiB"
            figures["Size of the spool"] = f"{next(folder.rglob('*.sqlite')).stat().st_size / 2**20:.1f} MiB"
        took = bench.medians({"other": other, "python": PYTHON}, ROUNDS)
        figures["Another user's launch"] = _against_python(took["other"], took["python"])
        figures["`gpuctl status`"] = f"{bench.medians({'status': ['gpuctl', 'status']}, 9)['status']:.2f} s"
        took = bench.medians({"submit": ["gpurun", "-d", *job], "python": PYTHON}, ROUNDS)
        figures["`gpurun -d`"] = _against_python(took["submit"], took["python"])
        holder.communicate()
        figures["Gap between these jobs"] = f"{gap(stamps) * 1000:.1f} ms"
        began = time.perf_counter()
        subprocess.run(["gpuctl", "cancel", "--all"], check=True, capture_output=True)
        figures["`gpuctl cancel --all`"] = f"{time.perf_counter() - began:.2f} s"
        return figures


def _against_python(took: float, python: float) -> str:
    return f"{took * 1000:.1f} ms ({took / python:.1f}x)"


def queue_table(lengths: list[int]) -> None:
    columns = [measure(length) for length in (0, *lengths)]
    print(f"| Jobs queued | 0 | {' | '.join(f'{length:,}' for length in lengths)} |\n|{' --- |' * (len(columns) + 1)}")
    for name in columns[-1]:
        print(f"| {name} | {' | '.join(column.get(name, '') for column in columns)} |", flush=True)


def jobs_per_second(gpus: int) -> tuple[float, float]:
    """The rates at which gpurun and task-spooler run a full queue of `true`, with this many GPUs or slots."""
    with bench.sandbox(gpus) as hardware:
        holder = launch.hold(["gpurun", "-q", "-g", "all"])
        subprocess.run(["gpurun", "-d", "true"], check=True, stdout=subprocess.DEVNULL)
        fill(SHORT_JOBS - 1, "true")
        ours = _rate(holder, lambda: not any(name[0].isdigit() or "backlog" in name for name in _ledger_names()))

        os.environ.update(TS_SOCKET=str(hardware.folder / "socket"), TMPDIR=str(hardware.folder))
        subprocess.run(["tsp", "-S", str(gpus)], check=True)
        holder = launch.hold(["tsp", "-f", "-n", "-N", str(gpus)])
        for _ in range(SHORT_JOBS):
            subprocess.run(["tsp", "true"], check=True, stdout=subprocess.DEVNULL)
        return ours, _rate(holder, lambda: subprocess.run(["tsp", "-w"], check=False).returncode == 0)


def _ledger_names() -> list[str]:
    return os.listdir(os.environ["GPURUN_STATE_DIR"])


def _rate(holder: subprocess.Popen[bytes], is_done: Callable[[], bool]) -> float:
    began = time.perf_counter()
    holder.communicate()
    bench.until(is_done, interval=0.02)
    return SHORT_JOBS / (time.perf_counter() - began)


def comparison_table() -> None:
    print("| Measurement | gpurun | task-spooler |\n| --- | --- | --- |")
    with bench.sandbox(8) as hardware:
        os.environ.update(TS_SOCKET=str(hardware.folder / "socket"), TMPDIR=str(hardware.folder))
        commands = {"ours": ["gpurun", "-d", "true"], "tsp": ["tsp", "true"], "python": PYTHON}
        took = bench.medians(commands, ROUNDS, lambda: (time.sleep(0.1), family.reap()))
        _comparison_row("Submitting a job that starts at once", took)
        holders = [launch.hold(prefix) for prefix in (["gpurun", "-q", "-w", "-g", "all"], ["tsp", "-f", "-n"])]
        _comparison_row("Submitting a job that waits", bench.medians(commands, ROUNDS))
        assert all(holder.poll() is None for holder in holders)
    for gpus in (1, 8):
        ours, theirs = jobs_per_second(gpus)
        print(f"| Jobs of `true` each second, {gpus} at a time | {ours:.0f} | {theirs:.0f} |", flush=True)


def _comparison_row(what: str, took: dict[str, float]) -> None:
    print(f"| {what} | {_against_python(took['ours'], took['python'])} | {took['tsp'] * 1000:.1f} ms |", flush=True)


def main() -> None:
    if os.geteuid():
        sys.exit("This needs root, to launch as another user.")
    if shutil.which("tsp"):
        comparison_table()
    else:
        print("There is no tsp, so the comparison with task-spooler is not run.")
    print()
    queue_table([int(word) for word in sys.argv[1:]] or list(LENGTHS))


if __name__ == "__main__":
    main()
