"""`gpuctl install` and `uninstall`, each in a mount namespace and a cgroup of the test's own."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from enforced_site import ANN, BOB, GPUCTL, MINORS, PYTHON
from harness import BASH_COMPLETION, UNTIL_GO, Terminal

from gpurun import __version__, paths

pytestmark = pytest.mark.root
EVERY_GPU = sorted(MINORS)


def described(path):
    """The mode, owner and content of a file, or None if there is none."""
    if not os.path.lexists(path):
        return None
    content = None
    if path.is_symlink():
        content = os.readlink(path)
    elif path.is_file():
        content = path.read_bytes()
    return path.lstat().st_mode, path.lstat().st_uid, content


def snapshot(site):
    """All that has been written over the machine's own files, and the cgroups."""
    layers = site.path(f"{site.folder}/layers")
    changed = {}
    for path in (path for top in ("usr", "etc", "var") for path in (layers / top).rglob("*")):
        inside = Path("/", path.relative_to(layers))
        if described(path) != described(inside):  # An overlay keeps its copy of whatever was once touched.
            changed[inside] = described(path)
    return changed, sorted(path.name for path in site.cgroup("").rglob("*") if path.is_dir())


@pytest.mark.slow
def test_it_shows_what_it_will_change_and_asks(bare_site):
    site, before = bare_site, snapshot(bare_site)
    plan = " ".join(site.run(GPUCTL, "install", "--dry-run").stdout.split())
    for part in (f"{paths.LAUNCHER}, setuid root", f"in cgroup {site.scope}", "nvidia-smi and nvcc -arch=native"):
        assert part in plan
    assert "add --yes" in site.run(GPUCTL, "install", status=125).stderr
    terminal = Terminal(site, GPUCTL, "install", rows=50)
    terminal.expect("Go ahead?")
    terminal.type("\n")
    assert terminal.process.wait(60) == 1
    assert snapshot(site) == before

    terminal = Terminal(site, GPUCTL, "install", rows=50)
    terminal.expect("Go ahead?")
    terminal.type("y\n")
    terminal.expect("installed.")
    assert set(site.manifest["files"]) <= set(plan.split())
    assert "sudo /usr/local/bin/gpuctl uninstall" in site.run("gpuctl", "uninstall", uid=ANN, status=125).stderr


@pytest.mark.slow
def test_uninstall_puts_everything_back(bare_site):
    site = bare_site
    site.path("/usr/local/bin/gpurun").symlink_to("/opt/old/gpurun")
    site.path("/usr/local/bin/gpuctl").write_text("an earlier gpuctl")
    site.path("/etc/environment").write_text("LANG=C")
    before = snapshot(site)
    site.install("--guard", umask=0o077)
    assert site.path("/etc/environment").read_text().startswith("CUDA_INJECTION64_PATH=/usr/local/lib/gpurun/")
    site.run("gpuctl", "doctor", uid=ANN)
    site.install()
    assert site.manifest["guard"] and site.openable(uid=ANN) == []
    site.until(lambda: not (site.cgroup("gpurun-keepers") / "cgroup.procs").read_text(), "the doctor's helpers to end")
    site.run("gpuctl", "uninstall", "--yes")
    assert snapshot(site) == before
    assert site.openable(uid=ANN) == EVERY_GPU


@pytest.mark.slow
def test_uninstall_waits_for_the_jobs_and_keeps_their_history(site):
    job = site.hold(uid=ANN)
    assert "gpuctl cancel 1" in site.run("gpuctl", "uninstall", "--yes", status=125).stderr
    job.finish()
    site.record(1)
    site.run("gpuctl", "drain", "all")
    site.run("gpuctl", "uninstall", "--yes")
    assert f'"uid": {ANN}' in site.run(GPUCTL, "history", "--json").stdout
    assert site.run(GPUCTL.replace("gpuctl", "gpurun"), "printenv", "GPURUN_JOB").stdout == "2\n"
    assert not list(site.ledger.glob("drains*"))
    assert [path.name for path in site.path("/var/lib").glob("*gpurun*")] == ["gpurun"]


@pytest.mark.slow
def test_the_scope_can_change_under_running_jobs_and_launches(site):
    job = site.shell_in_job("--devices", "0", uid=ANN)
    site.cgroup("other").mkdir()
    site.policy_file.write_text(f'[enforce]\nscope = "{site.scope}/login"')
    compiler = site.work / "cc"
    compiler.write_text(f'#!/bin/sh\ntouch compiling; {UNTIL_GO}; exec cc "$@"\n')
    compiler.chmod(0o755)
    installer = site.spawn(GPUCTL, "install", "--yes", env={"CC": str(compiler)})
    site.until((site.work / "compiling").exists, "the install to be under way")
    meanwhile = site.shell_in_job("--devices", "1", uid=BOB)
    (site.work / "go").touch()
    assert installer.wait(60) == 0
    assert (job.ask("openable"), meanwhile.ask("openable"), site.openable(uid=ANN)) == ("5", "0", [])
    assert site.openable(uid=ANN, cgroup="other") == EVERY_GPU


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", [False, True])
def test_a_failure_half_way_rolls_back(bare_site, upgrade):
    site = bare_site
    if upgrade:
        site.install_as_before()
    before = snapshot(site)
    compiler = site.work / "cc"  # The launcher is built after nearly everything else has been written.
    for failure, message in (("exit 1", "could not be compiled"), (f"kill -{signal.SIGINT} $PPID", "interrupted")):
        compiler.write_text(f'#!/bin/sh\ncase "$*" in *launcher*) {failure};; *) exec cc "$@";; esac\n')
        compiler.chmod(0o755)
        said = site.install("--guard", env={"CC": str(compiler)}, status=125).stderr
        assert message in said and "put back as it was" in said
        assert snapshot(site) == before
    assert site.openable(uid=ANN) == ([] if upgrade else EVERY_GPU)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--no-fence"], ["--fence", "--guard"]])
