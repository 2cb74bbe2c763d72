"""A ledger that has been damaged, and one that several users share."""

import json
import os
import shutil
import signal
import sys

import pytest
from harness import CUDA_JOB, HOLD

A, B, C = 61001, 61002, 61003  # No passwd entry has these.


def test_junk_in_the_ledger_changes_nothing(one):
    one.run("gpurun", "true")
    one.until_removed(1)
    one.until_reading()
    target = one.work / "precious"
    target.write_text("untouched")
    uid = os.geteuid()
    for name in (f"account.{uid}", f"history.{uid}", f"reading.{uid}"):
        (one.ledger / name).unlink()
        (one.ledger / name).symlink_to(target)
    for job_id, content in enumerate(
        [b"", b"\xff\x00", b"[" * 100_000, b'{"version": 1, "gpus": 7}', b"0" * 5_000_000], 10
    ):
        for name in (
            f"{job_id}.json",
            f"{job_id}.lock",
            f"{job_id}.reservation",
            f"account.{job_id}",
            f"drains.{job_id}",
        ):
            (one.ledger / name).write_bytes(content)
    for name in ("20.json", "20.lock", "20.sock", "account.20", "reading.20", "history.20", "config.toml"):
        os.mkfifo(one.ledger / name)
    for name in ("21.json", "22.lock", "history.21"):
        (one.ledger / name).mkdir()
    for name in ("23.json", "23.lock", "23.sock"):
        (one.ledger / name).symlink_to("/dev/zero")
    for name in ("999999999.lock", "9" * 40 + ".json", "².json", "\udcff"):
        (one.ledger / name).touch()

    holder = one.hold(env={"GPURUN_CONFIG": None})
    assert holder.id == 24
    one.refusal(status=75)
    waiter = one.queue()
    holder.finish()
    waiter.started().finish()
    one.record(waiter.id)
    one.run("gpuctl", "report")
    assert target.read_text() == "untouched"


@pytest.mark.parametrize("keeper_dies", [False, True])
@pytest.mark.parametrize("damage", ["truncate", "garbage", "delete", "newer"])
@pytest.mark.slow
def test_a_live_ticket_that_cannot_be_read_still_holds_its_gpu_and_no_other(two, damage, keeper_dies):
    holder = two.hold()
    keeper, path = two.ticket(1)["keeper"], two.ledger / "1.json"
    two.until_state(1, "running")
    two.signal(keeper, signal.SIGKILL if keeper_dies else signal.SIGSTOP)  # A keeper that runs would rewrite it.
    if damage == "delete":
        path.unlink()
    else:
        newer = json.dumps({"version": 99, "gpus": [two.gpus[0].uuid], "job": "elsewhere"})
        path.write_text({"truncate": "", "garbage": '{"version": 1, "gp', "newer": newer}[damage])
    assert two.hold().mask == "1"
    two.refusal("-s", status=75)
    assert two.jobs()[1]["gpus"] == [0]
    if not keeper_dies:
        two.signal(keeper, signal.SIGCONT)
    holder.finish()
    assert two.mask("-w") == "0"


def test_a_torn_line_of_history_loses_that_line_alone(one):
    one.run("gpurun", "true")
    one.record(1)
    with (one.ledger / f"history.{os.geteuid()}").open("a") as history:
        history.write('{"version":1,"id":77,"cau')
    one.run("gpurun", "true")
    one.record(2)
    assert list(one.history()) == [1, 2]


@pytest.mark.parametrize("kind", ["file", "no parent", "fifo mutex", "linked mutex"])
def test_an_unusable_ledger_is_an_error_and_never_a_private_queue(one, kind):
    path = one.work / "missing" / "ledger" if kind == "no parent" else one.ledger
    if kind == "file":
        path.touch()
    elif "mutex" in kind:
        path.mkdir()
        if kind == "fifo mutex":
            os.mkfifo(path / "mutex")
        else:
            (path / "mutex").symlink_to("/dev/null")
    assert str(path) in one.refusal("-w", env={"GPURUN_STATE_DIR": str(path)})


@pytest.mark.slow
def test_a_stuck_mutex_is_an_error_that_names_its_holder(one):
    one.create_ledger()
    hog = "import fcntl, sys; f = open(sys.argv[1], 'r+'); fcntl.lockf(f, fcntl.LOCK_EX, 1); print(flush=True); input()"
    stuck = one.spawn(sys.executable, "-c", hog, one.ledger / "mutex")
    stuck.line()
    assert one.states() == ["idle"]
    assert f"pid {stuck.pid} has kept" in one.refusal()


@pytest.mark.root
def test_a_full_disk_is_an_error_and_still_lets_jobs_end(two):
    two.ledger.mkdir()
    script = """
        mount -t tmpfs -o size=256k tmpfs "$GPURUN_STATE_DIR"; mkfifo gate up
        gpurun sh -c 'echo >up; cat gate' & cat up
        # Replacing a reading frees its page for a moment, so none may be left.
        while cat /dev/zero >>"$GPURUN_STATE_DIR/filler"; rm "$GPURUN_STATE_DIR"/reading.*; do :; done
        gpurun echo ran; echo "full: $?"; gpurun --devices 0 echo ran; echo "held: $?"
        echo >gate; wait; rm "$GPURUN_STATE_DIR/filler"
        gpurun -g 2 echo free
    """
    done = two.run("unshare", "-m", "bash", "-c", script)
    assert done.stdout.split() == ["full:", "125", "held:", "75", "free"]
    assert "No space left on device" in done.stderr


