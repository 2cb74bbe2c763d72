"""What is stored of a background job, and what becomes of it when processes die or files go."""

import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness import UNTIL_GO, delete_folder, is_alive, wait_until

NOTE = ("sh", "-c", 'echo "$0" >>order')
SECRET = {"env": {"SECRET": "hunter2"}}


def order(box):
    path = box.work / "order"
    return path.read_text().split() if path.exists() else []


def count_secret(box):
    return sum(path.read_bytes().count(b"hunter2") for path in box.home().rglob("*") if path.is_file())


def kill_dispatcher(box):
    (dispatcher,) = box.helpers("gpurun-dispatch")
    box.signal(dispatcher.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(dispatcher.pid), "the dispatcher to die")


@pytest.mark.slow
def test_after_a_reboot_waiting_jobs_are_held_and_run_as_they_were_submitted(one):
    running = one.detach("sh", "-c", UNTIL_GO)
    script = 'echo "$SECRET $PWD $(umask) $(ulimit -Sn) $(ulimit -Hs) $(nproc)"'
    queued = int(one.shell(f"umask 027; ulimit -Sn 99; taskset -c 0 gpurun -d bash -c '{script}'", **SECRET).stdout)
    kept, dependent = one.detach("--hold", "true"), one.detach("--after", running, "true")
    stack = one.shell("ulimit -Hs").stdout.strip()
    one.power_cut()

    assert one.mask() == "0"
    assert {job_id: job["state"] for job_id, job in one.jobs().items()} == dict.fromkeys((2, 3, 4), "held")
    assert "restarted" in one.run("gpuctl", "wait", queued, status=125).stderr
    assert one.record(running)["outcome"] == "lost: the machine went down"
    (one.work / "go").touch()
    again = one.run("gpuctl", "retry", running).stdout.strip()
    one.run("gpuctl", "release", "--rebooted", cwd="/")
    one.run("gpuctl", "wait", queued, again, dependent)
    assert one.run("gpuctl", "logs", queued).stdout == f"hunter2 {one.work} 0027 99 {stack} 1\n"
    assert list(one.jobs()) == [kept]


@pytest.mark.parametrize("command", [["gpuctl"], ["gpurun", "-w", "true"]])
@pytest.mark.slow
def test_the_queue_goes_on_at_the_next_command_after_all_its_processes_were_killed(one, command):
    lost = one.detach("sleep", "600")
    for name in "abcd":
        one.detach(*NOTE, name)
    one.kill_all()
    one.run(*command)
    wait_until(lambda: order(one) == [*"abcd"], "the jobs to run")
    assert one.record(lost)["cause"] == "lost"


@pytest.mark.slow
def test_a_dead_dispatcher_is_replaced_and_no_exit_status_is_lost(one):
    running = one.detach("sh", "-c", f"{UNTIL_GO}; exit 9")
    for name in "abcde":
        one.detach(*NOTE, name)
    kill_dispatcher(one)
    (one.work / "go").touch()
    wait_until(lambda: order(one) == [*"abcde"], "the jobs to run")
    one.run("gpuctl", "wait", running, status=9)
    assert len(one.json("history")["jobs"]) >= 5


def test_a_job_whose_supervisor_is_killed_is_not_run_again_while_it_lives(two):
    job_id = two.detach("--retries", "1", "sh", "-c", f"echo x >>order; {UNTIL_GO}")
    two.until(lambda: order(two), "it to start")
    (supervisor,) = two.helpers("gpurun-detached")
    two.signal(supervisor.pid, signal.SIGKILL)
    two.run("gpuctl", "wait", two.detach("true"))
    (two.work / "go").touch()
    two.run("gpuctl", "wait", two.detach("--after", job_id, "true"))
    assert order(two) == ["x"]


@pytest.mark.slow
def test_two_logins_never_both_start_a_job(four):
    four.shell("for n in $(seq 12); do gpurun -d --hold sh -c 'echo $0 >>order' $n; done")
    four.power_cut()
    logins = [four.spawn("gpuctl", "release", "--all", env={"PYTHONPATH": f"/login{number}"}) for number in range(3)]
    assert [login.wait(60) for login in logins] == [0] * 3
    four.run("gpuctl", "wait", "1-12")
    assert sorted(map(int, order(four))) == list(range(1, 13))


