"""How each tool of peers.py is set up and driven, to run one job at a time on one GPU."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import bench
import psutil

import gpurun

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".tools/peers"


def output(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, env=env, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout


def installed(package: str) -> str:
    sites = [str(path) for path in PEERS.glob("lib/*/site-packages")]
    return next(iter(metadata.distributions(name=package, path=sites))).version


def blocked_on(lock: Path) -> int:
    inode = f":{lock.stat().st_ino} "
    return sum("->" in line and inode in line for line in Path("/proc/locks").read_text().splitlines())


def own_freezer_cgroup() -> Path | None:
    """The folder of this process's cgroup in the v1 freezer hierarchy, or None if there is none that it can write."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        folder = Path(f"/sys/fs/cgroup/freezer{cgroup}")
        if controllers == "freezer" and os.access(folder, os.W_OK):
            return folder
    return None


class Tool:
    """After `start`, an empty queue with its state in `folder`. Its processes are ended by `family.end`."""

    name: str
    wrapper_name: str
    launch_note = ""
    waiting_note = ""
    worker_note = ""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = dict(os.environ)
        self.prefix: list[str] = []
        self.clients: list[subprocess.Popen[bytes]] = []

    @staticmethod
    def obstacle() -> str | None:
        return None

    def start(self) -> None:
        raise NotImplementedError

    def clean_up(self) -> None:
        """Remove what `start` made outside `folder`, even if it failed. The tool's processes have ended."""

    def version(self) -> str:
        raise NotImplementedError

    def waiting(self) -> int:
        """How many jobs are queued behind the first, while that runs."""
        raise NotImplementedError

    def spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def submit(self, command: Sequence[str]) -> None:
        self.clients.append(self.spawn([*self.prefix, *command]))

    def run(self, command: Sequence[str]) -> None:
        if status := self.spawn([*self.prefix, *command]).wait():
            raise RuntimeError(f"{self.name} exited with {status}")

    def wrapper(self) -> psutil.Process:
        """The tool's process that waits on or serves the first job."""
        return psutil.Process(self.clients[0].pid)


class Gpurun(Tool):
    """Its defaults. It alone reads the driver before each grant."""

    name = "gpurun"
    wrapper_name = "the agent"
    worker_note = "for `linger` at most, unless it uses the GPU"

    def start(self) -> None:
        self.ledger = self.folder / "ledger"
        self.env["GPURUN_STATE_DIR"] = os.environ["GPURUN_STATE_DIR"] = str(self.ledger)
        self.prefix = ["gpurun", "-q", "-w"]

    def version(self) -> str:
        return gpurun.__version__

    def waiting(self) -> int:
        return bench.jobs("waiting")

    def wrapper(self) -> psutil.Process:
        tickets = [json.loads(path.read_text()) for path in self.ledger.glob("[0-9]*.json")]
        return psutil.Process(next(ticket["keeper"] for ticket in tickets if ticket.get("gpus")))


class Flock(Tool):
    """The floor: a lock and nothing else. Without --close, so that the job holds the lock too."""

    name = "flock"
    wrapper_name = "`flock`"

    def start(self) -> None:
        self.prefix = ["flock", str(self.folder / "lock")]

    def version(self) -> str:
        return output("flock", "--version").split()[-1]

    def waiting(self) -> int:
        return blocked_on(self.folder / "lock")


class TaskSpooler(Tool):
    """One slot stands for the GPU. The server is up beforehand, and -f -n make a prefix that stores no output."""

    name = "task-spooler"
    wrapper_name = "the job's `tsp`"

    def start(self) -> None:
        self.env = {name: value for name, value in self.env.items() if not name.startswith("TS_")}
        self.env.update(TS_SOCKET=str(self.folder / "socket"), TMPDIR=str(self.folder))
        self.spawn(["tsp", "-S", "1"]).wait()
        self.prefix = ["tsp", "-f", "-n"]

    def version(self) -> str:
        return output("tsp", "-V", env=self.env).split()[2].removeprefix("v")

    def waiting(self) -> int:
        return output("tsp", "-l", env=self.env).count(" queued ")


