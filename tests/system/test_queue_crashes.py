"""A sweep and a chain of jobs, under kills, reboots and full disks. QUEUE_CRASHES=200 is the full form."""

import os
import random
import signal
import sqlite3
import time
import uuid
from collections import Counter
from contextlib import closing, suppress

import pytest
from chaos import BOOT_ID
from enforced_site import ANN
from harness import wait_until

from gpurun.config.files import DEFAULT_LEDGER
from gpurun.host import cgroups
from gpurun.host.processes import ProcessHandle
from gpurun.paths import ENFORCED_LEDGER, ROOT_LOGS

CRASHES = int(os.environ.get("QUEUE_CRASHES", "15"))
LINES, LINKS = 10 * CRASHES, CRASHES // 4 + 2
# A job notes its start and its end. A link of the chain also notes it if the link before it has not ended.
LINE = "echo $0 >>starts; sleep 0.03; echo $0 >>ends"
# The shell reads the file itself, because a grep that the test has killed would look like one that found nothing.
LINK = (
    'echo $0 >>starts; found=; while read -r name; do [ "$name" != "$1" ] || found=yes; done <ends; '
    '[ "$found" ] || echo $0 >>early; sleep 0.05; echo $0 >>ends'
)


class Crashes:
    def __init__(self, site, enforced, seed):
        self.site, self.roll, self.tally = site, random.Random(seed), Counter()
        self.starts_when_done = {}
        site.install("--fence" if enforced else "--no-fence")
        site.home(ANN).mkdir()
        self.disks = [str(site.home(ANN)), ENFORCED_LEDGER if enforced else "/var/tmp"]
        site.run("mount", "-t", "tmpfs", "-o", f"size=24m,mode=700,uid={ANN}", "home", self.disks[0])
        site.run("mount", "-t", "tmpfs", "-o", "size=24m" + ",mode=755" * enforced, "disk", self.disks[1])
        site.ledger = site.path(ENFORCED_LEDGER if enforced else DEFAULT_LEDGER)
        self.boot = site.work / "boot_id"
        self.boot.write_text(f"{uuid.uuid4()}\n")
        site.run("mount", "--bind", self.boot, BOOT_ID)
        for name in ("starts", "ends", "early"):
            (site.work / name).write_text("link0\n" * (name == "ends"))
            (site.work / name).chmod(0o666)

    def noted(self, name):
        return (self.site.work / name).read_text().split()

    def gpuctl(self, *words, **options):
        return self.site.run("gpuctl", *words, uid=ANN, **options)

    def submit(self):
        (self.site.work / "lines").write_text("".join(f"line{number}\n" for number in range(1, LINES + 1)))
        after = []
        for number in range(1, LINKS + 1):
            words = ("--hold", "-n", f"link{number}", "sh", "-c", LINK, f"link{number}", f"link{number - 1}")
            after = ["--after", self.site.detach(*after, *words, uid=ANN)]
        self.site.detach("--hold", "--each-line", "lines", "sh", "-c", LINE, uid=ANN)

    def crash(self):
        """Resume the work, perhaps fill a disk, and kill everything at some moment, even during the resuming."""
        roll, site, goal = self.roll, self.site, len(self.noted("starts")) + self.roll.randrange(1, 20)
        resuming = site.spawn("sh", "-c", "gpuctl release --all; gpuctl retry --all", uid=ANN)
        if roll.random() < 0.2:
            time.sleep(roll.uniform(0, 0.6))
        else:
            give_up_at = time.monotonic() + 5  # A line may have failed after `retry` looked, or none may be left.
            while len(self.noted("starts")) < goal and time.monotonic() < give_up_at:
                time.sleep(roll.uniform(0, 0.02))
        filler = site.path(f"{roll.choice(self.disks)}/filler")
        if roll.random() < 0.35:
            self.tally["full disks"] += 1
            with suppress(OSError):
                filler.write_bytes(bytes(32 << 20))
            time.sleep(roll.uniform(0, 0.4))
        self.kill()
        assert "Traceback" not in resuming.said and "bug" not in resuming.said, resuming.said
        if roll.random() < 0.5:
            self.tally["reboots"] += 1
            self.boot.write_text(f"{uuid.uuid4()}\n")
        if filler.exists() and roll.random() < 0.5:
            self.gpuctl("release", "--all", status=None)
            self.kill()
        filler.unlink(missing_ok=True)
        self.note_done()

    def kill(self):
        """One process after another, so that the others can react. All in the scope descend from this test."""
        while pids := cgroups.pids(self.site.scope):
            for pid in self.roll.sample(pids, len(pids)):
                with closing(ProcessHandle(pid)) as process:
                    if cgroups.is_within(cgroups.of(pid), self.site.scope):
                        process.send(signal.SIGKILL)
        self.site.close()
        self.tally["kills"] += 1

    def note_done(self):
        """Note how often each job had started when the history or the spool first showed it as done."""
        history = self.site.json("history", "-n", "100000")["jobs"]
        succeeded = (job for job in history if job["outcome"] == "exit 0" and job["gpus"])
        done = {job["command"].split()[-1] if job["sweep"] else job["name"] for job in succeeded}
        (path,) = self.site.path(self.disks[0]).glob(".local/state/gpurun/spool/*.sqlite")
        copy = self.site.folder / "copy.sqlite"  # Opening the spool itself would roll back its journal.
        for suffix in ("", "-journal"):
            copy.with_name(copy.name + suffix).write_bytes(path.with_name(path.name + suffix).read_bytes())
        with closing(sqlite3.connect(copy)) as spool:
            ((cursor,),) = spool.execute("SELECT cursor_line FROM jobs WHERE kind = 'sweep'")
            with_rows = {line for (line,) in spool.execute("SELECT line FROM jobs WHERE kind = 'line'")}
        done |= {f"line{number}" for number in range(1, cursor + 1) if number not in with_rows}
        starts = Counter(self.noted("starts"))
        self.starts_when_done = {name: starts[name] for name in done} | self.starts_when_done