@pytest.mark.parametrize(
    "inside",
    [
        ["env", "JOB_ID=7"],
        ["setpriv", "--no-new-privs"],
        pytest.param(["unshare", "-m"], marks=pytest.mark.root),
    ],
    ids=["allocation", "sandbox", "container"],
)
@pytest.mark.slow
def test_a_job_from_a_container_or_an_allocation_does_not_run_outside_it(one, inside):
    one.run("gpuctl", "wait", one.run(*inside, "gpurun", "-d", "false").stdout.strip(), status=1)
    one.hold()
    job_id = int(one.run(*inside, "gpurun", "-d", *NOTE, "ran").stdout)
    one.kill_all()
    assert one.jobs()[job_id]["state"] == "held"
    assert "another container" in one.run("gpuctl", "release", "--all").stderr
    assert "another container" in one.run("gpuctl", "retry", 1, status=125).stderr
    one.run("gpuctl", "wait", one.detach("true"))
    assert (order(one), one.jobs()[job_id]["state"]) == ([], "held")
    one.run("gpuctl", "release", "--here", job_id)
    one.run("gpuctl", "wait", job_id)


@pytest.mark.slow
def test_an_environment_is_stored_once_and_privately_and_is_erased_on_success_or_after_a_week(one):
    ids = [one.detach("--hold", word, **SECRET) for word in ("true", "true", "false")]
    assert count_secret(one) == 1
    assert [os.stat(path).st_mode & 0o777 for path in (one.spool(), one.spool().parent)] == [0o600, 0o700]
    one.run("gpuctl", "release", *ids)
    one.run("gpuctl", "wait", *ids, status=1)
    assert count_secret(one) == 1
    with closing(sqlite3.connect(one.spool(), timeout=60)) as spool, spool:
        spool.execute("UPDATE jobs SET ended = ended - 7 * 86400")
    assert "over a week ago" in one.run("gpuctl", "retry", ids[2], status=125).stderr
    assert count_secret(one) == 0
    one.run("gpuctl", "wait", one.detach("true", **SECRET))
    assert count_secret(one) == 0


@pytest.mark.parametrize("flags", [[], ["--grid", "n=1"]])
@pytest.mark.slow
def test_a_job_that_is_not_stored_runs_but_is_lost_with_its_dispatcher(one, flags):
    words = ("--no-store", "--hold", *flags, "sh", "-c", 'echo "$SECRET" >>order', "{n}", "--token=hunter2")
    first, second = one.detach(*words, **SECRET), one.detach(*words, **SECRET)
    assert count_secret(one) == 0
    one.run("gpuctl", "release", first)
    one.run("gpuctl", "wait", first)
    assert order(one) == ["hunter2"]
    one.kill_all()
    assert "not stored" in one.run("gpuctl", "wait", second, status=125).stderr
    assert "Submit it again" in one.run("gpuctl", "retry", second, status=125).stderr


@pytest.mark.root
def test_without_a_state_folder_a_job_is_kept_in_memory_with_a_warning(bare_site):
    gpurun = Path(sys.executable).with_name("gpurun")
    done = bare_site.run(
        gpurun, "-d", "-o", "out", "printenv", "SECRET", env={"HOME": "/dev/null", "SECRET": "hunter2"}
    )
    assert "in memory only" in done.stderr
    bare_site.until(lambda: (bare_site.work / "out").read_text() == "hunter2\n", "the job to run")
    (spool,) = bare_site.path("/var/tmp/gpurun-spool-0").glob("*.sqlite")
    assert b"hunter2" not in spool.read_bytes()