@pytest.mark.root
def test_the_default_ledger_is_shared_and_a_private_tmp_is_refused(one):
    env = {"GPURUN_STATE_DIR": None}
    for name, status in (("plain", 0), ("systemd-private-1-job.service-x", 125)):
        (one.work / name / "tmp").mkdir(parents=True)
        script = f"mount --bind {name}/tmp /var/tmp; umask 077; gpurun true"
        done = one.run("unshare", "-m", "sh", "-c", script, env=env, status=status)
    assert "PrivateTmp" in done.stderr
    assert (one.work / "plain/tmp/gpurun").stat().st_mode & 0o7777 == 0o1777


@pytest.mark.root
@pytest.mark.slow
def test_users_share_one_queue_whatever_their_umask(one):
    one.folder.chmod(0o1777)
    holder = one.hold(uid=A, umask=0o377)
    assert f"job 1 ({A})" in one.refusal(uid=B, status=75)
    second, third = one.queue(uid=B, umask=0o777), one.queue(umask=0o077)
    assert [job["user"] for job in one.jobs(uid=C).values()] == [str(A), str(B), "root"]
    one.kill_keeper(1)
    holder.kill()  # Its ticket stays, as only A can remove it.
    second.started().finish()
    third.started().finish()
    assert one.mask(uid=C) == one.mask(uid=C) == one.mask(uid=A) == "0"
    assert [one.record(job_id)["user"] for job_id in (1, 2, 3)] == [str(A), str(B), "root"]
    assert not (one.ledger / "1.json").exists()


@pytest.mark.root
def test_a_folder_that_others_cannot_write_says_how_to_open_it(one):
    one.ledger.mkdir(0o755)
    assert f"chmod 1777 {one.ledger}" in one.refusal(uid=A)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_no_file_that_may_exist_is_opened_with_o_creat(one):
    """That is the one thing that fs.protected_regular refuses, and it is a setting of the whole machine."""
    trace = one.work / "trace"
    one.run("strace", "-fy", "-e", "trace=%file", "-o", trace, "sh", "-c", "gpurun true; gpurun true; gpuctl")
    creating = [line for line in trace.read_text().splitlines() if "O_CREAT" in line and str(one.ledger) in line]
    assert len(creating) > 5
    assert [line for line in creating if "O_EXCL" not in line] == []


@pytest.mark.root
def test_a_job_in_another_pid_namespace_is_known_by_its_locks(one):
    container = ("unshare", "-pf", "--mount-proc", "sh", "-c")
    holder = one.hold()
    one.kill_keeper(1)
    one.run(*container, "gpurun true", status=75)
    holder.finish()
    inside = one.spawn(*container, 'gpurun "$@"; true', "-", *HOLD).started()
    assert one.jobs()[inside.id]["pid"] is None
    waiter = one.queue()
    inside.finish()
    waiter.started().finish()
    one.until_removed(waiter.id)  # From the container, the job seems to run for as long as its keeper does.

    one.spawn(*CUDA_JOB, 2048).line()
    assert "cannot be seen" in one.run(*container, "gpurun true", status=75).stderr


@pytest.mark.root
def test_under_hidepid_another_users_orphan_still_holds(one):
    one.folder.chmod(0o1777)
    holder = one.hold(uid=A)
    one.kill_keeper(1)
    path = one.options(uid=B)["env"]["PATH"]
    script = (
        f"mount -t proc -o hidepid=2 proc /proc; PATH={path} setpriv --reuid={B} --regid={B} --clear-groups gpurun true"
    )
    one.run("unshare", "-m", "sh", "-c", script, status=75)
    holder.finish()
    one.run("unshare", "-m", "sh", "-c", script)


def test_a_keeper_whose_id_was_reused_after_a_wipe_leaves_the_new_ticket_alone(two):
    old = two.hold()
    two.until_state(1, "running")
    keeper = two.ticket(1)["keeper"]
    two.signal(keeper, signal.SIGSTOP)
    for path in [*two.ledger.iterdir(), two.folder / ".ledger.backup"]:
        path.unlink(missing_ok=True)  # A reader may be replacing its reading.
    assert two.hold("--devices", "1").id == 1
    old.finish()
    two.signal(keeper, signal.SIGCONT)
    two.until(lambda: two.history(), "the old keeper to record its job")
    two.refusal("--devices", "1", status=75)


@pytest.mark.slow
def test_the_time_limit_holds_when_the_control_socket_cannot_be_put_back(one):
    job = one.hold("-t", "3s")
    (one.ledger / "1.sock").unlink()
    (one.ledger / "1.sock").mkdir()
    assert job.wait(30) == -signal.SIGTERM


@pytest.mark.root
@pytest.mark.slow
def test_a_ticket_that_was_taken_for_dead_is_read_again_once_a_keeper_takes_it_over(one):
    one.create_ledger()
    one.hold(uid=A)
    waiter, path = one.queue(), one.ledger / f"account.{A}"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dead": [waiter.id, 9]}))
    assert list(one.jobs(uid=A)) == [1]
    one.kill_keeper(waiter.id)
    one.until(lambda: waiter.id in one.jobs(uid=A), "the other user to see it again")
    assert one.queue().id == 10
