"""Suspending and resuming real processes, on the stand-in driver."""

import shutil
import signal
import time

import psutil
import pytest
from harness import CUDA_JOB, Terminal, is_alive, wait_until
from switching import ask, is_stopped, set_driver, step, suspendable, works

from gpurun.driver import standin
from gpurun.units import GIB

WITH_WORKER = ("sh", "-c", 'sleep 1000 & exec "$@"', "sh")
IN_SHELL = ("sh", "-c", '"$@"; echo over', "sh")


def test_a_job_is_suspended_for_another_and_then_goes_on(one):
    job = suspendable(one, size=512, wrapper=WITH_WORKER)
    other = one.spawn("gpurun", *CUDA_JOB, 24_000)  # It needs no -w, and could not allocate this beside the first.
    other.line()
    (worker,) = psutil.Process(job.pid).children()
    assert is_stopped(job.pid) and is_stopped(worker.pid)
    shown = one.jobs()[job.id]
    assert (shown["state"], shown["labels"], shown["reason"]) == ("suspended", ["0"], "waits because GPU 0 is in use")
    assert "is suspended for job 2" in job.said and "suspended" in one.run("gpuctl", "why", job.id).stdout
    ask(job)
    assert other.finish() == 0
    assert job.line() == "intact" and not is_stopped(worker.pid)
    one.until_said(job, "has resumed")
    worker.kill()
    assert job.finish() == 0
    one.until_removed(job.id)
    first, last = (row for row in one.json("history")["jobs"] if row["id"] == job.id)
    assert (first["cause"], first["requeued"], last["cause"]) == ("suspended", True, "exited")
    assert last["ran_before"] == pytest.approx(first["ran"], abs=0.2) and last["started"] > first["ended"]
    assert one.json("history", "--failed")["jobs"] == []
    wait_until(lambda: not one.helpers("gpurun-standby"), "the standby to exit")


@pytest.mark.slow
def test_by_hand_it_stays_suspended_and_its_time_limit_stands_still(one):
    job = suspendable(one, "-t", "5s")
    assert "gpuctl release 1" in one.run("gpuctl", "suspend", job.id, "--reason", "demo").stderr
    ran = one.jobs()[job.id]["ran_before"]
    one.run("gpurun", "sleep", 5)
    assert one.states() == ["idle"] and one.jobs()[job.id]["state"] == "suspended"
    assert "gpuctl release 1" in one.run("gpuctl", "resume", job.id, status=125).stderr
    assert "left once it resumes" in one.run("gpuctl", "extend", job.id, "1s").stderr
    released = time.time()
    one.run("gpuctl", "release", job.id)
    assert works(job)
    assert job.wait(60) == -signal.SIGTERM and time.time() - released >= 6 - ran
    assert [each["action"] for each in one.json("audit")["entries"]] == ["suspend", "extend", "release"]


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_suspended_job_can_be_ended_with_all_its_processes(one, how):
    job = suspendable(one, wrapper=IN_SHELL)
    other = one.hold()
    one.run("gpuctl", "cancel", job.id) if how == "cancel" else job.kill()
    one.until_removed(job.id)
    assert not is_alive(job.gpu_pid)
    assert one.history()[job.id]["cause"] == ("cancelled" if how == "cancel" else "exited")
    assert list(one.jobs()) == [other.id]


def test_a_job_that_is_cancelled_while_it_is_saved_gets_its_gpu_back_first(one):
    set_driver(one, copy_delay_ms=1000)
    job = suspendable(one, wrapper=("sh", "-c", 'trap "" TERM; exec "$@"', "sh"))
    suspend = one.spawn("gpuctl", "suspend", job.id)
    wait_until(lambda: step(one, job) == "saving", "the copy to begin")
    one.run("gpuctl", "cancel", job.id)
    assert suspend.wait(60) == 125 and works(job)


def test_in_a_terminal_the_job_stays_in_the_foreground(one):
    terminal = Terminal(one, "bash", "--norc", columns=200, env={"PS1": "prompt> "})
    terminal.type(f"gpurun --suspendable {' '.join(CUDA_JOB)} 64 answer; echo status $?\n")
    terminal.expect(one.gpus[0].uuid[4:])
    other = one.hold()
    terminal.type("\n")
    assert "intact" not in terminal.expect("is suspended")
    other.finish()
    assert "Stopped" not in terminal.expect("intact")
    terminal.type("\x04")
    terminal.expect("status 0")