@pytest.mark.parametrize("command", [["gpuctl"], ["gpurun", "-d", "true"]])
@pytest.mark.parametrize("offset", [0, 4096])
@pytest.mark.slow
def test_a_damaged_spool_is_set_aside_with_a_message(one, command, offset):
    job_id = one.detach("--hold", "echo", "queued")
    one.kill_all()
    data = one.spool().read_bytes()
    damaged = data[:offset] + b"junk" * 8000 + data[offset + 32000 :]
    one.spool().write_bytes(damaged)
    said = one.run(*command).stderr
    (kept,) = one.spool().parent.glob("*.damaged-*[0-9a-f]")
    assert str(kept) in said and kept.read_bytes() == damaged
    assert (one.record(job_id)["cause"], one.record(job_id)["command"]) == ("lost", "echo queued")
    one.run("gpuctl", "wait", one.detach("true"))


@pytest.mark.slow
def test_a_spool_that_is_newer_or_that_others_can_write_is_left_alone(one):
    one.detach("--hold", "true")
    one.kill_all()
    one.spool().chmod(0o666)
    assert "others can write" in one.refusal("-d")
    one.spool().chmod(0o600)
    with closing(sqlite3.connect(one.spool())) as spool:
        spool.execute("PRAGMA user_version = 99")
    before = one.spool().read_bytes()
    assert "newer gpurun" in one.refusal("-d")
    assert "newer gpurun" in one.run("gpuctl").stderr
    assert one.spool().read_bytes() == before


@pytest.mark.slow
def test_jobs_outlast_the_deletion_of_the_state_folder(one):
    holder = one.hold()
    ids = [one.detach("echo", name) for name in "abcd"]
    delete_folder(one.home())
    holder.finish()
    one.run("gpuctl", "wait", *ids)
    assert [one.run("gpuctl", "logs", job_id).stdout for job_id in ids] == ["a\n", "b\n", "c\n", "d\n"]


@pytest.mark.slow
def test_a_job_whose_id_is_issued_again_is_renumbered_and_held(one):
    one.hold()
    one.detach(*NOTE, "a")
    one.detach("--after", 2, *NOTE, "b")
    one.kill_all()
    delete_folder(one.ledger)
    (one.folder / ".ledger.backup").unlink()
    one.shell("gpurun true; gpurun true")
    one.until_removed(2)
    jobs = one.jobs()
    assert (jobs[4]["state"], jobs[3]["reason"]) == ("held", "job 4 must succeed first")
    one.run("gpuctl", "release", 4)
    one.run("gpuctl", "wait", 3)
    assert order(one) == ["a", "b"]


@pytest.mark.slow
def test_a_script_whose_folder_is_replaced_runs_from_the_new_one_or_the_folder_is_named(one):
    def write_script(text):
        (one.work / "sub").mkdir()
        (one.work / "sub/run").write_text(f"#!/bin/sh\necho {text}\n")
        (one.work / "sub/run").chmod(0o755)

    write_script("old")
    holder = one.hold()
    foreground = one.spawn("gpurun", "-w", "./run", cwd=one.work / "sub")
    one.until_said(foreground, "is waiting")
    job_id = one.detach("./run", cwd=one.work / "sub")
    delete_folder(one.work / "sub")
    holder.finish()
    assert foreground.wait(60) == 127 and "its folder has been replaced" in foreground.said
    one.run("gpuctl", "wait", job_id, status=127)
    assert f"cannot enter {one.work}/sub" in one.run("gpuctl", "logs", job_id).stdout
    write_script("new")
    one.run("gpuctl", "wait", one.run("gpuctl", "retry", job_id).stdout.strip())
    assert one.run("gpuctl", "logs").stdout == "new\n"


def test_a_directory_and_an_output_that_have_no_usable_path_still_work(one):
    script = "mkdir gone; cd gone; rmdir ../gone; gpurun -d -o /dev/fd/3 echo piped 3>&1 >/dev/null | cat"
    assert one.shell(script).stdout == "piped\n"


