"""How the costs grow: with a long past, a long queue, and a driver that is slow to start.

Run it with: .venv/bin/python benchmarks/scale.py [past] [status] [burst] [queue]
The first needs root, to be other users, and the last needs about 15 GiB of memory.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import bench
import family
import launch

from gpurun import codec
from gpurun.driver.standin import Hardware
from gpurun.ledger import history, tickets
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import EXITED, RUNNING, Job, Record, Ticket

OTHERS = range(61001, 61011)
QUEUED = ["gpurun", "-q", "-w", "--devices", "0"]


def age(ledger: Path, uuid: str) -> None:
    """100,000 jobs in the history of ten other users, and 200 tickets whose keepers were killed."""
    Folder(str(ledger), follow=True).close()

    def put(name: str, data: bytes, uid: int) -> None:
        (ledger / name).write_bytes(data)
        os.chown(ledger / name, uid, uid)

    record = Record(1, 0, EXITED, 1e9, 1e9 + 900, 1e9 + 5, 0, command="python train.py", gpus=(uuid,), labels=("0",))
    for uid in OTHERS:
        put(f"history.{uid}", codec.stored(record, history.VERSION) * (100_000 // len(OTHERS)), uid)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for number in range(1, 201):
        job = Job(boot, os.stat("/proc/self/ns/pid").st_ino, 4_000_000 + number, 1, mark=number)
        dead = Ticket(number, 0, state=RUNNING, job=job, gpus=(uuid,), labels=("0",), started=1.0, weight=1.0)
        for kind, data in (("json", codec.stored(dead, tickets.VERSION)), ("lock", b""), ("sock", b"")):
            put(f"{number}.{kind}", data, OTHERS[number % len(OTHERS)])


def past(hardware: Hardware) -> None:
    folder = hardware.folder
    age(folder / "aged", hardware.gpus[0].uuid)
    ledgers = {name: ["env", f"GPURUN_STATE_DIR={folder / name}"] for name in ("aged", "ledger")}
    took = bench.medians({name: [*prefix, "gpurun", "true"] for name, prefix in ledgers.items()}, rounds=60)
    launch.row("launch, with 100,000 jobs in history and 200 dead tickets", took["aged"], took["ledger"], "none")
    gaps: dict[str, list[float]] = {name: [] for name in ledgers}
    for name in [*ledgers] * 3:
        os.environ["GPURUN_STATE_DIR"] = str(folder / name)
        gaps[name] += launch.gaps(folder, QUEUED, lambda: bench.jobs("waiting") == launch.WAITERS)
    launch.row("gap, with the same", statistics.median(gaps["aged"]), statistics.median(gaps["ledger"]), "none")


def enqueue(hardware: Hardware, count: int, command: list[str]) -> None:
    """A few at a time, as a thousand Pythons that start at once would only measure the cores."""
    ledger = hardware.folder / "ledger"
    there = len(list(ledger.glob("*.json")))
    for queued in range(1, count + 1):
        subprocess.Popen(command)
        if queued % 4 == 0 or queued == count:
            bench.until(lambda queued=queued: len(list(ledger.glob("*.json"))) >= there + queued)


def status(hardware: Hardware) -> None:
    enqueue(hardware, 100, ["gpurun", "-q", "-w", "sleep", "600"])
    time.sleep(3)
    rivals = ("gpustat", "gpustat --version")  # The first sleeps 0.1 s for each GPU. The second only imports.
    took = bench.medians({words: words.split() for words in ("gpuctl status", *rivals)}, rounds=30)
    for rival in rivals:
        launch.row("`gpuctl status`, 8 jobs running and 92 waiting", took["gpuctl status"], took[rival], f"`{rival}`")


def burst(hardware: Hardware) -> None:
    took, inits = {}, hardware.folder / "inits"
    for delay in (0, 2000):
        hardware.init_delay_ms = delay
        hardware.save()
        inits.write_bytes(b"")
        began = time.perf_counter()
        jobs = [subprocess.Popen(["gpurun", "-q", "-w", "-s", "true"]) for _ in range(50)]
        assert [job.wait() for job in jobs] == [0] * 50
        took[delay] = time.perf_counter() - began
    what = f"50 launches at once, NVML's start slowed to 2 s ({inits.stat().st_size} starts)"
    launch.row(what, took[2000], took[0], "not slowed")


def queue(hardware: Hardware) -> None:
    gaps, stamps = {}, hardware.folder / "stamps"
    for count in (100, 1000):
        holder = subprocess.Popen([*QUEUED, "cat"], stdin=subprocess.PIPE)
        bench.until(lambda: bench.jobs("running"))
        stamps.write_text("")
        enqueue(hardware, count + launch.WAITERS, [*QUEUED, str(hardware.folder / "stamp"), str(stamps), "500"])
        time.sleep(3)
        holder.communicate()
        bench.until(lambda: stamps.read_text().count("\n") > launch.WAITERS)
        gaps[count] = statistics.median(launch.gaps_in(stamps)[: launch.WAITERS])
        family.end()
        subprocess.run(["gpurun", "true"], check=True)  # It buries them.
    launch.row("gap, 1,000 waiting", gaps[1000], gaps[100], "100 waiting")


def main(names: list[str]) -> None:
    trials: dict[str, Callable[[Hardware], None]] = {each.__name__: each for each in (past, status, burst, queue)}
    print(launch.HEADING)
    for name in names or trials:
        with bench.sandbox(8) as hardware:
            bench.build("stamp", hardware.folder)
            trials[name](hardware)


if __name__ == "__main__":
    main(sys.argv[1:])
