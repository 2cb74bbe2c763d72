"""Version 0.1.0, installed from git history, beside the working tree."""

import os
import re

import pytest
from copies import FIRST_RELEASE, Copy, public_python
from enforced_site import ANN, BOB
from harness import CUDA_JOB, UNTIL_GO
from switching import ask, set_driver, step, suspendable, works

# Fails if another job is on the same GPU, and otherwise leaves a line that says which GPU it had.
ALONE = (
    'mkdir "on.$CUDA_VISIBLE_DEVICES" && sleep 0.1 && rmdir "on.$CUDA_VISIBLE_DEVICES" && echo $CUDA_VISIBLE_DEVICES'
)


@pytest.fixture(scope="session")
def release(shared_folder):
    return Copy(shared_folder / "release", FIRST_RELEASE)


@pytest.fixture
def old(release):
    """Options that make a command of the test use the release."""
    return {"env": release.env}


@pytest.fixture(params=["old first", "new first"])
def versions(request, old):
    return (old, {}) if request.param == "old first" else ({}, old)


def test_the_two_are_different_versions(one, old):
    assert one.run("gpurun", "--version", **old).stdout == "gpurun 0.1.0\n" != one.run("gpurun", "--version").stdout


def test_jobs_of_both_versions_never_share_a_gpu(two, old):
    jobs = [two.spawn("gpurun", "-w", "sh", "-c", ALONE, **options) for _ in range(6) for options in (old, {})]
    assert {job.line() for job in jobs} == {"0", "1"}
    assert [job.finish() for job in jobs] == [0] * 12
    two.until(lambda: sorted(two.history()) == list(range(1, 13)), "twelve jobs with ids of their own")


@pytest.mark.slow
def test_each_sees_waits_behind_extends_and_cancels_the_others_jobs(one, versions):
    first, second = versions
    holder = one.hold("-n", "resnet", "-t", "1h", **first)
    assert '"resnet"' in one.refusal(status=75, **second)
    one.run("gpuctl", "extend", holder.id, "1h", **second)
    assert one.jobs(**first)[holder.id]["time_limit"] == 7200
    waiter, last = one.queue(**second), one.queue(**first)
    for viewer in versions:
        assert [job["state"] for job in one.jobs(**viewer).values()] == ["running", "waiting", "waiting"]

    one.run("gpuctl", "cancel", last.id, **second)
    assert last.wait(60) == 125
    assert not waiter.has_output
    one.run("gpuctl", "cancel", holder.id, **second)
    waiter.started()
    one.run("gpuctl", "cancel", waiter.id, **first)
    one.record(waiter.id)
    for viewer in versions:
        assert [job["cause"] for job in one.json("history", **viewer)["jobs"]] == ["cancelled"] * 3


@pytest.mark.slow
def test_what_the_release_stored_is_read_whole(four, old):
    four.run("gpurun", "-n", "good", "-g", "2", "true", **old)
    four.run("gpuctl", "wait", four.detach("-m", "4G", "sh", "-c", "exit 3", **old), status=3, **old)
    four.run("gpuctl", "release", four.run("gpuctl", "reserve", "-t", "1h", **old).stdout.strip(), **old)
    four.run("gpuctl", "reserve", "-t", "2h", "--devices", "1", "-n", "class", **old)
    four.run("gpuctl", "drain", "3", "--reason", "fan", **old)

    def read(**options):
        (reservation,) = four.jobs(**options).values()
        kept = {key: reservation[key] for key in ("id", "user", "name", "state", "uuids", "holder")}
        gpus = [(gpu["state"], gpu["reason"]) for gpu in four.json("status", **options)["gpus"]]
        return four.json("history", **options)["jobs"], kept, round(reservation["ends"] - reservation["started"]), gpus

    history, reservation, length, gpus = read()
    old_history, *old_rest = read(**old)
    assert [reservation, length, gpus] == old_rest
    assert [{key: job[key] for key in old_history[0]} for job in history] == old_history
    assert [(job["cause"], job["exit_status"]) for job in history][1:] == [("exited", 3), ("released", None)]
    assert (reservation["name"], length, gpus[3]) == ("class", 7200, ("drained", "is drained: fan"))
    assert four.hold().id == reservation["id"] + 1