@pytest.mark.parametrize(("line", "is_child_stopped"), [("{}", True), ("nohup {} &", True), ("{} &", False)])
def test_under_a_shell_a_scripts_program_is_stopped_unless_a_logout_would_then_kill_it(one, line, is_child_stopped):
    terminal = Terminal(one, "bash", "--norc", columns=200)
    (one.work / "steps").write_text(f"sleep 1000 | {' '.join(CUDA_JOB)} > started\necho next step\n")
    terminal.type(line.format("gpurun --suspendable sh steps") + "\n")
    one.until(lambda: any(job["memory_used"] for job in one.jobs().values()), "the job to use its GPU")
    one.run("gpuctl", "suspend", 1)
    script = psutil.Process(one.jobs()[1]["pid"])
    assert not is_stopped(script.pid) and {is_stopped(each.pid) for each in script.children()} == {is_child_stopped}
    if line.endswith("&"):
        terminal.type("exit\n")
        terminal.process.wait(60)
    one.run("gpuctl", "release", 1)
    one.until(lambda: one.jobs()[1]["memory_used"] and not one.jobs()[1]["reason"], "the job to resume")
    assert [is_stopped(each.pid) for each in script.children()] == [False, False]


# A shell adopts orphans when it is a container's first process.
ADOPTING_BASH = "import ctypes, os; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execvp('bash', ['bash', '--norc'])"


@pytest.mark.parametrize(("shell", "prefix"), [(("bash", "--norc"), ""), ((CUDA_JOB[0], "-c", ADOPTING_BASH), "nohup")])
@pytest.mark.slow
def test_a_suspended_job_outlives_the_script_that_started_it(one, shell, prefix):
    terminal = Terminal(one, *shell, columns=200)
    job = f"{prefix} gpurun --suspendable {' '.join(CUDA_JOB)} <> input > output 2>&1"
    (one.work / "launch").write_text(f"mkfifo input; {job} &\nread line\n")
    terminal.type("sh launch; echo script $?\n")
    one.until(lambda: any(job["memory_used"] for job in one.jobs().values()), "the job to use its GPU")
    one.run("gpuctl", "suspend", 1)
    terminal.type("\n")
    terminal.expect("script 0")
    one.run("gpuctl", "release", 1)
    one.until(lambda: one.jobs()[1]["memory_used"] and not one.jobs()[1]["reason"], "the job to resume")
    assert not is_stopped(one.jobs()[1]["pid"])


def test_a_command_that_has_a_terminal_of_its_own_is_not_stopped_as_tmux_would_undo_that(one):
    terminal = Terminal(one, "gpurun", "--suspendable", *CUDA_JOB, columns=200)
    terminal.expect(one.gpus[0].uuid[4:])
    one.run("gpuctl", "suspend", 1)
    assert not is_stopped(terminal.process.pid)


@pytest.mark.root
def test_su_is_not_stopped_with_its_command(one):
    command = f"exec gpurun --suspendable {' '.join(CUDA_JOB)}"
    su = one.spawn("su", "-m", "-s", "/bin/sh", "-c", f"PATH={one.env['PATH']}; {command}")
    su.line()
    one.hold().finish()
    assert su.finish() == 0


@pytest.mark.slow
@pytest.mark.parametrize("kills_keeper", [False, True])
def test_a_lease_that_is_given_up_during_a_suspension_ends_after_it(one, kills_keeper):
    program = f"""
import gpurun, subprocess
with gpurun.lease(suspendable=True):
    child = subprocess.Popen({[*CUDA_JOB]}, stdin=subprocess.PIPE)
    input()
print("left the block", flush=True)
child.communicate()
input()
"""
    terminal = Terminal(one, CUDA_JOB[0], "-c", program, columns=200)
    terminal.expect(one.gpus[0].uuid[4:])
    other = one.hold()
    terminal.type("\n")
    terminal.expect("left the block")
    if kills_keeper:
        one.kill_keeper(1)
    other.finish()
    one.until_removed(1)
    assert terminal.process.poll() is None


def test_a_background_job_and_the_lines_of_a_sweep(two):
    program = ("sh", "-c", f"(until [ -e go ]; do sleep 0.05; done) | {' '.join(CUDA_JOB)} 64")
    sweep = two.detach("--suspendable", "--grid", "x=1,2", *program, "{x}")
    two.until(lambda: sum(bool(job["memory_used"]) for job in two.jobs().values()) == 2, "both lines to use a GPU")
    two.run("gpuctl", "suspend", sweep)
    assert two.states() == ["idle", "idle"]
    two.kill_agents()
    (two.work / "go").touch()
    two.until(lambda: all(not job["reason"].startswith("its keeper") for job in two.jobs().values()), "a new keeper")
    two.run("gpuctl", "release", "--all")
    two.run("gpuctl", "wait", sweep)


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        ({"version": "565.57"}, "needs version 570"),
        ({"checkpoint_errors": {"Lock": 600}}, "did not pause within"),
        ({"checkpoint_errors": {"Checkpoint": 801}}, "managed or shared GPU memory"),
        pytest.param({"checkpoint_errors": {"GetState": -1}}, "GetState did not return", marks=pytest.mark.slow),
        pytest.param({"saved_memory_stays": 1}, "still shows it on the GPU", marks=pytest.mark.slow),
        pytest.param({"saved_memory_stays": 2}, "still shows it on the GPU", marks=pytest.mark.slow),
    ],
)
def test_a_job_that_cannot_be_suspended_runs_on_and_is_told_why(one, driver, reason):
    one.policy(driver_timeout="3s", idle_memory="100M")
    set_driver(one, **driver)
    job = suspendable(one)
    waiter = one.queue()
    one.until_said(job, reason)
    assert works(job) and not waiter.has_output
    assert reason in one.jobs()[job.id]["reason"] or step(one, job) == "restoring"
    job.finish()
    waiter.started()


