"""Launches of every kind by several users, under random faults. programs/judge.c notices a double booking."""

import heapq
import json
import os
import random
import re
import shlex
import shutil
import signal
import struct
import subprocess
import time
import uuid
from collections import Counter
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

from enforced_site import ANN, BOB, OPERATOR, PYTHON
from harness import ROOT, is_alive, wait_until

from gpurun.config.files import DEFAULT_LEDGER
from gpurun.enforced import fence
from gpurun.host import cgroups
from gpurun.host.processes import ProcessHandle
from gpurun.install.root_copy import GUARD
from gpurun.ledger.backup import Backup
from gpurun.paths import ENFORCED_LEDGER, JOB_CGROUP, ROOT_LOGS

AT_ONCE = 10
SWEEP_LINES = 12
ROLES = {"gpurun-agent": "agent", "gpurun-keeper": "keeper", "gpurun-reader": "reader", "judge": "job"}
ROLES |= {"gpurun-dispatch": "dispatcher"}
ROLES |= dict.fromkeys(("gpurun-standby", "gpurun-suspend", "gpurun-limit"), "helper")
USERS = (ANN, BOB, OPERATOR)
BOOT_ID = "/proc/sys/kernel/random/boot_id"
POLICY = '[policy]\ngrace = "0.3s"\ndriver_timeout = "4s"\nmax_gpus_per_user = 4\nmax_wait = "20s"'
TURNS = '[policy]\ntime_slice = "0.5s"\n'  # This is in config.d, which version 0.1.0 does not read.
# Options, and the sixths of each GPU that they book. -1 is exclusive.
SHAPES = [
    *[("", -1)] * 3,
    *(("-g 2", -1), ("-g all", -1), ("--devices 0", -1), ("--among 0,1 --bind-cpus", -1)),
    *(("-s", 0), ("-f 1/3", 2), ("-f 1/3 --devices 0", 2), ("-m 12G", 3), ("-g 2 -f 1/2", 3)),
]
TERMS = [
    *["-w"] * 4,
    *("--no-wait", "--wait-timeout 1s", "-w -t 0.1s", "-t 5s --deadline 30s", "-w --priority low"),
    *("-w --preemptible", "-w --kill-leftovers", "-d", "-d --preemptible", "-d --retries 1"),
]


