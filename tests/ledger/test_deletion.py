"""Deleting the ledger, or filling its disk, while jobs run."""

import os
import signal

import pytest
from harness import BRIEF_AGENT, OTHER_CONTEXT, UNTIL_GO, delete_folder, wait_until

from gpurun.host import cgroups
from gpurun.ledger.backup import Backup, checksum
from gpurun.ledger.folder import Folder

A, B = 61001, 61002


@pytest.mark.parametrize("keeper", ["the same", "another", "stopped", "killed"])
@pytest.mark.slow
def test_a_job_keeps_its_gpu_and_ids_go_on(two, keeper):
    holder = two.hold()
    if keeper in ("stopped", "killed"):
        two.signal(two.ticket(1)["keeper"], signal.SIGSTOP if keeper == "stopped" else signal.SIGKILL)
    delete_folder(two.ledger)
    options = {} if keeper == "the same" else OTHER_CONTEXT
    second = two.hold(**options)
    assert (second.id, second.mask) == (2, "1")
    two.refusal("-s", status=75, **options)
    waiter = two.queue(**options)
    holder.finish()
    if keeper == "stopped":
        for agent in two.helpers("gpurun-agent"):
            two.signal(agent.pid, signal.SIGCONT)
    assert waiter.started().mask == "0"


def test_cancel_and_doctor_say_how_to_end_a_job_that_has_lost_its_ticket_and_its_keeper(one):
    holder = one.hold()
    one.kill_keeper(holder.id)
    delete_folder(one.ledger)
    assert one.jobs()[holder.id]["state"] == "orphaned"
    said = one.run("gpuctl", "cancel", holder.id, status=125).stderr
    assert "ticket of job 1 has been deleted" in said and "kill" in said
    assert "gpuctl cannot cancel it" in one.finding("jobs", "warning")["cure"]


@pytest.mark.slow
def test_keepers_put_their_files_back_and_waiters_keep_their_order(one):
    holder, first, second = one.hold(), one.queue(**OTHER_CONTEXT), one.queue()
    delete_folder(one.ledger)
    one.until(lambda: len(list(one.ledger.glob("[123].*sock"))) == 3, "the tickets to be back")
    assert [job["state"] for job in one.jobs().values()] == ["running", "waiting", "waiting"]
    one.run("gpuctl", "cancel", holder.id)
    assert first.started().id == 2 and not second.has_output


def test_ids_go_on_even_if_nothing_is_running_and_after_follows_nobody_else(one):
    env = one.patched(BRIEF_AGENT)
    one.run("gpurun", "true", env=env)
    wait_until(lambda: not one.helpers("gpurun-agent"), "the agent to exit")
    delete_folder(one.ledger)
    assert one.hold().id == 2
    assert "no such job" in one.refusal("--after", "1")


@pytest.mark.slow
def test_a_dependent_job_outlasts_the_deletion_of_the_job_that_it_waits_for(two):
    first = two.detach("sh", "-c", UNTIL_GO)
    second = two.detach("--after", first, "true", **OTHER_CONTEXT)
    delete_folder(two.ledger)
    two.until(lambda: {first, second} <= two.jobs().keys(), "both jobs to be back")
    (two.work / "go").touch()
    assert two.record(second)["outcome"] == "exit 0"


@pytest.mark.root
def test_a_user_who_deletes_their_own_files_frees_nothing(two):
    two.create_ledger()
    two.folder.chmod(0o1777)
    two.hold(uid=A)
    two.signal(two.ticket(1)["keeper"], signal.SIGSTOP)
    two.shell(f"rm -f {two.ledger}/*", uid=A, status=None)
    assert not list(two.ledger.glob("1.*"))
    other = two.hold(uid=B)
    assert (other.id, other.mask) == (2, "1")


@pytest.mark.root
def test_in_enforced_mode_a_job_keeps_its_gpu_and_its_device_rules(site):
    job = site.shell_in_job("-g", "3", uid=7101)
    opened = job.ask("openable")
    site.signal(site.ticket(1)["keeper"], signal.SIGSTOP)
    site.shell("rm -f /var/lib/gpurun/[0-9a]*")
    assert site.hold(uid=7102).id == 2
    site.refusal(uid=7102, status=75)
    assert job.ask("openable") == opened


