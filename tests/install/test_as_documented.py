"""The README's Install section and the course how-to, typed as they are printed by a user who has sudo."""

import json
import re
import shutil
import textwrap
from datetime import datetime

import pytest
from enforced_site import ANN, MINORS
from harness import HOLD, ROOT

from gpurun.agent import options

pytestmark = [
    pytest.mark.root,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("sudo") or not shutil.which("pipx"), reason="needs sudo and pipx"),
]
TEACHER = 7200
STUDENTS = [f"student{number:02}" for number in range(40)]


def blocks(page, heading):
    """The language and the text of each block of code in one section."""
    section = (ROOT / page).read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return [(kind, textwrap.dedent(text)) for kind, text in re.findall(r"```(\w+)\n(.*?) *```", section, re.DOTALL)]


def add_teacher(site):
    site.run("mount", "-t", "tmpfs", "-o", "mode=755", "home", "/home")
    # A test's process has its uid as its gid. Without a private group here, no later group gets a student's number.
    site.run("useradd", "--create-home", "--no-user-group", "--uid", TEACHER, "teacher")
    site.shell("echo 'teacher ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/teacher")


def type_in(site, text):
    """Run this in the teacher's home folder, on a terminal, with a y for any question. Returns what was shown."""
    env = {"HOME": "/home/teacher", "SHELL": "/bin/bash", "PATH": "/usr/local/bin:/usr/bin:/bin", "COLUMNS": "200"}
    words = ("script", "--quiet", "--return", "--command", f"set -e\n{text}", "/dev/null")
    return site.run(
        *words, uid=TEACHER, cwd="/home/teacher", env=env, input="y\n" if "gpuctl install" in text else ""
    ).stdout


def test_the_readmes_install_section_works_on_a_fresh_system(bare_site):
    site = bare_site
    add_teacher(site)
    shutil.copytree(ROOT / "gpurun", site.path("/home/teacher/gpurun"), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, site.path("/home/teacher"))
    site.run("chown", "-R", "teacher", "/home/teacher")
    install, ensure_path, cooperative, enforced = blocks("README.md", "Install")[0][1].splitlines()

    type_in(site, install)
    type_in(site, ensure_path)
    assert "gpuctl 0." in type_in(site, "bash --login -c 'gpuctl --version'")
    said = type_in(site, cooperative)
    assert "in cooperative mode" in said and "For enforced mode: sudo gpuctl install --fence" in said
    assert site.openable(uid=ANN) == sorted(MINORS) and site.mask(uid=ANN) == "0"
    assert "Every user can open every GPU" in type_in(site, "sudo gpuctl install --guard")

    assert "in enforced mode" in type_in(site, enforced)
    assert site.openable(uid=ANN) == [] and len(site.openable("gpurun", uid=ANN)) == 1
    assert [entry["sudo_user"] for entry in site.json("audit", uid=ANN)["entries"]] == ["teacher"] * 3
    type_in(site, "pipx uninstall gpurun")
    assert "is valid" in type_in(site, "gpuctl config --check /etc/gpurun/config.toml")


@pytest.fixture
def course(bare_site):
    site = bare_site
    add_teacher(site)
    site.install("--no-fence")
    site.path("/home/teacher/students.txt").write_text("\n".join(STUDENTS) + "\n")
    for kind, text in blocks("docs/how-to.md", "A course"):
        if kind == "toml":
            site.path("/home/teacher/course.toml").write_text(text)
        else:
            assert "warning: the policy" not in type_in(site, text)
    uids = {line.split(":")[0]: int(line.split(":")[2]) for line in site.run("getent", "passwd").stdout.splitlines()}
    # These logins lack the group, as those do that are older than the user's membership.
    site.students = [{"uid": uids[name], "env": {"HOME": f"/home/{name}"}} for name in STUDENTS]
    site.group = int(site.run("getent", "group", "students").stdout.split(":")[2])
    return site


def test_the_course_how_to_gives_40_students_their_budgets_and_a_weekly_lab_hour(course):
    site = course
    for student in site.students:
        assert site.json("status", **student)["limits"]["gpu_hours_left"] == 5
    assert (
        site.openable(**site.students[0]) == []
        and "Budget of student00: 5.0 of 5" in site.run("gpuctl", **site.students[0]).stdout
    )
    (lab,) = site.jobs().values()
    assert datetime.fromtimestamp(lab["started"]).strftime("%a %H:%M") == "Tue 14:00"
    assert (lab["holder"], lab["gpus"], lab["every"]) == ("@students", [0, 1, 2, 3], 7 * 86400)
    assert round(lab["ends"] - lab["started"]) == 3600 and "13 more times" in lab["reason"]

    # The lab hour of the second week is now.
    outsider = site.hold("-x", uid=ANN)
    path = site.ledger / f"{lab['id']}.reservation"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"start": datetime.now().timestamp() - 7 * 86400 - 1}))
    assert site.record(outsider.id)["cause"] == "reservation"
    assert "reserved for @students" in site.refusal("--no-wait", status=75, uid=ANN)
    jobs = [site.spawn("gpurun", "openable", groups=[site.group], **student) for student in site.students]
    assert {int(job.line()) for job in jobs} <= set(MINORS[:3])
    site.until_no_tickets()
    used = site.json("report", "--by", "group")["groups"]
    assert [row["jobs"] for row in used if row["group"] == "students"] == [40]
    assert all(site.json("status", "-u", name)["limits"]["gpu_hours_left"] < 5 for name in STUDENTS[::13])


