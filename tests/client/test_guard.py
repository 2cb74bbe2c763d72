"""The guard: CUDA programs that were started without gpurun."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from harness import CUDA_JOB, PATIENCE, ROOT, Terminal

from gpurun import log

C_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned);
int main(void) { int status = cuInit(0); printf("%d %s\\n", status, getenv("CUDA_VISIBLE_DEVICES")); return 0; }
"""
PRELUDE = "import ctypes, os, sys\ndef start(): return ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
SHOW = PRELUDE + "start(); print(os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ.get('GPURUN_JOB'))"


def turn_on(box, **options):
    script = 'eval "$(gpuctl shell-init bash --guard)"; printenv CUDA_INJECTION64_PATH'
    box.env["CUDA_INJECTION64_PATH"] = box.shell(script, **options).stdout.strip()
    return box


def python(box, code, *prefix, **options):
    return box.run(*prefix, sys.executable, "-c", code, **options)


def test_a_plain_program_takes_a_lease_waits_for_it_and_sees_only_its_gpu(two):
    turn_on(two)
    holders = [two.hold(), two.hold()]
    job = two.spawn(*CUDA_JOB)
    two.until_said(job, "job 3 is waiting")
    job.send_signal(signal.SIGWINCH)
    holders[1].finish()
    assert job.line().split()[1:] == [two.gpus[1].uuid[4:]]
    entry = two.jobs()[3]
    assert (entry["pid"], entry["gpus"], "cuda_job.py" in entry["name"]) == (job.pid, [1], True)
    job.finish()
    assert two.record(3)["cause"] == "exited"


def test_a_c_program_is_guarded_and_one_that_never_uses_cuda_loads_nothing(two):
    turn_on(two).hold()
    (two.work / "a.c").write_text(C_PROGRAM)
    two.run("cc", "a.c", "-L", two.env["LD_LIBRARY_PATH"].split(":")[0], "-lcuda")
    assert two.run("./a.out").stdout == "0 1\n"
    assert "guard" not in two.run("cat", "/proc/self/maps").stdout
    assert python(two, SHOW).stdout == "1 3\n"  # Python's own copy of the environment too.


def test_it_honours_the_programs_mask_and_an_empty_one_takes_no_lease(four):
    turn_on(four)
    assert python(four, "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '3,1'\n" + SHOW).stdout == "3,1 1\n"
    assert four.record(1)["gpus"] == [1, 3]
    for mask in ("", "-1"):
        assert python(four, SHOW, env={"CUDA_VISIBLE_DEVICES": mask}).stdout == f"{mask} None\n"


def test_in_a_batch_job_it_keeps_to_the_allocation(four):
    assert python(turn_on(four), SHOW, env={"SGE_HGR_gpu": "gpu2"}).stdout == "2 1\n"
    assert python(four, SHOW, env={"LSB_JOBID": "7"}).stdout == " None\n"


def test_it_honours_the_configuration(one):
    turn_on(one).configure('[guard]\nmode = "shared"\n[defaults]\ntime = "1h"')
    sharers = [one.spawn(*CUDA_JOB), one.spawn(*CUDA_JOB)]
    assert all(job.line() for job in sharers)
    assert [(job["mode"], job["time_limit"]) for job in one.jobs().values()] == [("shared", 3600)] * 2
    one.configure("[defaults]\nwait = false")
    assert "gpurun -w " in python(one, SHOW, status=75).stderr
    one.configure('[guard]\naction = "refuse"')
    assert "gpurun -w " in python(one, SHOW, status=125).stderr
    assert python(one, SHOW, "gpurun", "-s").stdout == "0 3\n"
    one.configure('[guard]\naction = "warn"')
    done = python(one, SHOW)
    assert (done.stdout, "without a lease" in done.stderr) == ("None None\n", True)


@pytest.mark.parametrize(
    ("change", "mask", "notice"),
    [("", "2,3", False), ("=3", "3", False), ("=0", "2", True), ("=1,0", "3,2", True), ("unset", "2,3", False)],
)
def test_inside_a_lease_it_takes_no_new_one_and_keeps_the_job_within_it(four, change, mask, notice):
    setting = []
    if change == "unset":
        setting = ["-u", "CUDA_VISIBLE_DEVICES"]
    elif change:
        setting = [f"CUDA_VISIBLE_DEVICES{change}"]
    done = python(turn_on(four), SHOW, "gpurun", "--devices", "2,3", "env", *setting)
    assert (done.stdout, "read as positions" in done.stderr) == (f"{mask} 1\n", notice)