class Chaos:
    def __init__(self, site, enforced, seed, release=None):
        """`release` is a copy of an earlier release, which makes some of the launches of each `mixed` round."""
        self._release, self._mixed = release, False
        self.site, self.enforced, self.roll = site, enforced, random.Random(seed)
        self.tally = Counter()
        self._clients, self._detached, self._due, self._order = [], [], [], count()
        self._active = set()
        self.ledger = ENFORCED_LEDGER if enforced else DEFAULT_LEDGER
        site.configure(POLICY)
        site.drop_in("turns.toml", TURNS)
        site.hardware.copy_delay_ms = 50
        site.gpus[0].memory_limits = site.gpus[1].memory_limits = True
        site.hardware.save()
        site.install("--guard", "--fence" if enforced else "--no-fence")
        site.run(
            "mount",
            "-t",
            "tmpfs",
            "-o",
            "size=24m,mode=755" if enforced else "size=24m",
            "disk",
            self.ledger if enforced else "/var/tmp",
        )
        site.ledger = site.path(self.ledger)

        self._judge, self._step, self._boot = (site.work / name for name in ("judge", "step", "boot_id"))
        compile_ = ["cc", *shlex.split(os.environ.get("CFLAGS", "")), "-o"]
        subprocess.run([*compile_, self._judge, ROOT / "tests/support/programs/judge.c", "-ldl"], check=True)
        clock = [site.folder / "clock.so", "-shared", "-fPIC", f'-DSTEP="{self._step}"']
        subprocess.run([*compile_, *clock, ROOT / "tests/support/programs/stepped_clock.c"], check=True)
        site.path("/etc/ld.so.preload").write_text(f"{clock[0]}\n")
        for name in ("verdicts", "said", *(gpu.uuid for gpu in site.gpus)):
            (site.work / name).touch()
            (site.work / name).chmod(0o666)
        (site.work / "lines").write_text("30\n" * SWEEP_LINES)
        self._boot.write_text(f"{uuid.uuid4()}\n")
        site.run("mount", "--bind", self._boot, BOOT_ID)
        site.env |= {"JUDGE_FENCE": "1"} if enforced else {}

    def round(self, launches, *, power_cut, mixed=False, until_all_exit=False):
        """Then every fault is lifted, and the queue must run dry. Files are deleted only if it is not `mixed`."""
        self._mixed = mixed
        goal = self.tally["launches"] + launches
        while self.tally["launches"] < goal and not self.wrongs():
            wait_until(self._has_room, "any request to end", self._evidence)
            self._launch()
            self._fault()
        if power_cut:
            self._power_cut()
        self._lift(float("inf"))
        if not self.wrongs():
            self._check_calm(until_all_exit)

    def wrongs(self):
        lines = (self.site.work / "verdicts").read_text().splitlines()
        self.tally["jobs that ran"] = len(lines)
        return [line for line in lines if not line.startswith("ran")]

    def _running(self):
        with suppress(ChildProcessError):  # As init would, for all that this subreaper has inherited.
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                for client in self._clients:
                    client.returncode = 0 if client.pid == pid else client.returncode
        self._clients = [client for client in self._clients if client.returncode is None]
        return self._clients

    def _in_background(self):
        return sum(_title(pid) == "gpurun-detached" for pid in self._pids())

    def _pids(self):
        return cgroups.pids(self.site.scope)

    def _has_room(self):
        self._lift(time.monotonic())
        return len(self._running()) < AT_ONCE and self._in_background() < 3 * AT_ONCE

    def _launch(self):
        roll, uid, env = self.roll, self.roll.choice(USERS), {}
        is_old = self._mixed and roll.random() < 0.3
        shape, sixths = roll.choice(SHAPES)
        judge = [self._judge, self.site.work, sixths, roll.choice((0, 10, 40, 150))]
        whole = [*judge[:2], -1, judge[3]]
        kind = roll.choices(
            (
                "plain",
                "worker",
                "nested",
                "sweep",
                "api",
                "guard",
                "after",
                "gpuctl",
                "endless",
                "suspendable",
                "pause",
            ),
            (30, 4, 3, 4, 1, 2, 1, 2, *((0, 0, 0) if is_old else (2, 8, 1))),
        )[0]
        words, launches = ["gpurun", *shape.split(), "-w", *judge], 1
        if kind == "plain":
            words = ["gpurun", *shape.split(), *roll.choice(TERMS[:-1] if is_old else TERMS).split(), *judge]
        elif kind == "worker":
            words.append("worker")
        elif kind == "endless":  # Only its time limit ends it, so the queue does not run dry if that is missed.
            words = ["gpurun", *shape.split(), roll.choice(("-w", "-w", "-d")), "-t", "0.2s", *judge[:3], 3_600_000]
        elif kind == "suspendable":
            terms = roll.choice(("-w", "-w", "-w --preemptible", "-d", "-w -t 0.5s")).split()
            words = ["gpurun", "--suspendable", *terms, *whole[:3], roll.choice((300, 1500)), "suspendable"]
        elif kind == "pause":
            words, launches = ["sh", "-c", "gpuctl suspend --all; gpuctl release --all"], 0
        elif kind == "nested":
            inner = shlex.join(map(str, ["gpurun", "-w", *whole]))
            words, launches = ["gpurun", "-w", *whole, "nest", "sh", "-c", f"{inner} & {inner}; wait"], 3
        elif kind == "sweep":
            detach = ["-d"] * (roll.random() < 0.3)
            words, launches = ["gpurun", *shape.split(), *detach, "--each-line", "lines", *judge[:3]], SWEEP_LINES
        elif kind == "api":
            program = (
                "import gpurun, subprocess, sys\ntry:\n with gpurun.lease(wait=True): subprocess.run(sys.argv[1:])\n"
            )
            program += "except gpurun.GpurunError as error: sys.exit(str(error))"
            words, env = [PYTHON, "-c", program, *whole], {"PYTHONPATH": self.site.manifest["release"]}
        elif kind == "guard":
            words, env = [*whole, "cuda"], {"CUDA_INJECTION64_PATH": GUARD}
        elif kind == "after":
            words[1:1] = ["--after", self._recent_job()]
        else:
            commands = [["cancel", self._recent_job()], ["reserve", "-t", "1s"], ["status"]]
            if not is_old:
                commands += [[verb, "--all"] for verb in ("hold", "release", "promote")] + [
                    ["edit", "--all", "-n", "x"]
                ]
            words, launches, uid = ["gpuctl", *roll.choice(commands)], 0, roll.choice((uid, None))
        if is_old and kind != "guard":
            env |= {"PYTHONPATH": str(self._release.site)} if kind == "api" else self._release.env
            self.tally["launches by the earlier release"] += launches
        with open(self.site.work / "said", "ab") as said, open(self.site.work / "ids", "ab") as ids:
            streams = {
                "stdin": subprocess.DEVNULL,
                "stdout": ids if "-d" in words else subprocess.DEVNULL,
                "stderr": said,
            }
            self._clients.append(subprocess.Popen(list(map(str, words)), **self.site.options(uid, env=env, **streams)))
        self.tally["launches"] += launches
        self.tally[f"kind: {kind}"] += 1

    def _recent_job(self):
        with suppress(OSError, IndexError):
            return (self.site.work / "ids").read_text().split()[-1]
        return "1"

    def _fault(self):
        roll = self.roll
        faults = (self._signal, self._lose_gpu, self._hang, self._fill_disk, self._step_clock, self._delete, None)
        fault = roll.choices(faults, (50, 2, 1, 1, 2, 6, 38))[0]
        if fault and fault not in self._active:
            fault()

    def _later(self, seconds, fault, name, undo):
        self.tally[f"fault: {name}"] += 1
        self._active.add(fault)
        heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), fault, undo))

    def _lift(self, until):
        while self._due and self._due[0][0] <= until:
            *_, fault, undo = heapq.heappop(self._due)
            self._active.discard(fault)
            undo()

    def _signal(self):
        """All in the scope descend from this test. A role is drawn first, or short-lived jobs would be spared."""
        by_role = {}
        for pid in self._pids():
            by_role.setdefault(ROLES.get(_title(pid), "client"), []).append(pid)
        role = self.roll.choice(("agent", "keeper", "reader", "dispatcher", "helper", "job", "client"))
        number = self.roll.choice((signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP))
        kills_keeper = role in ("agent", "keeper") and number != signal.SIGSTOP
        if role not in by_role or (kills_keeper and self._has_deleted_lease()):
            return
        victim = ProcessHandle(self.roll.choice(by_role[role]))
        if cgroups.is_within(cgroups.of(victim.pid), self.site.scope):
            victim.send(number)
            pause = self.roll.choice([0.1, 0.3, 1] * 10 + [7]) * (number == signal.SIGSTOP)
            if kills_keeper:
                victim.send(signal.SIGCONT)  # A stopped process would act on TERM only later.
                wait_until(lambda: not victim.alive, "the keeper to die")
            name = f"{number.name} to {'an' if role == 'agent' else 'a'} {role}"
            self._later(pause, None, name, lambda: (victim.send(signal.SIGCONT), victim.close()))
        else:
            victim.close()

    def _has_deleted_lease(self):
        leases = Backup(SimpleNamespace(path=str(self.site.ledger))).held()
        return not all((self.site.ledger / f"{job}.{kind}").exists() for job in leases for kind in ("lock", "json"))

    def _delete(self):
        """Delete the whole ledger, one user's files, or some tickets' files.

        Two limits are respected. Version 0.1.0 does not survive this. And a job that loses both its keeper and its
        ticket has no time limit any more, so the two faults do not overlap.
        """
        ledger, roll = self.site.ledger, self.roll
        if self._mixed or not ledger.exists() or any(_is_orphan(path) for path in ledger.glob("[0-9]*.json")):
            return
        how = roll.choice(("the ledger", "a user's files", "some files"))
        uid = 0 if self.enforced else roll.choice(USERS)
        for path in ledger.iterdir():
            with suppress(FileNotFoundError):
                is_chosen = roll.random() < 0.3 if how == "some files" else path.lstat().st_uid == uid
                if path.name not in ("logs", "filler") and (is_chosen or how == "the ledger"):
                    path.unlink()
        if how == "the ledger" and not self.enforced:  # Root's is a mount point here.
            shutil.rmtree(ledger, ignore_errors=True)
        self.tally[f"fault: {how} deleted"] += 1

    def _break(self, part, field, seconds, fault, name):
        def set_to(value):
            setattr(part, field, value)
            self.site.hardware.save()

        set_to(True)
        self._later(seconds, fault, name, lambda: set_to(False))

    def _lose_gpu(self):
        self._break(self.roll.choice(self.site.gpus), "lost", self.roll.uniform(0.2, 3), self._lose_gpu, "a lost GPU")

    def _hang(self):
        part = self.roll.choice((self.site.hardware, *self.site.gpus[:2]))
        self._break(part, "hang", self.roll.choice((0.5, 1.5, 1.5, 5)), self._hang, "NVML hangs")

    def _fill_disk(self):
        filler = self.site.path(f"{self.ledger if self.enforced else '/var/tmp'}/filler")
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        self._later(self.roll.uniform(0.2, 1.5), self._fill_disk, "a full disk", filler.unlink)

    def _step_clock(self):
        """Put right in the end, as a reservation made in a far future would rightly keep its GPU."""
        self._step.write_bytes(struct.pack("q", self.roll.choice((-86400 * 400, -3600, -5, 5, 3600, 86400 * 400))))
        self._later(self.roll.uniform(0.5, 3), self._step_clock, "a stepped clock", self._put_clock_right)

    def _put_clock_right(self):
        self._step.unlink()
        self._later(2, None, "the clock put right", self._release_reservations)

    def _release_reservations(self):
        for path in self.site.ledger.glob("*.reservation"):
            self.site.run("gpuctl", "release", path.stem, status=None)

    def _power_cut(self):
        self.site.power_cut()
        self._clients.clear()
        self._boot.write_text(f"{uuid.uuid4()}\n")
        self.tally["fault: a power cut, and a new boot id"] += 1

    def _work(self):
        """The processes other than those that may stay for a while with nothing to do."""
        self._running()
        return {
            pid for pid in self._pids() if ROLES.get(_title(pid)) not in ("agent", "keeper", "reader", "dispatcher")
        }

    def _left(self):
        """The processes and jobs that have yet to end. Jobs that a user or a fault has held are released."""
        jobs = self.site.jobs()
        for uid in {job["uid"] for job in jobs.values() if job["state"] in ("held", "suspended")}:
            self.site.run("gpuctl", "release", "--all", uid=uid)
        return {*self._work(), *(f"job {job_id}" for job_id in jobs)}

    def _check_calm(self, until_all_exit):
        site = self.site
        self._release_reservations()
        for uid in USERS:  # Each user gets a live agent again, which must take over their jobs.
            site.run("gpurun", "true", uid=uid, status=None)
        # Any waiter that is stuck, or time limit that is missed, ends this with a timeout.
        while left := self._left():
            wait_until(lambda: not left <= self._left(), "the queue to run dry", self._evidence)
        site.run("gpurun", "-g", len(site.gpus), "true", uid=ANN)
        if self.enforced:
            standing = fence.Fence.find(site.scope)

            def rules():
                return [*standing.rules(), *site.cgroup("").rglob("gpurun-job-*")]

            wait_until(
                lambda: not rules(), "the device rules and cgroups to go", lambda: f"{rules()}\n{self._evidence()}"
            )
        if until_all_exit:
            wait_until(lambda: not self._pids(), "gpurun's own processes to exit", self._evidence)
        logs = [site.work / "said", *site.work.glob("home*/.local/state/gpurun/*.log")]
        root_logs = list(site.path(ROOT_LOGS).glob("*.log"))
        for log in logs + root_logs:
            said = log.read_text(errors="replace")
            # gpurun's own log rightly has warnings, with tracebacks, about the faults. An error there is a bug.
            is_own_log = log.name == "gpurun.log" or log in root_logs
            self.tally["foreground jobs that were resumed"] += said.count(" has resumed.")
            if is_own_log:
                warnings = re.findall("WARNING: (.*)", said)
                self.tally.update(f"logged: {re.sub('[0-9]+', 'N', text)}" for text in warnings)
            for sign in (" ERROR: ",) if is_own_log else ("Traceback", "This is a bug"):
                assert sign not in said, said[max(said.index(sign) - 300, 0) :][:2500]
            os.truncate(log, 0)

    def _evidence(self):
        listing = subprocess.run(
            ["ps", "-o", "pid,ppid,uid,stat,wchan:20,args", *map(str, self._pids())], capture_output=True, text=True
        )
        places = {pid: cgroups.of(pid) or "" for pid in self._pids()}
        in_jobs = "".join(f"{pid} is in {place}\n" for pid, place in places.items() if JOB_CGROUP in place)
        return listing.stdout + in_jobs + self.site.run("gpuctl", status=None).stdout


def _is_orphan(path):
    with suppress(OSError, ValueError):
        ticket = json.loads(path.read_text())
        return (
            ("started" in ticket or "suspension" in ticket)
            and not is_alive(ticket["keeper"])
            and is_alive(ticket["job"]["pid"])
        )
    return False


def _title(pid):
    with suppress(OSError), open(f"/proc/{pid}/comm") as file:
        return file.read().strip()
    return ""