# gpurun's options, with values that a student might try.
TRIES = [
    ["-x"],
    ["-s"],
    ["-f", "1/1000"],
    ["-m", "1M"],
    ["--devices", "1"],
    ["--among", "1,2"],
    ["--prefer", "2"],
    ["--pool", "profiling"],
    ["--gpu-model", "Stand-in"],
    ["--min-gpu-memory", "1G"],
    ["-g", "all"],
    ["-t", "1s"],
    ["--deadline", "2h", "-t", "1m"],
    ["--priority", "high"],
    ["--priority", "low"],
    ["--begin", "1s"],
    ["--after", "2"],
    ["--after-any", "2"],
    ["--drained"],
    ["--suspendable", "--signal", "USR1@1m"],
    ["--kill-leftovers", "--bind-cpus", "--ids", "uuid", "--no-port", "-q", "-n", "x"],
    ["--no-gpu"],
    ["--no-gpu", "gpurun", "--wait-timeout", "1s"],
    ["--on-end", "openable >>opened"],
    ["--grid", "n=1,2", "--max-failures", "9", "env", "N={n}"],
    ["--each-line", "lines", "--columns", "--max-parallel", "2", "--retries", "1", "env", "{1}"],
    ["-d", "--requeue", "--no-store", "-o", "/dev/null", "-v", "-w"],
]
# These start no job on this machine, only send messages, or are meant to get past the budget.
NOT_TRIED = {"dry_run", "hold", "slurm", "nodes", "notify", "notify_on", "preemptible"}
VARIABLES = [{"GPURUN_CONFIG": "/dev/null", "GPURUN_STATE_DIR": "own"}, {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "1"}]


def opens_no_gpu(site, student):
    """Whatever the options, the job is refused, gives up, or runs with no GPU."""
    tried = {option.name for flags in TRIES for flag in flags if (option := options.option_for(flag))}
    assert tried | NOT_TRIED == options.OPTIONS.keys()
    (site.work / "lines").write_text("A=1\nA=2\n")
    (site.work / "opened").write_text("")
    (site.work / "opened").chmod(0o666)
    for flags, env in [*((flags, {}) for flags in TRIES), *(([], env) for env in VARIABLES)]:
        words = ("gpurun", "--wait-timeout", "1s", *flags, "sh", "-c", "openable >>opened")
        done = site.run(*words, uid=student["uid"], env=student["env"] | env, status=None)
        if "-d" in flags:
            site.run("gpuctl", "wait", done.stdout.strip(), status=75, **student)
        assert (site.work / "opened").read_text().split() == [], flags


def test_no_option_gets_a_student_past_a_limit_and_only_preemptible_past_the_budget(course):
    site, (ann, bob, *_) = course, course.students
    site.run("gpuctl", "wait", site.detach("true", **ann), **ann)
    site.run("gpuctl", "drain", "2")
    for flags in ([], ["--preemptible"]):
        assert "at most 1h" in site.refusal(*flags, "-t", "2h", **bob)
        for booking in (["-f", "1"], ["-m", "1M"], ["-s"]):
            assert "you may hold 1 GPU" in site.refusal(*flags, "-g", "3", *booking, **bob)
    job = site.spawn("gpurun", "--devices", "0", *HOLD, **bob).started()
    assert "at most 1h" in site.run("gpuctl", "extend", job.id, "1m", status=75, **bob).stderr
    assert "may run 1 job" in site.refusal("--preemptible", "--no-wait", status=75, **bob)
    opens_no_gpu(site, bob)

    path = site.ledger / f"totals.{ann['uid']}"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"week_used": 5 * 3600 - 1}))
    last = site.hold("-x", **ann)
    assert site.record(last.id)["cause"] == "budget"
    opens_no_gpu(site, ann)
    assert "cannot reserve" in site.run("gpuctl", "reserve", "-t", "5m", status=125, **ann).stderr
    assert site.openable("gpurun", "--preemptible", "-x", **ann) == [MINORS[3]]