@pytest.fixture
def upgradable(two):
    """The release, in a folder of this test's own, which is all that the test's commands can find."""
    copy = Copy(two.folder / "copy", FIRST_RELEASE)
    two.env |= copy.env
    return copy


@pytest.mark.slow
def test_a_guard_and_a_shell_init_file_of_the_release_work_after_an_upgrade_in_place(two, upgradable):
    two.shell("gpuctl shell-init bash --guard --wrap printenv > saved.sh")
    upgradable.install()
    two.hold()
    assert two.shell(". ./saved.sh; printenv GPURUN_JOB CUDA_VISIBLE_DEVICES").stdout == "2\n1\n"
    guarded = two.spawn("bash", "-c", '. ./saved.sh; exec "$@"', "bash", *CUDA_JOB)
    assert guarded.line().split()[1:] == [two.gpus[1].uuid[4:]]
    assert two.jobs()[3]["pid"] == guarded.pid


@pytest.mark.slow
def test_jobs_of_the_release_go_on_through_an_upgrade_in_place_and_doctor_names_them(two, upgradable):
    holder, waiters = two.hold("-g", "2"), [two.queue("-g", "2") for _ in range(2)]
    detached = two.detach("-g", "2", "true")
    upgradable.install()
    assert re.findall(r"\b[1-4]\b(?!\.\d)", two.finding("upgrade", "warning")["message"]) == ["1", "2", "3", "4"]
    holder.finish()
    for waiter in waiters:
        waiter.started().finish()
    two.run("gpuctl", "wait", detached)
    two.hold()
    assert not two.finding("upgrade", "warning")


def test_a_python_program_of_the_release_takes_another_lease_after_an_upgrade_in_place(two, upgradable):
    program = "import gpurun, os\nfor _ in 1, 2:\n with gpurun.lease(): print(os.environ['GPURUN_JOB'])\n input()"
    python = two.spawn(public_python(), "-uc", program, env={"PYTHONPATH": str(upgradable.site)})
    assert python.line() == "1"
    two.record(1)
    upgradable.install()
    os.write(python.stdin.fileno(), b"\n\n")
    assert (python.line(), python.finish()) == ("2", 0)


def use_the_queue(site, **options):
    """What an ordinary user does through root's keeper."""
    ann, bob = {"uid": ANN, **options}, {"uid": BOB, **options}
    assert site.run("gpurun", "--devices", "1", site.work / "openable", **ann).stdout == "0\n"
    holder = site.hold("--devices", "0", "-t", "1h", **ann)
    site.run("gpuctl", "extend", holder.id, "1h", **ann)
    waiter = site.queue("--devices", "0", **bob)
    site.run("gpuctl", "reserve", "-t", "1h", "--devices", "2", **bob)
    assert site.states(**ann) == ["exclusive", "idle", "reserved", "idle"]
    assert site.jobs(**bob)[holder.id]["time_limit"] == 7200
    assert "belongs to" in site.run("gpuctl", "cancel", holder.id, status=125, **bob).stderr
    site.run("gpuctl", "release", **bob)
    site.run("gpuctl", "cancel", holder.id, **ann)
    waiter.started().finish()
    site.run("gpuctl", "wait", site.detach("sh", "-c", "exit 3", **ann), status=3, **ann)


@pytest.mark.root
@pytest.mark.slow
def test_an_old_client_works_with_a_new_root_keeper(site, old):
    use_the_queue(site, **old)


@pytest.mark.root
@pytest.mark.slow
def test_a_new_client_works_with_an_old_root_keeper_and_refuses_what_that_would_ignore(bare_site, release, public):
    site, new = bare_site, {"env": {"PATH": f"{public()}:/usr/bin:/bin"}}
    site.run(release.bin / "gpuctl", "install", "--yes")
    assert "/0.1.0-" in site.manifest["release"]
    use_the_queue(site, **new)

    before = site.json("history")["jobs"][-1]["id"]
    (site.work / "lines").write_text("a\n")
    for flags in ([], ["-w"], ["-d"], ["--dry-run"], ["--each-line", "lines"]):
        version = "an older gpurun" if flags in (["-d"], ["--each-line", "lines"]) else "0.1.0"
        assert f"{version}, which does not know --prefer" in site.refusal("--prefer", "3", *flags, uid=ANN, **new)
    running = site.hold("--no-port", "--devices", "0", uid=ANN, **new)
    assert running.id == before + 1

    site.install()
    assert site.run("gpurun", "--prefer", "3", site.work / "openable", uid=ANN, **new).stdout == "1\n"
    site.run("gpuctl", "cancel", running.id, uid=ANN)
    assert site.record(running.id)["cause"] == "cancelled"


