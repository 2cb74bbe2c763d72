"""A machine for one test: stand-in GPUs, a ledger of its own, and real gpurun processes."""

import fcntl
import json
import os
import re
import select
import shutil
import sqlite3
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pyte

from gpurun.ledger.folder import Folder

PATIENCE = 60
ROOT = Path(__file__).resolve().parents[2]
CUDA_JOB = (sys.executable, str(ROOT / "tests/support/programs/cuda_job.py"))
BASH_COMPLETION = "/usr/share/bash-completion/bash_completion"
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"
BRIEF_AGENT = "import gpurun.agent.server as server; server.IDLE_EXIT = 0\n"
OTHER_CONTEXT = {"env": {"JOB_ID": "7"}}  # Options for a launch that gets an agent of its own.
HOLD = ("sh", "-c", 'echo "$GPURUN_JOB" "$CUDA_VISIBLE_DEVICES"; exec cat')


def wait_until(condition, what, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}\n{explain()}"
        time.sleep(0.03)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def delete_folder(path):
    """Delete a folder in one step. `rmtree` alone fails if a running process makes a file there meanwhile."""
    moved = path.rename(tempfile.mkdtemp(prefix=".deleted-", dir=path.parent))
    shutil.rmtree(moved, ignore_errors=True)


def docs_block(page, heading, language):
    """The one block of code in this language under a heading of the docs."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (code,) = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    return code


def clean_environment():
    ours = (
        "GPURUN_",
        "CUDA_",
        "XLA_",
        "SLURM",
        "PBS_",
        "SGE_",
        "LSB_",
        "_CONDOR_",
        "OMP_",
        "PET_",
        "MASTER_",
        "XDG_",
        "PYTHONDONTWRITE",
        "PYTHONUNBUFFERED",
        "HF_HOME",
        "COLUMNS",
        "LINES",
        "NO_COLOR",
        "FORCE_COLOR",
    )
    found = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return found | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LC_ALL": "C.UTF-8", "TERM": "xterm"}


class Process(subprocess.Popen):
    """Its stderr goes to a file, so that a test can look at it at any time."""

    def line(self):
        data = b""
        while not data.endswith(b"\n"):
            assert select.select([self.stdout], [], [], PATIENCE)[0], f"no output from {self.args}\n{self.said}"
            byte = os.read(self.stdout.fileno(), 1)
            assert byte, f"{self.args} ended with {self.wait()}\n{self.said}"
            data += byte
        return data.decode().strip()

    def started(self):
        """Of a HOLD job."""
        number, self.mask = self.line().split()
        self.id = int(number)
        return self

    @property
    def has_output(self):
        return bool(select.select([self.stdout], [], [], 0)[0])

    @property
    def said(self):
        return self.log.read_text(errors="replace")

    def finish(self):
        self.stdin.close()
        return self.wait(PATIENCE)


class Box:
    def __init__(self, folder, hardware, libraries, public):
        self.folder = folder
        self.hardware = hardware
        self.gpus = hardware.gpus if hardware else []
        self.ledger = folder / "ledger"
        self.work = folder / "work"
        self.work.mkdir()
        self.work.chmod(0o777)
        self._public = public
        self._spawned = []
        self.policy_file = folder / "policy.toml"
        self.policy_file.touch(0o644)
        self.env = clean_environment() | (hardware.environment(libraries) if hardware else {})
        self.env |= {"GPURUN_STATE_DIR": str(self.ledger), "GPURUN_CONFIG": str(self.policy_file)}

    def create_ledger(self):
        """The ledger's folder then belongs to whoever runs the tests, so no other uid is its administrator."""
        Folder(str(self.ledger), follow=True).close()

    def configure(self, text):
        draft = self.policy_file.with_suffix(".new")
        draft.write_bytes(text if isinstance(text, bytes) else text.encode())
        draft.chmod(0o644)
        draft.replace(self.policy_file)

    def drop_in(self, name, text):
        """Write a file in the config.d beside the policy file."""
        path = self.policy_file.with_name("config.d") / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def policy(self, **keys):
        self.configure("[policy]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))

    def log_path(self, uid=None):
        return self.home(uid) / ".local/state/gpurun/gpurun.log"

    def home(self, uid=None):
        return self.work / f"home{uid or ''}"

    def options(self, uid=None, groups=(), env=None, **options):
        environment = self.env | {"HOME": str(self.home(uid))}
        if uid is not None:
            environment["PATH"] = f"{self._public()}:/usr/bin:/bin"
            options |= {"user": uid, "group": uid, "extra_groups": list(groups)}
        environment = {name: value for name, value in (environment | (env or {})).items() if value is not None}
        return {"env": environment, "cwd": self.work, "start_new_session": True} | options

    def spawn(self, *words, **options):
        log = self.folder / f"stderr{len(self._spawned)}"
        with log.open("wb") as stderr:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            process = Process([str(word) for word in words], **self.options(**streams | options))
        process.log = log
        self._spawned.append(process)
        return process

    def run(self, *words, status=0, **options):
        words = [word if isinstance(word, bytes) else str(word) for word in words]
        options = ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
        text = {"text": True, "errors": "surrogateescape"}
        done = subprocess.run(words, capture_output=True, timeout=3 * PATIENCE, **text, **self.options(**options))
        assert status in (None, done.returncode), f"{words} gave {done.returncode}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        assert "This is a bug" not in done.stderr, done.stderr
        return done

    def shell(self, script, **options):
        return self.run("bash", "-c", script, **options)

    def mask(self, *flags, **options):
        return self.run("gpurun", *flags, "printenv", "CUDA_VISIBLE_DEVICES", **options).stdout.strip()

    def refusal(self, *flags, status=125, **options):
        done = self.run("gpurun", *flags, "echo", "ran", status=status, **options)
        assert done.stdout == ""
        return done.stderr

    def hold(self, *flags, **options):
        """A job that has started, and runs until `finish`."""
        return self.spawn("gpurun", *flags, *HOLD, **options).started()

    def queue(self, *flags, **options):
        """A HOLD job that has been seen to wait."""
        process = self.spawn("gpurun", "-w", *flags, *HOLD, **options)
        self.until(lambda: "is waiting" in process.said or process.poll() is not None or process.has_output, "a wait")
        assert "is waiting" in process.said, process.said
        process.id = int(process.said.split("job ")[1].split()[0])
        return process

    def detach(self, *words, **options):
        return int(self.run("gpurun", "-d", *words, **options).stdout)

    def json(self, *words, **options):
        return json.loads(self.run("gpuctl", *words, "--json", **options).stdout)

    def finding(self, check, level, *flags, **options):
        """The first such finding of `gpuctl doctor`, or None."""
        findings = self.json("doctor", *flags, status=None, **options)["findings"]
        return next((each for each in findings if (each["check"], each["level"]) == (check, level)), None)

    def states(self, **options):
        return [gpu["state"] for gpu in self.json("status", **options)["gpus"]]

    def jobs(self, **options):
        return {job["id"]: job for job in self.json("status", **options)["jobs"]}

    def history(self):
        return {job["id"]: job for job in self.json("history")["jobs"]}

    def record(self, number):
        return self.until(lambda: self.history().get(number), f"job {number} to be in the history")

    def until(self, condition, what):
        return wait_until(condition, what, lambda: self.run("gpuctl", status=None).stdout)

    def until_state(self, number, state):
        self.until(lambda: self.jobs().get(number, {}).get("state") == state, f"job {number} to be {state}")

    def until_removed(self, number):
        """Wait for a keeper's last step. A job's end, and even its record in the history, come before that."""
        self.until(lambda: not list(self.ledger.glob(f"{number}.*")), f"the files of job {number} to be removed")

    def until_no_tickets(self):
        """A sweep can be in the history before its last lines are."""
        self.until(lambda: not list(self.ledger.glob("[0-9]*.lock")), "every ticket to be removed")

    def until_reading(self):
        """The file of this user's reading of the GPUs. A reader publishes it only after it has answered its keeper."""
        return self.until(lambda: next(self.ledger.glob("reading.*"), None), "a reading to be published")

    def until_said(self, process, text):
        wait_until(lambda: text in process.said, repr(text), lambda: process.said)

    def ticket(self, number):
        return json.loads((self.ledger / f"{number}.json").read_text())

    def ledger_files_with(self, text):
        """The names of the ledger's files that contain `text`. Keepers may remove files during the search."""
        found = self.run("grep", "-rlsF", "-e", text, self.ledger, status=None).stdout
        return [Path(line).name for line in found.splitlines()]

    def signal(self, pid, number):
        assert os.getpid() in [parent.pid for parent in psutil.Process(pid).parents()], "not a process of ours"
        os.kill(pid, number)

    def helpers(self, title):
        """The live processes of gpurun's own with this title, such as `gpurun-agent`."""
        found = []
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] if child.name() == title and is_alive(child.pid) else []
        return found

    def patched(self, code):
        """An environment in which `code` runs first in every Python, and so in an agent that a launch starts."""
        (self.work / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": str(self.work)}

    def kill_agents(self):
        for agent in self.helpers("gpurun-agent"):
            self.signal(agent.pid, 9)
            wait_until(lambda agent=agent: not is_alive(agent.pid), "the agent to die")

    def kill_keeper(self, number):
        pid = self.ticket(number)["keeper"]
        self.signal(pid, 9)
        wait_until(lambda: not is_alive(pid), "the keeper to die")

    def power_cut(self):
        """Every process dies, and what is on disk is from another boot."""
        self.kill_all()
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
        for path in filter(Path.is_file, self.ledger.iterdir()):
            if boot in (data := path.read_bytes()):
                path.write_bytes(data.replace(boot, b"another boot"))
        for path in self.work.glob("home*/.local/state/gpurun/spool/*.sqlite"):
            with closing(sqlite3.connect(path)) as spool, spool:
                spool.execute("UPDATE jobs SET boot = 'another boot'")

    def kill_all(self):
        """Every process dies with no chance to react."""
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.suspend()
        self.close()

    def kill_all_but(self, pid):
        for child in psutil.Process().children(recursive=True):
            if child.pid != pid:
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    def spool(self, uid=None):
        (path,) = self.home(uid).glob(".local/state/gpurun/spool/*.sqlite")
        return path

    def close(self):
        """The test process is a subreaper, so whatever the test started is still among its descendants."""
        while children := psutil.Process().children(recursive=True):
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            for process in self._spawned:
                process.wait()
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        for stream in (stream for process in self._spawned for stream in (process.stdin, process.stdout) if stream):
            with suppress(BrokenPipeError):
                stream.close()


class Terminal:
    """A command on a controlling terminal, and the screen that a user would see."""

    def __init__(self, box, *words, columns=80, rows=24, **options):
        self.fd, theirs = os.openpty()
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        self.resize(columns, rows)
        control = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        self.process = box.spawn(*words, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=control, **options)
        os.close(theirs)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.fd, text.encode())

    @property
    def text(self):
        with suppress(OSError):
            while select.select([self.fd], [], [], 0)[0] and (data := os.read(self.fd, 65536)):
                self.raw += data
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def expect(self, text):
        wait_until(lambda: text in self.text, repr(text), lambda: self.text)
        return self.text

    def hang_up(self):
        os.close(self.fd)