def test_a_second_install_changes_nothing_and_says_so_unless_a_piece_differs(bare_site, flags):
    def changes():
        return "nothing was changed" not in site.install(*flags).stderr

    site = bare_site
    assert changes()
    before = snapshot(site)
    said = site.run("gpuctl", "install").stderr  # From root's copy, and with no terminal to ask on.
    assert f"installed already: gpurun {__version__} in {'enforced' if '--fence' in flags else 'cooperative'}" in said
    assert not changes() and snapshot(site) == before

    damage = ["echo >>{release}/gpurun/codec.py", "chmod 600 /usr/local/bin/gpurun"]
    if "--fence" in flags:
        damage += [f"chmod u-s {paths.LAUNCHER}", "echo 'max_requests = 9' >>/etc/gpurun/config.toml"]
    for command in damage:
        site.shell(command.format(release=site.manifest["release"]))
        assert changes(), command
    if "--fence" in flags:
        site.power_cut()
        assert changes()
    assert not changes()


@pytest.mark.slow
def test_the_old_history_is_copied_once_and_nobody_can_add_to_it_afterwards(bare_site):
    def names():
        return [job["name"] for job in site.json("history")["jobs"]]

    site = bare_site
    site.install("--no-fence")
    site.run("gpurun", "-n", "real", "true", uid=ANN)
    site.until(lambda: names() == ["real"], "the job's record")
    site.install("--fence")
    path = site.path(f"/var/tmp/gpurun/history.{ANN}")
    forged = json.loads(path.read_text()) | {"id": 99, "name": "forged", "started": 1e9}
    path.write_text(path.read_text() + json.dumps(forged) + "\n")
    site.install("--force")
    assert names() == ["real"] and site.json("report", uid=BOB)["total"]["gpu_hours"] < 1
    assert "no job 99" in site.run("gpuctl", "show", 99, status=125).stderr

    site.run("gpurun", "-n", "enforced", "true", uid=ANN)
    site.until(lambda: not site.jobs(), "the job to end")
    for flag in ("--no-fence", "--fence"):
        site.install(flag)
    assert names() == ["real", "enforced"]


@pytest.mark.slow
def test_a_user_cannot_stop_the_install_or_inflate_the_history_through_the_old_ledger(bare_site):
    site = bare_site
    site.run("touch", "/var/tmp/gpurun", uid=ANN)
    for flag in ("--fence", "--no-fence"):
        site.install(flag)
    site.run("rm", "/var/tmp/gpurun", uid=ANN)
    site.run("gpurun", "true", uid=ANN)
    site.until(lambda: site.json("history")["jobs"] and not site.jobs(), "the job's record")
    site.shell(f"cd /var/tmp/gpurun && ln history.{ANN} history.{ANN}.1", uid=ANN)
    site.install("--fence")
    assert len(site.json("history")["jobs"]) == 1


def test_doctor_does_not_take_a_broken_policy_for_a_changed_one(site):
    site.drop_in("broken.toml", "[policy")
    said = site.run("gpuctl", "doctor", uid=ANN, status=1).stdout
    assert "not valid TOML" in said and "[enforce]" not in said


def test_what_others_can_write_is_refused(bare_site):
    site = bare_site
    own = site.path("/usr/local/bin/python-of-mine")
    shutil.copy(os.path.realpath(PYTHON), own)
    os.chown(own, ANN, ANN)
    assert f"belongs to {ANN}" in site.install("--python", "/usr/local/bin/python-of-mine", status=125).stderr
    library = site.run(PYTHON, "-c", "import json; print(json.__file__)").stdout.strip()
    site.run("chmod", "g+w", library)
    assert f"{library} can be written by its group" in site.install("--python", PYTHON, status=125).stderr
    site.run("chmod", "g-w", library)
    site.path("/usr/local/lib/gpurun").symlink_to(site.work)
    assert "can be written by anyone" in site.install(status=125).stderr
    assert not list(site.work.glob("releases"))