def test_inside_a_lease_a_mask_that_does_not_fit_is_refused(four):
    done = python(turn_on(four), SHOW, "gpurun", "env", "CUDA_VISIBLE_DEVICES=0,1", status=125)
    assert (done.stdout, "job 1 has 1 GPU" in done.stderr) == ("", True)


def test_an_unprefixed_launch_of_several_ranks_fails_with_the_right_line(two):
    (two.work / "rank.py").write_text(SHOW)
    (two.work / "launch").write_text(f"LOCAL_WORLD_SIZE=2 {sys.executable} rank.py; exit $?")
    line = turn_on(two).run("sh", "launch", status=125).stderr.splitlines()[-1].partition(": ")[2]
    assert line == "gpurun -w -g 2 sh launch"
    assert two.shell(line).stdout == "0,1 1\n"
    assert "gpurun -w -g all" in two.run(sys.executable, "rank.py", "--nproc-per-node=gpu", status=125).stderr
    two.configure('[guard]\naction = "warn"')
    assert two.run("sh", "launch").stdout == "None None\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("parent_first", [False, True])
@pytest.mark.slow
def test_workers_share_their_programs_lease_and_never_deadlock_behind_it(one, method, parent_first):
    (one.work / "pool.py").write_text(
        PRELUDE
        + f"""
import multiprocessing
def work(go, done):
    go.wait(); done.put((start(), os.environ['GPURUN_JOB'])); go.wait()
if __name__ == '__main__':
    context = multiprocessing.get_context('{method}')
    go, done = context.Barrier(4), context.Queue()
    workers = [context.Process(target=work, args=(go, done)) for _ in range(3)]
    for worker in workers: worker.start()
    if {parent_first}: start()
    go.wait()
    answers = {{done.get() for _ in workers}} | {{(start(), os.environ['GPURUN_JOB'])}}
    go.wait()
    for worker in workers: worker.join()
    print(answers, flush=True); sys.stdin.read()
"""
    )
    one.policy(linger="0s")
    holder = turn_on(one).hold()
    program = one.spawn(sys.executable, "pool.py")
    one.until_said(program, "is waiting")
    holder.finish()
    assert program.line() == "{(0, '2')}"
    # The parent is still a part of the job, whichever process took the lease.
    one.refusal("--wait-timeout", "2s", status=75)
    program.finish()
    one.record(2)


def test_cancel_ends_a_program_that_joined_the_lease_of_its_worker(one):
    code = """
import time
time.sleep(0.02)  # Start times count in hundredths of a second, and the worker must be the younger.
if os.fork() == 0:
    start(); print(flush=True); time.sleep(600)
input(); start(); print(os.environ['GPURUN_JOB'], flush=True); input()
"""
    program = turn_on(one).spawn(sys.executable, "-c", PRELUDE + code)
    program.line()
    os.write(program.stdin.fileno(), b"\n")
    one.run("gpuctl", "cancel", program.line())
    assert program.wait(PATIENCE) == -signal.SIGTERM


WORKERS = (
    PRELUDE
    + """
for _ in range(3):
    if os.fork() == 0:
        start(); os.write(1, os.environ['GPURUN_JOB'].encode() + b'\\n'); os.read(0, 1); os._exit(0)
os.read(0, 1)
"""
)


@pytest.mark.slow
def test_workers_share_one_lease_on_a_driver_that_takes_22_seconds_to_start(four):
    turn_on(four).hardware.init_delay_ms = 22_000
    four.hardware.save()
    program = four.spawn(sys.executable, "-c", WORKERS)
    assert [program.line() for _ in range(3)] == ["1"] * 3


def test_a_guard_that_is_stopped_while_it_holds_the_lock_does_not_hold_up_the_others(one):
    code = "import sys, gpurun.client.guard_lock as lock; held = lock.take(sys.argv[1], 1); print(flush=True); input()"
    holder = one.spawn(sys.executable, "-c", code, one.ledger)
    holder.line()
    holder.send_signal(signal.SIGSTOP)
    assert turn_on(one).spawn(sys.executable, "-c", SHOW).line() == "0 1"