@pytest.mark.root
@pytest.mark.slow
@pytest.mark.timeout(60 + 12 * CRASHES)
@pytest.mark.parametrize("mode", ["cooperative", "enforced"])
def test_no_work_is_lost_and_none_that_was_done_runs_again(bare_site, mode):
    crashes = Crashes(bare_site, mode == "enforced", int(os.environ.get("CHAOS_SEED", "1")))
    crashes.submit()
    for _ in range(CRASHES):
        crashes.crash()
    crashes.tally["done before the last crash"] = len(crashes.starts_when_done)
    crashes.gpuctl("release", "--all")
    crashes.gpuctl("retry", "--all")
    crashes.gpuctl("wait", "--all")
    crashes.note_done()

    names = {f"line{number}" for number in range(1, LINES + 1)} | {f"link{number}" for number in range(1, LINKS + 1)}
    assert set(crashes.noted("ends")) == names | {"link0"}
    starts = Counter(crashes.noted("starts"))
    assert {name: starts[name] for name in crashes.starts_when_done} == crashes.starts_when_done
    assert crashes.noted("early") == []
    assert crashes.gpuctl("retry", "--all").stdout == ""
    wait_until(lambda: not bare_site.jobs(), "the queue to be empty", lambda: bare_site.run("gpuctl").stdout)
    logs = [
        *bare_site.path(crashes.disks[0]).glob(".local/state/gpurun/gpurun.log*"),
        *bare_site.path(ROOT_LOGS).glob("*"),
    ]
    for text in (log.read_text(errors="replace") for log in logs):
        assert " ERROR: " not in text, text[text.index(" ERROR: ") :][:2500]
    print(dict(crashes.tally), f"{len(names)} jobs, {starts.total()} starts")