@pytest.mark.slow
def test_jobs_wait_for_a_gpu_that_cannot_be_read_and_hold_up_no_others(two):
    needing = [two.detach("--hold", "-g", "2", "true") for _ in range(2)]
    other = two.detach("--hold", "true")
    two.gpus[1].lost = True
    two.hardware.save()
    two.run("gpuctl", "release", "--all")
    two.run("gpuctl", "wait", other)
    assert [job["state"] for job in two.jobs().values()] == ["waiting"] * 2
    two.gpus[1].lost = False
    two.hardware.save()
    two.run("gpuctl", "wait", *needing)


@pytest.mark.slow
def test_two_logins_go_on_with_one_spool_after_its_deletion_and_run_nothing_twice(one):
    holder = one.hold()
    for name in "abcdvwxy":
        one.detach(*NOTE, name, env={"PYTHONPATH": f"/login{name < 'v'}", "SECRET": "hunter2"})
    delete_folder(one.home())
    holder.finish()
    one.run("gpuctl", "wait", "2-9")
    assert (sorted(order(one)), one.jobs(), count_secret(one)) == ([*"abcdvwxy"], {}, 0)


@pytest.mark.slow
def test_a_job_that_cannot_be_offered_holds_up_no_other(two):
    lingering = two.detach("--retries", "1", "sh", "-c", f"({UNTIL_GO}) & exit 1")
    two.until_state(lingering, "lingering")
    sweep = two.detach("--hold", "--grid", "n=1", "echo", "{n}")
    kill_dispatcher(two)
    (folder,) = (path for path in two.log_path().parent.glob("2*") if path.is_dir())
    folder.rmdir()
    folder.touch()
    two.run("gpuctl", "release", sweep)
    two.run("gpuctl", "wait", two.detach("--begin", "2s", "true"), two.detach("true"))
    assert "paused" in two.jobs()[sweep]["reason"]
    folder.unlink()
    two.run("gpuctl", "wait", sweep)


def test_a_job_whose_output_folder_has_gone_runs_with_another_log(one):
    (one.work / "out").mkdir()
    job_id = one.detach("--hold", "-o", "out/log", "echo", "ran")
    delete_folder(one.work / "out")
    one.run("gpuctl", "release", job_id)
    one.run("gpuctl", "wait", job_id)
    assert one.run("gpuctl", "logs", job_id).stdout.endswith("so the output is here instead.\nran\n")


@pytest.mark.slow
def test_after_does_not_take_the_result_of_an_earlier_job_with_the_same_id(one):
    one.run("gpuctl", "wait", one.detach("true"))
    one.kill_all()
    delete_folder(one.ledger)
    (one.folder / ".ledger.backup").unlink()
    holder = one.hold()
    dependent = one.detach("--after", holder.id, "--no-gpu", "true")
    one.run("gpuctl", "cancel", holder.id)
    assert (holder.id, one.record(dependent)["cause"]) == (1, "dependency")


def test_older_jobs_are_listed_again_even_if_a_submission_follows_the_ledgers_deletion(one):
    ids = [one.detach("--begin", "1h", "true") for _ in range(2)]
    ids.append(int(one.shell(f"rm -rf {one.ledger}; gpurun -d --begin 1h true").stdout))
    one.until(lambda: list(one.jobs()) == ids, "all three to be listed")


@pytest.mark.slow
def test_a_command_that_dies_between_the_spool_and_the_ledger_is_completed_by_the_next(one):
    job_id = one.detach("--hold", "true")
    one.kill_all()
    one.run("gpuctl")
    env = one.patched("import os, gpurun.background.steering as s; s.Steering.apply = lambda *_: os._exit(9)")
    one.run("gpuctl", "cancel", job_id, status=9, env=env)
    assert "cancelled" in one.run("gpuctl", "wait", job_id, status=125).stderr


@pytest.mark.slow
def test_every_process_exits_when_the_folder_of_the_ledger_is_gone_for_good(one):
    (one.work / "sandbox").mkdir()
    one.detach("--begin", "1h", "true", env={"GPURUN_STATE_DIR": str(one.work / "sandbox/ledger")})
    delete_folder(one.work / "sandbox")
    wait_until(lambda: not one.helpers("gpurun-dispatch") and not one.helpers("gpurun-agent"), "them to exit")