def test_ctrl_c_ends_the_wait_and_a_program_that_goes_on_gets_no_gpu(one):
    turn_on(one).hold()
    code = PRELUDE + "try: start()\nexcept KeyboardInterrupt: print('interrupted, then', start(), flush=True); input()"
    terminal = Terminal(one, sys.executable, "-c", code)
    terminal.expect("1st in line")
    terminal.type("\x03")
    terminal.expect("interrupted, then 100")
    assert one.record(2)["cause"] == "left"
    killed = one.spawn(*CUDA_JOB)
    one.until_said(killed, "is waiting")
    killed.terminate()
    assert killed.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize("fault", ["gone", "ledger", "policy"])
def test_if_gpurun_is_broken_or_gone_it_warns_and_lets_the_program_run(one, fault):
    script = Path(turn_on(one).env["CUDA_INJECTION64_PATH"]).with_name("ask")
    {"gone": script.unlink, "ledger": one.ledger.touch, "policy": lambda: one.configure("[")}[fault]()
    done = one.run(*CUDA_JOB)
    assert (len(done.stdout.split()), "without a lease" in done.stderr) == (2, True)


def test_an_unexpected_error_in_the_helper_is_logged_and_the_program_runs(one):
    script = Path(turn_on(one).env["CUDA_INJECTION64_PATH"]).with_name("ask")
    script.write_text(script.read_text().replace("; main()", "; import gpurun.client.guard as g; g.decide = 0; main()"))
    done = python(one, SHOW)
    assert done.stdout == "None None\n"
    (message,) = done.stderr.splitlines()
    assert message.endswith(f"runs without a lease. {log.HINT}")
    (log_file,) = one.home(None).rglob("gpurun.log")
    assert "Traceback" in log_file.read_text()
    assert "TypeError" in log_file.read_text()


@pytest.mark.skipif(not os.environ.get("TEST_LIBCUDA"), reason="needs NVIDIA's libcuda.so.1, named by TEST_LIBCUDA")
def test_nvidias_own_libcuda_calls_the_guard(two):
    user = {"uid": 61001} if os.geteuid() == 0 else {}  # As root it would create device nodes.
    two.hold()
    code = SHOW.replace("libcuda.so.1", os.environ["TEST_LIBCUDA"])
    assert turn_on(two, **user).run("python3", "-c", code, **user).stdout == "1 2\n"
    assert two.record(2)["gpus"] == [1]

    # It does not count a call from NVML, and calls again when the program itself starts CUDA.
    two.hardware.nvml_starts_cuda = True
    two.hardware.save()
    code = f"""import ctypes, os
ctypes.CDLL({os.environ["TEST_LIBCUDA"]!r})  # The stand-in NVML then finds this one.
ctypes.CDLL('libnvidia-ml.so.1').nvmlInit()
print('libgpurun-guard' in open('/proc/self/maps').read(), os.environ.get('GPURUN_JOB'))
{code}"""
    assert two.run("python3", "-c", code, **user).stdout == "True None\n1 3\n"


def test_a_program_that_dies_as_the_guard_starts_leaves_no_lease_on_whoever_inherits_the_helper(one):
    script = Path(turn_on(one).env["CUDA_INJECTION64_PATH"]).with_name("ask")
    script.write_text(
        "kill -KILL $PPID; while grep -qs 'State:.[^Z]' /proc/$PPID/status; do :; done\n" + script.read_text()
    )
    python(one, SHOW, status=-signal.SIGKILL)  # It returns once nobody holds its stderr, which the helper does.
    assert not one.jobs()


USE_NVML = "import pynvml; pynvml.nvmlInit()\n"


def with_nvml_that_starts_cuda(box):
    box.hardware.nvml_starts_cuda = True
    box.hardware.save()
    return turn_on(box)


def test_where_nvml_starts_cuda_gpuruns_own_processes_never_meet_the_guard(two):
    with_nvml_that_starts_cuda(two)
    holder = two.hold()
    assert two.states() == ["exclusive", "idle"]
    assert python(two, SHOW).stdout == "1 2\n"
    assert python(two, SHOW, "gpurun", "-w").stdout == "1 3\n"
    assert python(two, "import gpurun; gpurun.acquire(wait=True)\n" + SHOW).stdout == "1 4\n"
    assert two.run("gpuctl", "wait", two.detach("true")).stderr == ""
    holder.finish()
    two.until(lambda: sorted(two.history()) == [1, 2, 3, 4, 5], "just these jobs")