def test_several_processes_mps_and_mig_rule_it_out(machine):
    box = machine(3)
    box.gpus[2].partition({0: "1g.10gb"})
    box.hardware.save()
    second = f'sleep 1000 | {" ".join(CUDA_JOB)} > second & until [ -s second ]; do sleep 0.05; done; exec "$@"'
    server = box.spawn("bash", "-c", "exec -a nvidia-cuda-mps-server cat")
    jobs = {
        "2 of its processes": suspendable(box, "--devices", "0", wrapper=("sh", "-c", second, "sh")),
        "MPS is running": suspendable(box, "--devices", "1"),
        "on a MIG instance": suspendable(box, "--devices", "2:0"),
    }
    box.gpus[1].processes.append(standin.Process(server.pid, 30 << 20))
    box.hardware.save()
    for reason, job in jobs.items():
        assert reason in box.run("gpuctl", "suspend", job.id, status=125).stderr
        box.until_said(job, reason)
        assert works(job)


def test_it_is_not_suspended_if_the_host_has_no_room(one):
    one.gpus[0].memory = 1 << 45
    one.hardware.save()
    job = suspendable(one, size=1 << 24)
    assert "too little free memory for its 16384" in one.run("gpuctl", "suspend", job.id, status=125).stderr
    assert works(job)


@pytest.mark.parametrize("error", [0, 600])
def test_a_job_that_is_also_preemptible_is_ended_only_if_it_cannot_be_suspended(one, error):
    set_driver(one, checkpoint_errors={"Lock": error})
    job = suspendable(one, "--preemptible")
    one.hold().finish()
    assert job.wait(60) == -signal.SIGTERM if error else works(job)


@pytest.mark.slow
def test_after_a_failed_suspension_a_job_is_not_evicted_until_it_has_its_memory_back(one):
    one.policy(driver_timeout="2s", idle_memory="100M")
    set_driver(one, saved_memory_stays=1, copy_delay_ms=2000)
    job = suspendable(one, "--preemptible")
    one.spawn("gpurun", "-w", "true")
    wait_until(lambda: step(one, job) == "restoring", "the suspension to fail")
    one.run("gpurun", "true", status=None)  # This wakes its keeper.
    assert job.wait(60) == -signal.SIGTERM
    assert one.record(job.id)["ran"] >= 2 + 2 + 2


def test_a_job_that_is_told_to_save_its_work_keeps_its_gpu_for_that(one):
    job = suspendable(one, "-t", "3601s", "--signal", "URG@1h", size=1024)
    assert "needs the GPU to save its work" in one.refusal(status=75)
    assert works(job)


@pytest.mark.slow
def test_a_job_that_is_only_starting_is_suspended_once_it_uses_its_gpu(one):
    job = one.spawn("gpurun", "--suspendable", "sh", "-c", 'echo; read line; exec "$@"', "sh", *CUDA_JOB)
    job.line()
    other = one.spawn("gpurun", "-w", "true")
    one.until_said(job, "lists no process")
    ask(job)
    assert other.wait(60) == 0


def test_no_restore_is_tried_until_the_memory_is_free(one):
    job = suspendable(one, size=448)
    one.run("gpuctl", "suspend", job.id)
    one.gpus[0].reserved = 24 * GIB - (100 << 20)  # The scheduler cannot see this, and a Restore would fail for good.
    one.hardware.save()
    one.run("gpuctl", "release", job.id)
    one.until_said(job, "cannot resume yet, because it needs 512M")
    one.until_state(job.id, "suspended")
    one.gpus[0].reserved = 0
    one.hardware.save()
    assert works(job)
    assert [row["cause"] for row in one.json("history")["jobs"]] == ["suspended"]


