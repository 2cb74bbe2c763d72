"""Enforced mode, with real uids, the real setuid launcher and the kernel's device filter."""

import json
import os
import resource
import signal

import pytest
from enforced_site import ANN, BOB, MINORS, OPERATOR, PYTHON
from harness import HOLD, is_alive

from gpurun.enforced import fence
from gpurun.host import cgroups

pytestmark = pytest.mark.root
EVERY_GPU = sorted(MINORS)
CUDA_JOB = (PYTHON, "cuda_job.py")


def seen_by(site, line):
    """The indices of the GPUs that a line of cuda_job.py names."""
    return [[gpu.uuid[4:] for gpu in site.gpus].index(uuid) for uuid in line.split()[1:]]


@pytest.mark.slow
def test_a_user_opens_the_gpus_of_their_lease_and_no_others(site):
    assert site.openable(uid=ANN) == []
    assert site.openable() == site.openable(uid=999) == EVERY_GPU
    assert "No such device" in site.shell(": < /dev/nvidiactl", uid=ANN, status=1).stderr

    job = site.shell_in_job("--devices", "0,2", uid=ANN)
    assert job.ask("openable") == job.ask("CUDA_VISIBLE_DEVICES=0,1,2,3 setsid env -i ./openable") == "3 5"
    assert site.openable(uid=ANN) == []
    assert site.openable("gpurun", "--devices", "3", uid=BOB) == [1]
    assert site.openable() == EVERY_GPU
    assert site.jobs(uid=BOB)[job.id]["uid"] == ANN

    job.finish()
    assert site.record(job.id)["uid"] == ANN
    assert site.openable(uid=ANN) == []
    site.until(lambda: not list(site.cgroup("login").glob("gpurun-job-*")), "the cgroups to go")
    assert fence.Fence.find(site.scope).rules() == set()


def test_masks_count_as_cuda_does_inside_the_fence(site):
    assert site.mask("--devices", "1,3", uid=ANN) == "0,1"
    assert seen_by(site, site.run("gpurun", "--devices", "1,3", *CUDA_JOB, uid=ANN).stdout) == [1, 3]
    assert seen_by(site, site.run("gpurun", *CUDA_JOB, uid=ANN, env={"CUDA_VISIBLE_DEVICES": "2"}).stdout) == [2]
    assert site.mask("--devices", "1,3") == "1,3"
    assert seen_by(site, site.run("gpurun", "--devices", "3", *CUDA_JOB).stdout) == [3]
    assert "cuInit failed with 100" in site.run(*CUDA_JOB, uid=ANN, status=1).stderr