@pytest.mark.parametrize("action", ["lease", "refuse", "warn"])
def test_a_program_that_only_uses_nvml_neither_queues_nor_takes_a_lease(one, action):
    with_nvml_that_starts_cuda(one).configure(f'[guard]\naction = "{action}"')
    holder = one.hold()
    done = python(one, USE_NVML + "print(pynvml.nvmlDeviceGetCount())")
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert (list(one.jobs()), one.history()) == ([holder.id], {})


def test_a_program_that_uses_nvml_and_then_cuda_is_guarded_unless_nvml_has_started_cuda(two):
    turn_on(two).hold()
    assert python(two, USE_NVML + SHOW).stdout == "1 2\n"
    assert two.finding("guard and NVML", "ok")

    done = python(with_nvml_that_starts_cuda(two), USE_NVML + SHOW)
    assert (done.stdout, "without a lease. Next time: gpurun -w " in done.stderr) == ("None None\n", True)
    assert "is not guarded" in two.finding("guard and NVML", "warning")["message"]
    done = python(two, USE_NVML + SHOW, "gpurun", "-wq")
    assert (done.stdout, done.stderr) == ("1 3\n", "")
    two.configure('[guard]\naction = "refuse"')
    assert "gpurun -w " in python(two, USE_NVML + SHOW, status=125).stderr


@pytest.mark.parametrize(("starts_cuda", "level"), [(False, "ok"), (True, "warning")])
def test_the_self_test_and_the_report_say_whether_nvml_calls_the_guard(one, starts_cuda, level):
    one.hardware.nvml_starts_cuda = starts_cuda
    one.hardware.save()
    one.run("gpuctl", "doctor", "--report", "report.json")
    report = json.loads((one.work / "report.json").read_text())
    levels = {each["check"]: each["level"] for each in report["self_test"]}
    assert (levels["guard"], levels["guard and NVML"], levels["guard after NVML"]) == ("ok", level, level)
    assert report["nvml_starts_cuda"] is starts_cuda


@pytest.mark.parametrize("busy", [False, True])
def test_doctor_finds_a_guard_that_does_not_recognise_nvml(one, busy):
    library = with_nvml_that_starts_cuda(one).env["CUDA_INJECTION64_PATH"]
    source = (ROOT / "gpurun/native/guard.c").read_text().replace("libnvidia-ml.so", "another library")
    one.run("cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-ldl", input=source)
    if busy:
        one.hold()
    assert "queue for a GPU" in one.finding("guard and NVML", "problem")["message"]


@pytest.mark.parametrize("name", ["nvidia-smi", "my-monitor"])
def test_nvidia_smi_and_ignored_programs_take_no_lease(one, name):
    turn_on(one).policy(ignore_processes=["my-monitor"])
    one.hold()
    (one.work / "a.c").write_text(C_PROGRAM.replace('getenv("CUDA_VISIBLE_DEVICES")', '"ran"'))
    one.run("cc", "-o", name, "a.c", "-L", one.env["LD_LIBRARY_PATH"].split(":")[0], "-lcuda")
    assert one.run(f"./{name}", env={"GPURUN_WAIT": "0"}).stdout == "0 ran\n"


def test_it_works_where_an_exclusive_lock_needs_a_writable_file_as_on_nfs(one):
    one.run("cc", "-shared", "-fPIC", "-o", "nfs.so", ROOT / "tests/support/programs/nfs_flock.c", "-ldl")
    on_nfs = {"LD_PRELOAD": str(one.work / "nfs.so")}
    one.run("flock", "--exclusive", "0", input="", env=on_nfs, status=65)  # The imitation does refuse.
    done = python(turn_on(one), SHOW, env=on_nfs)
    assert (done.stdout, "without a lease" in done.stderr) == ("0 1\n", False)


def test_a_lease_that_gets_no_context_is_told_how_to_do_without_one(one):
    turn_on(one).policy(idle_warn="1s")
    program = one.spawn(sys.executable, "-c", SHOW + "; sys.stdout.flush(); input()")
    program.line()
    one.queue()
    one.until_said(program, "start it with CUDA_VISIBLE_DEVICES= (empty)")
