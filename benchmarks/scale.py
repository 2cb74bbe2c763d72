"""How the costs grow: with a long past, a long queue, many users, many processes, and a driver that is slow to start.

Run it with: .venv/bin/python benchmarks/scale.py [past] [status] [burst] [waiters] [users] [processes] [queue]
`past` and `users` need root, to be other users. `queue` starts 1,000 waiters, which take several GiB of memory.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import bench
import family
import launch
import support

from gpurun import codec
from gpurun.driver.standin import Hardware
from gpurun.ledger import history, tickets
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import EXITED, RUNNING, Job, Record, Ticket

OTHERS = range(61001, 61011)
QUEUED = ["gpurun", "-q", "-w", "--devices", "0"]
MAX_STARTING = 8
CROWD = 100
USERS = range(62001, 62041)
SETTLE = 3
STEADY = 20
IDLE_PROCESSES = 5000
SHORT_JOBS = 20
QUEUE_LENGTHS = (100, 1000)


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
    if os.geteuid():
        launch.skipped_row("launch and gap, with a long history", "needs root")
        return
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


def count_tickets() -> int:
    names = os.listdir(os.environ["GPURUN_STATE_DIR"])
    return sum(name.endswith(".json") and name[0].isdigit() for name in names)


def enqueue(commands: Sequence[Sequence[str]]) -> None:
    """Start these jobs, and return when all have tickets.

    Only a few are starting at any time, as a thousand Pythons that start at once would only measure the cores.
    """
    Folder(os.environ["GPURUN_STATE_DIR"], follow=True).close()
    there = count_tickets()
    clients: list[subprocess.Popen[bytes]] = []

    def starting() -> int:
        if any(client.poll() is not None for client in clients[-MAX_STARTING:]):
            raise RuntimeError("a job ended while the queue was being filled")
        return there + len(clients) - count_tickets()

    for command in commands:
        bench.until(lambda: starting() < MAX_STARTING, interval=0.02)
        clients.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
    bench.until(lambda: starting() <= 0)


def status(hardware: Hardware) -> None:
    enqueue([["gpurun", "-q", "-w", "sleep", "600"]] * 100)
    time.sleep(3)
    rivals = ("gpustat", "gpustat --version")  # The first sleeps 0.1 s for each GPU. The second only imports.
    took = bench.medians({words: words.split() for words in ("gpuctl status", *rivals)}, rounds=30)
    for rival in rivals:
        launch.row("`gpuctl status`, 8 jobs running and 92 waiting", took["gpuctl status"], took[rival], f"`{rival}`")


def burst(hardware: Hardware) -> None:
    took, inits = {}, hardware.folder / "inits"
    for delay in (0, 2000):
        bench.end_gpurun()  # A reader that still had NVML open would not pay the delay.
        hardware.init_delay_ms = delay
        hardware.save()
        inits.write_bytes(b"")
        began = time.perf_counter()
        jobs = [subprocess.Popen(["gpurun", "-q", "-w", "-s", "true"]) for _ in range(50)]
        assert [job.wait() for job in jobs] == [0] * 50
        took[delay] = time.perf_counter() - began
    what = f"50 launches at once, NVML's start slowed to 2 s ({inits.stat().st_size} starts)"
    launch.row(what, took[2000], took[0], "not slowed")


def waiting_cost(count: int) -> tuple[int, float]:
    """The PSS and the share of a core that gpurun uses while `count` jobs wait behind `launch.hold`."""
    time.sleep(SETTLE)
    share = family.cpu_share(STEADY)
    memory = family.pss(without=family.find(["cat"]))
    assert bench.jobs("waiting") == count
    return memory, share


def idle_pythons(python: str, count: int) -> int:
    """The PSS of `count` interpreters that only wait. Every other descendant is ended first."""
    family.end()
    command = [python, "-c", "print(flush=True); input()"]
    pythons = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
    for each in pythons:
        assert each.stdout is not None
        each.stdout.readline()
    memory = family.pss()
    family.end()
    return memory


def cost_rows(who: str, memory: int, share: float, python: str, count: int) -> None:
    floor = idle_pythons(python, count)
    against = f"{count} idle Pythons: {floor / 2**20:.0f} MiB"
    print(f"| memory (PSS), {who} | {memory / 2**20:.0f} MiB | {against} | {memory / floor:.1f}x |")
    print(f"| CPU time, {who} | {share * STEADY * 1000:.1f} ms | one core: {STEADY} s | {share:.2%} |", flush=True)


def waiters(hardware: Hardware) -> None:
    holder = launch.hold(QUEUED)
    enqueue([[*QUEUED, "true"]] * CROWD)
    memory, share = waiting_cost(CROWD)
    assert holder.poll() is None
    cost_rows(f"{CROWD} waiters of one user", memory, share, sys.executable, CROWD)


def as_user(uid: int, folder: Path) -> list[str]:
    """Make a home in `folder` for this user, and return the prefix that runs a command as the user."""
    home = folder / f"home{uid}"
    home.mkdir()
    os.chown(home, uid, uid)
    variables = [f"{name}={home}" for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME")]
    identity = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return [*identity, "env", f"--chdir={home}", "--unset=XDG_RUNTIME_DIR", *variables]


def users(hardware: Hardware) -> None:
    who = f"{len(USERS)} users with two waiters each"
    if os.geteuid():
        launch.skipped_row(who, "needs root")
        return
    folder = hardware.folder
    os.environ.update(support.Copy(folder / "public").env)
    Folder(os.environ["GPURUN_STATE_DIR"], follow=True).close()
    stamps = folder / "stamps"
    stamps.touch()
    stamps.chmod(0o666)
    prefixes = [[*as_user(uid, folder), *QUEUED] for uid in USERS]
    commands = [[*prefix, str(folder / "stamp"), str(stamps), str(launch.JOB_MS)] for prefix in prefixes] * 2

    holder = launch.hold(prefixes[0])
    enqueue(commands)
    memory, share = waiting_cost(len(commands))
    holder.communicate()

    def done() -> bool:
        family.reap()
        return stamps.read_text().count("\n") == len(commands)

    bench.until(done)
    gap = statistics.median(launch.gaps_in(stamps))
    cost_rows(who, memory, share, support.public_python(), len(commands))
    floor = statistics.median(launch.gaps(folder, ["flock", str(folder / "lock")], lambda: True))
    launch.row(f"gap, {who}", gap, floor, f"`flock`, {launch.WAITERS} waiting")


def short_jobs(folder: Path, idle_count: int) -> float:
    """The seconds that the short jobs take in a row, starting with no agent and with this many idle processes."""
    bench.end_gpurun()
    if idle_count:
        idle = subprocess.Popen([folder / "idle", str(idle_count)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert idle.stdout is not None
        if not idle.stdout.readline():
            raise RuntimeError(f"cannot start {idle_count} processes")
    time.sleep(1)  # The kernel is still freeing the processes of the last round.
    took = sum(bench.timed(["gpurun", "-q", "-w", "true"]) for _ in range(SHORT_JOBS))
    bench.end_gpurun()
    return took


def processes(hardware: Hardware) -> None:
    bench.build("idle", hardware.folder)
    subprocess.run(["gpurun", "-q", "true"], check=True)  # It creates the ledger.
    took: dict[int, list[float]] = {0: [], IDLE_PROCESSES: []}
    for count in [*took] * 3:
        took[count].append(short_jobs(hardware.folder, count))
    what = f"{SHORT_JOBS} jobs of `true` in a row, with {IDLE_PROCESSES:,} idle processes"
    launch.row(what, statistics.median(took[IDLE_PROCESSES]), statistics.median(took[0]), "none")


def queue(hardware: Hardware) -> None:
    gaps, stamps = {}, hardware.folder / "stamps"
    for count in QUEUE_LENGTHS:
        # With a new ledger, nothing has to remove the tickets of the waiters that were killed.
        os.environ["GPURUN_STATE_DIR"] = str(hardware.folder / f"ledger{count}")
        holder = launch.hold(QUEUED)
        stamps.write_text("")
        enqueue([[*QUEUED, str(hardware.folder / "stamp"), str(stamps), "500"]] * (count + launch.WAITERS))
        time.sleep(SETTLE)
        holder.communicate()
        bench.until(lambda: stamps.read_text().count("\n") > launch.WAITERS)
        gaps[count] = statistics.median(launch.gaps_in(stamps)[: launch.WAITERS])
        family.end()
    short, long = QUEUE_LENGTHS
    launch.row(f"gap, {long:,} waiting", gaps[long], gaps[short], f"{short} waiting")


def main(names: list[str]) -> None:
    trials: dict[str, Callable[[Hardware], None]] = {
        each.__name__: each for each in (past, status, burst, waiters, users, processes, queue)
    }
    if not set(names) <= set(trials):
        sys.exit(f"usage: scale.py [TRIAL...], where the trials are: {' '.join(trials)}")
    print(launch.HEADING)
    for name in names or trials:
        with bench.sandbox(8) as hardware:
            bench.build("stamp", hardware.folder)
            trials[name](hardware)


if __name__ == "__main__":
    main(sys.argv[1:])