def test_doctor_notices_a_piece_that_was_changed(site):
    site.run("chmod", "o+w", f"{site.manifest['release']}/gpurun/codec.py")
    site.run("rm", "/etc/cron.d/gpurun")
    site.configure("", "max_requests = 9")
    said = " ".join(site.run("gpuctl", "doctor", uid=ANN, status=1).stdout.split())
    for part in ("codec.py can be written by anyone", "/etc/cron.d/gpurun is missing", "has changed since the install"):
        assert part in said


@pytest.mark.slow
def test_an_upgrade_goes_on_under_running_jobs_and_older_copies_find_it(site):
    job, old = site.shell_in_job("--devices", "2", "-t", "1h", uid=ANN), site.manifest["release"]
    waiter = site.queue("--devices", "2", uid=BOB)
    site.install("--force")
    site.run("gpuctl", "install", "--yes", "--force")
    assert site.manifest["release"] != old
    assert (job.ask("openable"), site.openable(uid=ANN)) == ("3", [])
    own_copy = (PYTHON, "-c", "from gpurun.cli.entry import gpurun; gpurun()")
    assert site.openable(*own_copy, "--devices", "0", uid=BOB, env={"PYTHONPATH": old}) == [5]
    site.run("gpuctl", "cancel", job.id, uid=ANN)
    waiter.started().finish()
    site.until(lambda: not site.jobs(), "the queue to empty")
    site.install("--force")
    assert len(list(site.path(f"{paths.HOME}/releases").iterdir())) == 2


@pytest.mark.slow
def test_the_guard_alone_and_then_the_fence_with_jobs_from_cooperative_mode(bare_site):
    site = bare_site
    site.install("--no-fence", "--guard")
    assert not site.path(paths.LAUNCHER).exists() and site.openable(uid=ANN) == EVERY_GPU
    site.run("gpurun", "-n", "from before", "true", uid=BOB)
    login = ("sh", "-c", '. /etc/profile.d/gpurun.sh; exec "$@"', "sh")
    running = site.spawn(*login, PYTHON, "cuda_job.py", uid=ANN)
    running.line()
    waiter = site.queue("--devices", "0", uid=BOB)
    site.run("gpuctl", "drain", "3", "--reason", "fan")
    site.run("gpuctl", "reserve", "-t", "1h", "--devices", "2", uid=BOB)

    plan = " ".join(site.install("--fence").stdout.split())
    assert "queue has 2 jobs" in plan and f"reservation 4 of GPU 2 for {BOB}" in plan
    assert site.openable(uid=ANN) == []
    assert "from before enforced mode" in site.run("gpuctl", "cancel", 2, uid=ANN, status=125).stderr
    assert site.states(uid=BOB) == ["unmanaged", "idle", "reserved", "drained"]
    assert site.json("history", uid=ANN)["jobs"][0]["name"] == "from before"
    running.finish()
    assert waiter.started().id > 4
    assert site.ticket(waiter.id)["uid"] == BOB


@pytest.mark.slow
def test_it_installs_before_the_driver_has_made_its_nodes(bare_site):
    site = bare_site
    site.shell("rm /dev/nvidia* /usr/lib/libnvidia-ml.so.1")
    site.install()
    site.make_nodes()
    assert site.openable(uid=ANN) == []


def test_manual_pages_and_completions_are_where_the_shells_look(site):
    assert "install" in site.path("/usr/local/share/man/man1/gpuctl.1").read_text()
    if os.path.exists(BASH_COMPLETION):
        bash = f". {BASH_COMPLETION}; _completion_loader gpuctl; complete -p gpuctl"
        assert "_gpuctl" in site.shell(bash, uid=ANN).stdout
    if shutil.which("fish"):
        assert "uninstall" in site.run("fish", "-c", "complete -C 'gpuctl unin'", uid=ANN).stdout
    if shutil.which("zsh"):
        terminal = Terminal(site, "zsh", "-f", uid=ANN)
        terminal.type("autoload compinit; compinit -uD; echo ready$?\n")
        terminal.expect("ready0")
        terminal.type("gpuctl unin\t")
        terminal.expect("gpuctl uninstall")


def test_the_install_warns_before_it_fences_a_gpu_that_drives_a_display(bare_site):
    assert "display" not in bare_site.install("--dry-run").stdout
    bare_site.gpus[2].display = True
    bare_site.hardware.save()
    assert "GPU 2 drives a display" in bare_site.install("--dry-run").stdout
    assert "display" not in bare_site.install("--dry-run", "--no-fence").stdout


def test_roots_keeper_follows_drop_in_files_and_only_those_that_root_alone_can_change(site):
    site.gpus[0].recovery_action = 1
    site.hardware.save()
    site.refusal("--devices", "0", status=75, uid=ANN)
    path = site.drop_in("health.toml", "[policy]\nignore_health = [0]")
    assert site.openable("gpurun", "--prefer", "0", uid=ANN) == [site.gpus[0].minor]
    for changed, mode in ((path, 0o644), (path.parent, 0o755)):
        changed.chmod(mode | 0o022)
        assert "others than root" in site.refusal(uid=ANN)
        changed.chmod(mode)