@pytest.mark.slow
def test_copying_a_jobs_mark_and_environment_gains_nothing(site):
    job = site.hold("-g", "all", uid=ANN)
    ticket = site.ticket(job.id)
    env = {"GPURUN_JOB": str(job.id), "GPURUN_UUIDS": ",".join(ticket["gpus"]), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    copy = {"env": env, "preexec_fn": lambda: resource.setrlimit(10, (ticket["job"]["mark"], -1))}
    for uid in (ANN, BOB):
        assert site.openable(uid=uid, **copy) == []
        assert "no GPU is free" in site.refusal(uid=uid, status=75, **copy)
    mimic = site.spawn("cat", uid=ANN, **copy)
    site.run("gpuctl", "cancel", job.id, uid=ANN)
    assert site.record(job.id)["cause"] == "cancelled"
    assert mimic.poll() is None


def test_the_job_is_the_callers_own_process(site):
    script = "echo $$ $(id) $(umask) $(pwd) $(nice); grep -v 'file locks' /proc/$$/limits; ls /proc/$$/fd; env"
    caller = {
        "uid": ANN,
        "groups": [7200, 7201],
        "env": {"LD_LIBRARY_PATH": "/opt/cuda/lib", "TMPDIR": "/somewhere", "PYTHONPATH": "/mine"},
        "preexec_fn": lambda: (resource.setrlimit(resource.RLIMIT_NOFILE, (333, 4444)), os.umask(0o27), os.nice(3)),
    }
    plain, job = (site.spawn(*prefix, "sh", "-c", script, **caller) for prefix in ((), ("gpurun",)))
    expected, found = (each.stdout.read().decode().removeprefix(str(each.pid)).splitlines() for each in (plain, job))
    assert set(expected) <= set(found)
    added = {
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "GPURUN_JOB",
        "GPURUN_UUIDS",
        "GPURUN_PORT",
        "PET_MASTER_PORT",
    }
    assert {line.partition("=")[0] for line in set(found) - set(expected)} == added


@pytest.mark.slow
def test_the_policy_binds_whatever_the_environment_says(site):
    site.configure('[policy]\nmax_gpus_per_user = 1\n[pools.lab]\ngpus = [0, 1]\nallow = ["@7200"]')
    (site.work / "lax.toml").touch()
    own = {"GPURUN_CONFIG": str(site.work / "lax.toml"), "GPURUN_STATE_DIR": str(site.work / "own")}
    batch = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "here", "CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "0"}
    assert "open only to @7200" in site.refusal("--devices", "0", uid=ANN, env=own)
    assert "open only to @7200" in site.refusal(uid=ANN, env=batch)
    site.hold("--pool", "lab", uid=ANN, groups=[7200], env=own)
    assert "may hold 1 GPU" in site.refusal(
        uid=ANN, groups=[7200], env=batch | {"CUDA_VISIBLE_DEVICES": "2", "SLURM_JOB_GPUS": "2"}, status=75
    )
    assert not (site.work / "own").exists()

    site.policy_file.chmod(0o666)
    assert "can be changed by others than root" in site.refusal(uid=BOB)


def test_users_can_neither_write_nor_lock_the_ledger_nor_signal_a_keeper(site):
    job = site.hold(uid=ANN)
    script = f"""cd /var/lib/gpurun; touch x; rm -f 1.json; for name in mutex slots 1.lock; do cat $name; done
        kill -STOP {site.ticket(job.id)["keeper"]}; echo $$ > {site.cgroup("login/gpurun-job-1")}/cgroup.procs"""
    complaints = site.shell(script, uid=ANN, status=1).stderr.splitlines()
    assert len(complaints) == 7 and all("denied" in line or "not permitted" in line for line in complaints), complaints


@pytest.mark.slow
def test_a_time_limit_ends_workers_that_hide_from_everything_but_the_cgroup(site):
    site.policy(grace="0.2s")
    hide = "(trap '' TERM; setsid env -i prlimit --locks=5: sh -c 'echo $$; exec sleep 600' 2>&- &)"
    job = site.spawn("gpurun", "-t", "2s", "sh", "-c", f"{hide}; exec cat", uid=ANN)
    worker = int(job.line())
    assert job.wait(60) == -signal.SIGTERM
    site.until_said(job, "ending job 1: time limit of 2s")
    assert site.record(1)["cause"] == "time-limit"
    assert not is_alive(worker)


def test_killing_the_command_frees_nothing_while_a_worker_lives(site):
    job = site.shell_in_job("-g", "all", uid=ANN)
    worker = int(job.ask("setsid env -i prlimit --locks=5: sh -c 'echo $$; exec sleep 600' &"))
    waiter = site.queue(uid=BOB)
    job.kill()
    site.until_state(job.id, "lingering")
    assert not waiter.has_output
    site.signal(worker, signal.SIGKILL)
    waiter.started()


@pytest.mark.slow
def test_leftovers_lose_a_gpu_only_once_they_have_closed_it(site):
    site.policy(linger="0.1s", idle_warn="1s")
    # No driver answers here, so the descriptor that stands for an open GPU is one that only names the node.
    leftover = """import os, subprocess, sys
node = os.open("/dev/nvidia5", os.O_PATH)
if os.fork() == 0:
    sys.stdin.readline(), os.close(node), sys.stdin.readline(), subprocess.run("openable")"""
    job = site.spawn("gpurun", "--devices", "0", PYTHON, "-c", leftover, uid=ANN)
    assert job.wait(60) == 0
    waiter = site.queue("--devices", "0", uid=BOB)
    site.until(lambda: site.jobs()[1]["idle"], "the keeper to have looked at the leftovers")
    assert not waiter.has_output
    os.write(job.stdin.fileno(), b"close\n")
    waiter.started()
    os.write(job.stdin.fileno(), b"try again\n")
    assert job.line() == ""


@pytest.mark.slow
def test_the_fence_holds_when_a_keeper_dies(site):
    job = site.shell_in_job("--devices", "0", uid=ANN)
    site.kill_agents()  # The job's agent would start another keeper.
    site.kill_keeper(job.id)
    assert site.jobs(uid=BOB)[job.id]["state"] == "orphaned"
    assert (job.ask("openable"), site.openable(uid=ANN)) == ("5", [])
    waiter = site.queue("--devices", "0", uid=BOB)
    site.kill_keeper(waiter.id)
    assert "belongs to 7101" in site.run("gpuctl", "cancel", job.id, uid=BOB, status=125).stderr
    site.run("gpuctl", "cancel", job.id, uid=ANN)
    assert waiter.started().id == 2
    assert (site.record(job.id)["uid"], site.record(job.id)["cause"]) in ((ANN, "cancelled"), (ANN, "lost"))
    assert [minor for _, minor in fence.Fence.find(site.scope).rules()] == [5]
    assert [path.name for path in site.cgroup("login").glob("gpurun-job-*")] == ["gpurun-job-2"]


def test_a_job_that_lost_its_keeper_and_its_ticket_leaves_no_rule_or_cgroup(site):
    running, lost = site.hold("--devices", "1", uid=BOB), site.hold("--devices", "0", uid=ANN)
    site.kill_agents()
    site.kill_keeper(lost.id)
    for path in site.ledger.glob(f"{lost.id}.*"):
        path.unlink()
    lost.finish()
    site.run("gpurun", "--dry-run", "true", uid=BOB)
    site.hold("--devices", "2", uid=BOB).finish()
    site.until(
        lambda: [path.name for path in site.cgroup("login").glob("gpurun-job-*")] == [f"gpurun-job-{running.id}"],
        "only the running job's cgroup to be left",
    )
    assert [minor for _, minor in fence.Fence.find(site.scope).rules()] == [MINORS[1]]


def test_the_fence_comes_back_after_a_reboot(site):
    site.hold(uid=ANN)
    reservation = int(site.run("gpuctl", "reserve", "-t", "1h", "--devices", "3", uid=BOB).stdout)
    site.power_cut()
    assert site.openable(uid=ANN) == EVERY_GPU
    assert "anyone can open any GPU" in site.run("gpuctl", "doctor", uid=ANN, status=1).stdout
    site.run("gpuctl", "fence")
    assert site.openable(uid=ANN) == []
    assert (site.record(1)["cause"], site.jobs()[reservation]["uid"]) == ("lost", BOB)


def test_a_fence_that_was_taken_down_returns_with_the_rules_of_running_jobs(site):
    job = site.shell_in_job("--devices", "2", uid=ANN)
    fence.detach(site.scope)
    assert site.openable("gpurun", "--devices", "1", uid=BOB) == [0]
    assert (job.ask("openable"), site.openable(uid=ANN)) == ("3", [])


@pytest.mark.slow
def test_nested_calls_divide_a_job_and_are_fenced_from_each_other(site):
    job = site.shell_in_job("--devices", "2,3", uid=ANN)
    assert job.ask("CUDA_VISIBLE_DEVICES=1 gpurun openable") == "1"
    assert job.ask("gpurun --devices 2 sh -c 'echo $CUDA_VISIBLE_DEVICES $(openable)'") == "0 3"
    assert job.ask("gpurun -g 2 gpurun -g 2 openable") == job.ask("openable") == "1 3"
    assert "runs inside job 1" in job.ask("gpurun --devices 0 true 2>&1")
    inner = int(job.ask("gpurun sh -c 'echo $$; exec sleep 600' &"))
    site.run("gpuctl", "cancel", job.id, uid=ANN)
    site.until(lambda: not site.jobs(), "both to end")
    assert not is_alive(inner)


def test_a_nested_job_that_slips_out_of_its_cgroup_ends_with_the_outer_one(site):
    job = site.shell_in_job(uid=ANN)
    inner = int(job.ask("gpurun sh -c 'echo $$; exec sleep 600' &"))
    for pid in set(cgroups.pids(cgroups.of(job.pid))) - {job.pid}:  # As the user's own systemd would, if asked.
        cgroups.move(pid, f"{site.scope}/login")
    job.finish()
    assert "job 1, which it ran inside, has ended" in site.record(2)["outcome"]
    assert not is_alive(inner)


@pytest.mark.slow
def test_a_job_detached_from_inside_another_leaves_it(site):
    job = site.shell_in_job("--devices", "1", uid=ANN)
    detached = int(job.ask("gpurun -d --devices 0 sh -c 'openable; exec sleep 600'"))
    job.finish()
    assert site.record(job.id)["cause"] == "exited"
    assert site.jobs()[detached]["parent"] is None
    site.until(lambda: site.run("gpuctl", "logs", detached, uid=ANN).stdout == "5\n", "its output")


@pytest.mark.slow
def test_preemption_binds_and_requeues(site):
    site.policy(grace="0.2s")
    guest = site.detach("--preemptible", "-g", "all", "sh", "-c", "trap '' TERM; openable; sleep 600", uid=ANN)
    site.until(lambda: site.run("gpuctl", "logs", guest, uid=ANN).stdout, "its first run")
    assert site.openable("gpurun", "--devices", "0", uid=BOB) == [5]
    site.until(lambda: site.run("gpuctl", "logs", guest, uid=ANN).stdout.count("0 1 3 5\n") == 2, "its second run")
    site.run("gpuctl", "cancel", guest, uid=ANN)
    assert site.run("gpuctl", "wait", guest, uid=ANN, status=None).returncode == 128 + signal.SIGKILL
    assert {row["uid"] for row in site.json("report", uid=BOB)["users"]} == {ANN, BOB}


def test_a_sweep_runs_behind_the_fence(site):
    done = site.run("gpurun", "--each-line", "-", "--among", "0", input="openable\n" * 3, uid=ANN)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["5"] * 3


@pytest.mark.slow
def test_operators_may_cancel_and_extend_and_others_may_not(site):
    site.policy(operators=["@7300"])
    operator = {"uid": OPERATOR, "groups": [7300]}
    job = site.detach("-t", "1h", "sleep", "600", uid=ANN)
    for words in (("cancel", job), ("extend", job, "1h"), ("drain", "0"), ("reserve", "-t", "1h", "--for", ANN)):
        assert "nly" in site.run("gpuctl", *words, uid=BOB, status=125).stderr
    site.run("gpuctl", "logs", job, status=125, **operator)
    site.run("gpuctl", "extend", job, "1h", **operator)
    assert site.jobs()[job]["time_limit"] == 7200
    site.run("gpuctl", "drain", "3", **operator)
    site.run("gpuctl", "cancel", job, **operator)
    assert site.record(job)["outcome"].endswith(f"cancelled by {OPERATOR}")
    assert site.states(uid=BOB)[3] == "drained"


@pytest.mark.slow
def test_a_reservation_is_its_holders_alone_and_opens_nothing_by_itself(site):
    number = int(site.run("gpuctl", "reserve", "-t", "1h", "--devices", "2", uid=ANN).stdout)
    assert "reserved for 7101" in site.refusal("--devices", "2", uid=BOB, status=75)
    assert (site.openable(uid=ANN), site.openable("gpurun", uid=ANN)) == ([], [3])
    site.run("gpuctl", "release", number, uid=BOB, status=125)
    site.run("gpuctl", "release", uid=ANN)
    assert (site.record(number)["uid"], site.openable("gpurun", "--devices", "2", uid=BOB)) == (ANN, [3])


def test_root_reads_a_log_only_with_its_owners_rights(site):
    job = site.detach("-o", "log", "true", uid=ANN)
    site.record(job)
    site.run("ln", "-sf", "/etc/shadow", "log", uid=ANN)
    assert "Permission denied" in site.run("gpuctl", "logs", job, status=125).stderr


@pytest.mark.slow
def test_the_python_api_enters_and_leaves_the_fence(site):
    program = """import gpurun, multiprocessing.resource_tracker, os, subprocess
look = lambda: print(os.environ.get("CUDA_VISIBLE_DEVICES"), subprocess.getoutput("openable"))
for device in (2, 3):
    with gpurun.lease(devices=device) as lease:
        multiprocessing.resource_tracker.ensure_running()
        look()
    look()
print(lease.indices, gpurun.status()["jobs"], open("/proc/self/cgroup").read().rpartition("/")[2])"""
    done = site.run(PYTHON, "-c", program, uid=ANN, env={"PYTHONPATH": site.manifest["release"]})
    assert done.stdout.strip().splitlines() == ["0 3", "None ", "0 1", "None ", "[3] [] login"]


@pytest.mark.slow
def test_the_guard_takes_a_lease_for_a_plain_program_and_its_workers(bare_site):
    site = bare_site
    site.install("--guard")
    login = ("sh", "-c", '. /etc/profile.d/gpurun.sh; exec "$@"', "sh")
    site.hold("--devices", "0", uid=BOB)
    program = site.spawn(*login, *CUDA_JOB, uid=ANN)
    assert seen_by(site, program.line()) == [1]
    assert site.jobs()[2]["memory_used"] > 0
    assert seen_by(site, site.run(*login, *CUDA_JOB, uid=ANN, env={"CUDA_VISIBLE_DEVICES": "3,2"}).stdout) == [3, 2]
    hard_coded = ("gpurun", "--devices", "3", "env", "CUDA_VISIBLE_DEVICES=0", *CUDA_JOB)
    assert seen_by(site, site.run(*login, *hard_coded, uid=ANN).stdout) == [3]

    workers = """import os, runpy, sys
for _ in range(2):
    if os.fork() == 0:
        runpy.run_path("cuda_job.py"), os._exit(0)
os.wait(), os.wait()"""
    parent = site.spawn(*login, PYTHON, "-c", workers, uid=ANN)
    assert seen_by(site, parent.line()) == seen_by(site, parent.line()) != []


def test_adopting_is_refused_with_its_reason(site):
    assert "skip the queue" in site.run("gpuctl", "adopt", site.spawn("cat", uid=ANN).pid, uid=ANN, status=125).stderr


def test_a_job_goes_above_a_cgroup_that_its_user_could_walk_out_of(site):
    site.cgroup("user.slice/user@.service/app").mkdir(parents=True)
    for name in ("", "cgroup.procs", "app", "app/cgroup.procs"):
        os.chown(site.cgroup(f"user.slice/user@.service/{name}"), ANN, ANN)
    job = site.shell_in_job(uid=ANN, cgroup="user.slice/user@.service/app")
    assert cgroups.of(job.pid) == f"{site.scope}/user.slice/gpurun-job-1"
    assert job.ask(f"echo $$ 2>&- > {site.cgroup('user.slice/user@.service/app')}/cgroup.procs; echo $?") != "0"


@pytest.mark.slow
def test_exempt_cgroups_and_those_outside_the_scope_are_not_fenced(bare_site):
    site = bare_site
    if not fence.Fence.new().can_exempt():
        pytest.skip("needs Linux 6.1")
    site.configure("", f'exempt = ["{site.scope}/eng*"]')
    site.cgroup("engine/container").mkdir(parents=True)
    site.install()
    assert site.openable(uid=ANN) == []
    assert site.openable(uid=ANN, cgroup="engine/container") == site.openable(uid=ANN, cgroup="..") == EVERY_GPU
    assert site.mask("--devices", "2", uid=ANN, cgroup="engine/container") == "2"


@pytest.mark.slow
def test_every_view_works_for_a_user_who_can_open_no_gpu(site):
    job = site.spawn("gpurun", "-g", "all", *CUDA_JOB, uid=ANN)
    job.line()
    waiter = site.spawn("gpurun", "-w", *HOLD, uid=BOB)
    site.until_state(2, "waiting")
    status = site.json("status", uid=BOB)
    assert [(each["uid"], bool(each["memory_used"])) for each in status["jobs"]] == [(ANN, True), (BOB, False)]
    assert "no GPU is free" in site.run("gpuctl", "why", 2, uid=BOB).stdout
    assert 'gpurun_jobs{state="waiting"} 1.0' in site.run("gpuctl", "metrics", uid=BOB).stdout
    assert (
        json.loads(site.run("gpuctl", "config", "--json", uid=BOB).stdout)["settings"]["enforce.scope"]["value"]
        == site.scope
    )
    assert "you can open only" in " ".join(site.run("gpuctl", "doctor", uid=BOB).stdout.split())
    assert site.run("gpuctl", "sandbox", "-g", "2", "--", "gpurun", "-g", "2", "true", uid=BOB).returncode == 0
    assert not waiter.has_output


@pytest.mark.slow
def test_the_self_test_passes_behind_the_fence(site):
    said = " ".join(site.run("gpuctl", "doctor", "--self-test", uid=ANN).stdout.split())
    assert "behind the fence it has only the job's: 0,1" in said and "ok guard: with" in said