@pytest.mark.root
@pytest.mark.slow
def test_an_upgrade_of_an_enforced_machine_loses_no_job_and_no_history(bare_site, release):
    site, ann, bob = bare_site, {"uid": ANN}, {"uid": BOB}
    site.run(release.bin / "gpurun", "-n", "cooperative", "true", **ann)
    site.until(lambda: "cooperative" in site.run(release.bin / "gpuctl", "history").stdout, "the job's record")
    site.run(release.bin / "gpuctl", "install", "--yes")
    running = site.shell_in_job("--devices", "0", "-t", "1h", **ann)
    background = site.detach("--devices", "1", "sh", "-c", UNTIL_GO, **bob)
    waiting = site.queue("--devices", "0", **bob)
    queued = site.detach("--devices", "1", "--after", background, "openable", **ann)
    site.run("gpuctl", "reserve", "-t", "1h", "--devices", "2", **bob)
    site.run("gpuctl", "drain", "3")
    before = {job_id: (job["state"], job["uid"]) for job_id, job in site.jobs().items()}

    assert "in enforced mode" in site.install().stderr
    site.drop_in("new.toml", f'[limits.{ANN}]\ngpu_hours_per_week = 9\n[hooks]\njob_start = ["/bin/true"]')
    lab = int(site.run("gpuctl", "reserve", "--devices", "3", "-t", "1s", "--every", "1w").stdout)
    after = {job_id: (job["state"], job["uid"]) for job_id, job in site.jobs(**ann).items()}
    assert after == before | {lab: ("reserved", 0)} and len(before) == 5
    assert site.states() == ["exclusive", "exclusive", "reserved", "drained"]
    assert (running.ask("openable"), site.openable(**ann)) == ("5", [])
    newer = site.queue("--devices", "0", **ann)

    (site.work / "go").touch()
    site.run("gpuctl", "wait", background, queued)
    assert site.run("gpuctl", "logs", queued, **ann).stdout.startswith("0\n")
    assert running.finish() == 0
    site.until(lambda: waiting.has_output or newer.has_output, "a waiter to start")
    for job in sorted((waiting, newer), key=lambda job: not job.has_output):
        assert job.started().finish() == 0
    for job_id in (running.id, waiting.id, newer.id):
        assert site.record(job_id)["cause"] == "exited"
    assert site.history()[1]["name"] == "cooperative" and lab in site.jobs()


def test_the_release_may_use_a_suspended_jobs_gpu_but_never_beside_it(one, old):
    job = suspendable(one, size=512)
    other = one.spawn("gpurun", "-w", *CUDA_JOB, 24_000, **old)
    other.line()
    assert [each["state"] for each in one.jobs(**old).values()] == ["running", "waiting"]
    one.kill_agents()
    ask(job)
    set_driver(one, copy_delay_ms=1500)
    assert not job.has_output and other.finish() == 0
    one.until(lambda: step(one, job) == "restoring", "the job to get its GPU back")
    one.refusal(status=75, **old)
    assert job.line() == "intact"
    one.refusal(status=75, **old)
    assert one.json("history", **old)["jobs"][0]["cause"] == "suspended"


@pytest.mark.slow
def test_a_job_is_suspended_just_once_for_a_waiter_of_the_release(one, old):
    job = suspendable(one)
    other = one.spawn("gpurun", "-w", *CUDA_JOB, **old)
    other.line()
    assert one.jobs()[job.id]["reason"] == "lets job 2 go first"
    other.finish()
    assert works(job) and job.said.count("is suspended") == 1