def test_a_job_that_the_driver_cannot_restore_is_ended_and_can_be_retried(one):
    script = f'[ "$GPURUN_ATTEMPT" = 2 ] || sleep 1000 | {" ".join(CUDA_JOB)}'
    job_id = one.detach("--suspendable", "--requeue", "sh", "-c", script)
    one.until(lambda: one.jobs()[job_id]["memory_used"], "the job to use its GPU")
    one.run("gpuctl", "suspend", job_id)
    set_driver(one, checkpoint_errors={"Restore": 999})
    one.run("gpuctl", "release", job_id)
    one.run("gpuctl", "wait", job_id)
    assert [row["cause"] for row in one.json("history")["jobs"]] == ["suspended", "not-resumed", "exited"]


def test_it_resumes_without_persistence_mode_and_on_a_drained_gpu(one):
    job = suspendable(one)
    one.run("gpuctl", "suspend", job.id)
    set_driver(one, init_delay_ms=1)
    one.run("gpuctl", "drain", "0")
    one.run("gpuctl", "release", job.id)
    assert works(job)


def kill(box, title):
    found = wait_until(lambda: box.helpers(title), title)
    for process in found:
        box.signal(process.pid, 9)
    wait_until(lambda: not any(is_alive(process.pid) for process in found), f"{title} to die")


QUICK = [("saving", "gpurun-agent"), ("saved", "gpurun-standby gpurun-agent"), ("restoring", "gpurun-suspend")]
KILLS = [
    pytest.param(at, victims, marks=() if (at, victims) in QUICK else pytest.mark.slow)
    for at in ("saving", "saved", "restoring")
    for victims in ("gpurun-agent", "gpurun-standby gpurun-agent", "gpurun-suspend", "gpurun-suspend gpurun-agent")
    if at != "saved" or "suspend" not in victims
]


@pytest.mark.parametrize(("at", "victims"), KILLS)
def test_the_job_comes_back_by_itself_whatever_is_killed_at_whichever_step(one, at, victims):
    set_driver(one, copy_delay_ms=1500)
    job = suspendable(one, wrapper=IN_SHELL)
    other = one.spawn("gpurun", "-w", "sh", "-c", "echo; exec cat")
    if at != "saving":
        other.line()
    if at == "restoring":
        other.finish()
    wait_until(lambda: step(one, job) == at, at)
    for title in victims.split():
        wait_until(lambda: one.helpers("gpurun-standby"), "a standby")
        kill(one, title)
    other.stdin.close()
    assert works(job)
    assert job.finish() == 0


def test_if_all_of_gpurun_is_killed_the_owners_next_command_resumes_the_job(one):
    job = suspendable(one)
    one.run("gpuctl", "suspend", job.id)
    one.kill_all_but(job.pid)
    wait_until(lambda: not one.helpers("gpurun-agent") + one.helpers("gpurun-standby"), "them to die")
    one.run("gpuctl", "release", job.id)
    assert works(job)


@pytest.mark.root
def test_with_a_time_slice_it_takes_turns_with_a_user_who_has_used_less(one):
    one.create_ledger()
    one.policy(time_slice="1s")
    first = suspendable(one)
    shutil.copy(CUDA_JOB[1], one.work)
    second = one.spawn("gpurun", "-w", "--suspendable", "python3", "cuda_job.py", uid=7101)
    second.line()
    assert step(one, first) == "saved"
    assert works(first)
    one.until(lambda: one.jobs()[2]["ran_before"], "the second job to have been suspended")


def test_a_reservation_that_ends_jobs_suspends_such_a_job(one):
    job = suspendable(one)
    reserved = one.run("gpuctl", "reserve", "--for", "nobody", "--end-jobs", "--devices", "0", "-t", "1h").stdout
    one.until_state(job.id, "suspended")
    assert "reserved for nobody" in one.jobs()[job.id]["reason"]
    one.run("gpuctl", "release", reserved.strip())
    assert works(job)


@pytest.mark.slow
def test_suspending_is_no_way_into_a_reservation(one):
    job = suspendable(one, "-t", "1h")
    one.run("gpuctl", "suspend", job.id)
    one.run("gpuctl", "reserve", "--for", "nobody", "--devices", "0", "--at", "8s", "-t", "1h")
    assert "reserved for nobody" in one.run("gpuctl", "extend", job.id, "5h", status=75).stderr
    one.run("gpuctl", "release", job.id)
    one.until_said(job, "is suspended because reservation 2")


def test_suspend_says_why_it_refuses(one):
    plain = one.hold()
    queued = one.detach("--suspendable", "true")
    assert "without --suspendable" in one.run("gpuctl", "suspend", plain.id, status=125).stderr
    assert "gpuctl hold" in one.run("gpuctl", "suspend", queued, status=125).stderr
    assert "no running job" in one.run("gpuctl", "suspend", "--all").stderr
    plain.finish()
    one.run("gpuctl", "wait", queued)
    without_cuda = one.hold("--suspendable")
    assert "lists no process" in one.run("gpuctl", "suspend", without_cuda.id, status=125).stderr