@pytest.mark.root
@pytest.mark.parametrize("flags", [(), ("--devices", "0")], ids=["any GPU", "one GPU"])
@pytest.mark.slow
def test_a_client_that_loses_its_agent_and_its_ticket_just_after_the_grant_runs_and_ends(site, flags):
    """The client is in its job's cgroup by then, so the next agent starts there. With one GPU, it waits for itself."""
    holder = site.hold("-g", "all", uid=7102)
    client = site.queue(*flags, uid=7101)
    (agent,) = (each.pid for each in site.helpers("gpurun-agent") if each.uids().real == 7101)
    site.signal(agent, signal.SIGSTOP)
    holder.finish()
    site.until(lambda: cgroups.of(client.pid).endswith("gpurun-job-2"), "the grant")
    keeper = site.ticket(2)["keeper"]
    site.signal(keeper, signal.SIGSTOP)
    (site.ledger / "2.json").unlink()
    site.signal(agent, signal.SIGKILL)
    site.until(lambda: 3 in site.jobs(), "the client to ask again")
    site.signal(keeper, signal.SIGCONT)
    site.until(lambda: (site.ledger / "2.json").exists(), "the ticket to be restored")
    following = site.spawn("gpurun", "-w", "-g", "all", "true", uid=7101)
    client.stdin.close()
    site.until(lambda: following.poll() == 0, "the next job to run")
    assert client.started().wait() == 0


def test_a_process_that_has_lost_its_lease_holds_nothing_through_the_backup_file(one):
    one.policy(linger="0s")
    one.run("gpurun", "sh", "-c", "sleep 600 >&- 2>&- &")
    one.kill_keeper(1)  # The next keeper cannot undo the lock that the leftover has inherited.
    assert one.mask("-w") == "0"
    assert one.mask(**OTHER_CONTEXT) == "0"


def test_a_grant_is_not_made_under_a_mutex_that_has_been_deleted(one):
    code = (
        "import os, gpurun.keeper.transitions as t\ngranted, calls = t.granted, []\n"
        "def once(*given):\n"
        f"    calls.append(1); open('{one.work}/calls', 'a').write('.')\n"
        f"    if len(calls) == 1: os.unlink('{one.ledger}/mutex')\n"
        "    return granted(*given)\n"
        "t.granted = once\n"
    )
    assert one.hold(env=one.patched(code)).id == 1
    assert (one.work / "calls").read_text() == ".."


def test_the_backup_file_lists_every_lease_and_junk_in_its_place_is_ignored(tmp_path):
    backup = Backup(Folder(str(tmp_path / "ledger"), follow=True))
    leases = {7: ["GPU-a", "GPU-b"], 8: ["GPU-a"], 999_999: ["GPU-c"]}
    fds = [backup.hold(job_id, uuids) for job_id, uuids in leases.items()]
    assert backup.held() == {job_id: set(map(checksum, uuids)) for job_id, uuids in leases.items()}
    for fd in fds:
        os.close(fd)
    assert backup.held() == {}
    path, precious = tmp_path / ".ledger.backup", tmp_path / "precious"
    precious.write_text("000000099\n")
    for make in (os.mkfifo, lambda at: os.symlink(precious, at), lambda at: os.link(precious, at)):
        path.unlink()
        make(path)
        backup.save_last_id(None, 5)
        assert (backup.last_id(), backup.hold(1, ["GPU-a"]), precious.read_text()) == (0, None, "000000099\n")


@pytest.mark.root
@pytest.mark.slow
def test_a_job_that_ends_on_a_full_disk_is_recorded_later_and_its_dependents_run(two):
    two.ledger.mkdir()
    script = f"""
        mount -t tmpfs -o size=256k tmpfs "$GPURUN_STATE_DIR"
        first=$(gpurun -d sh -c '{UNTIL_GO}')
        second=$(JOB_ID=7 gpurun -d --after $first echo ran)
        while cat /dev/zero >>"$GPURUN_STATE_DIR/filler"; rm "$GPURUN_STATE_DIR"/reading.*; do :; done
        touch go
        until grep -qs "to the history yet" {two.log_path()}; do sleep 0.05; done
        rm "$GPURUN_STATE_DIR/filler"
        gpuctl wait $first $second && gpuctl logs $second
    """
    assert two.run("unshare", "-m", "bash", "-c", script).stdout == "ran\n"