class Slurm(Tool):
    """An allocation for each job, from daemons that are up beforehand. onenode.sh has the settings."""

    name = "Slurm"
    wrapper_name = "`srun`"
    waiting_note = "`sbatch` would keep no process for each"
    worker_note = "with `proctrack/linuxproc`, as there is no cgroup v1 freezer to use"
    cgroup: Path | None = None

    @staticmethod
    def obstacle() -> str | None:
        if os.geteuid():
            return "needs root"
        namespaces = ["--pid", "--mount-proc", "--cgroup", "--net"]
        probe = subprocess.run(["unshare", *namespaces, "--fork", "true"], capture_output=True)
        return "needs namespaces" if probe.returncode else None

    def start(self) -> None:
        self.env = {name: value for name, value in self.env.items() if not name.startswith(("SLURM", "SRUN_"))}
        self.env["SLURM_CONF"] = str(self.folder / "slurm.conf")
        command = [str(HERE / "onenode.sh"), str(self.folder)]
        if parent := own_freezer_cgroup():
            self.cgroup = Path(tempfile.mkdtemp(prefix="gpurun-bench-", dir=parent))
            self.worker_note = "with `proctrack/cgroup`, on cgroup v1"
            command.append(str(self.cgroup))
        cluster = self.spawn(command)
        bench.until((self.folder / "up").exists, 30)
        self.inside = ["nsenter", f"--target={cluster.pid}", "--net", "--uts"]
        bench.until(lambda: output(*self.inside, "sinfo", "-h", "-o", "%t", env=self.env) == "idle\n", 30)
        self.prefix = [*self.inside, "srun", "--quiet", "--gres=gpu:1"]

    def clean_up(self) -> None:
        if self.cgroup:
            for path, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(path)

    def version(self) -> str:
        return output(*self.inside, "srun", "--version", env=self.env).split()[-1]

    def waiting(self) -> int:
        return len(output(*self.inside, "squeue", "-h", "-t", "pending", env=self.env).splitlines())


class SimpleGpuScheduler(Tool):
    """No prefix: one process, up beforehand, that takes shell lines from a pipe."""

    name = "simple-gpu-scheduler"
    wrapper_name = "the scheduler"
    launch_note = "no prefix: a line to the running scheduler"
    waiting_note = "the waiters are lines in a pipe"

    def start(self) -> None:
        command = [PEERS / "bin/simple_gpu_scheduler", "--gpus", "0"]
        self.scheduler = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        self.lines = 0

    def version(self) -> str:
        return installed("simple-gpu-scheduler")

    def waiting(self) -> int:
        return self.lines - 1

    def write(self, line: str) -> None:
        assert self.scheduler.stdin is not None
        self.scheduler.stdin.write(f"{line}\n".encode())
        self.lines += 1

    def submit(self, command: Sequence[str]) -> None:
        self.write(f"exec {shlex.join(command)}")

    def run(self, command: Sequence[str]) -> None:
        assert self.scheduler.stderr is not None
        self.write(f"{shlex.join(command)}; echo $? >&2")
        if (answer := self.scheduler.stderr.read(4096)) != b"0\n":
            raise RuntimeError(f"{self.name} answered {answer!r}")

    def wrapper(self) -> psutil.Process:
        return psutil.Process(self.scheduler.pid)


class Genv(Tool):
    """`genv activate` cannot wait for a GPU, but `genv lock` can. Activation is once for a shell, so is not timed."""

    name = "genv"
    wrapper_name = "`genv lock`"
    launch_note = "`genv lock`, already activated"

    def start(self) -> None:
        # It asks nvidia-smi one thing, at the first activation: each GPU's MiB.
        smi = self.folder / "nvidia-smi"
        smi.write_text('#!/bin/sh\n[ "$1" = --query-gpu=memory.total ] && echo 24576\n')
        smi.chmod(0o755)
        self.env = {name: value for name, value in self.env.items() if not name.startswith("GENV_")}
        self.env.update(GENV_TMPDIR=str(self.folder), PATH=f"{self.folder}:{PEERS / 'bin'}:{self.env['PATH']}")
        activated = output("bash", "-c", 'eval "$(genv shell --init)"; genv activate --gpus 1; env -0', env=self.env)
        self.env = dict(entry.split("=", 1) for entry in activated.split("\0") if entry)
        if self.env.get("CUDA_VISIBLE_DEVICES") != "0":  # Or else `genv lock` would lock nothing, and say nothing.
            raise RuntimeError("genv attached no GPU")
        self.prefix = ["genv", "lock"]

    def version(self) -> str:
        return installed("genv")

    def waiting(self) -> int:
        return blocked_on(self.folder / "devices/0.lock")


ALL: tuple[type[Tool], ...] = (Gpurun, Flock, TaskSpooler, Slurm, SimpleGpuScheduler, Genv)
