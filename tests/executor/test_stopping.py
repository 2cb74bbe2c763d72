"""Cancelling an executor's calls, and ending the program that has them."""

import os
import signal

import psutil
import pytest
from api_programs import script
from harness import Terminal, is_alive

# A call that starts a process of its own, and says both pids.
TRAIN = """
        def train(_=None):
            child = subprocess.Popen(['sleep', '600'], start_new_session=True)
            try: say(os.getpid(), child.pid); until_file('go')
            finally: open('cleaned', 'w').close()
"""


def until_queue_is_full(box):
    box.until(lambda: [job["state"] for job in box.jobs().values()].count("waiting") == 3, "three calls to wait")


def calls_of(pid):
    return [child.pid for child in psutil.Process(pid).children() if "python" in child.name()]


def test_thousands_of_calls_keep_three_waiting_and_can_be_cancelled(one):
    code = """
        import concurrent.futures
        pool = gpurun.Executor()
        futures = [pool.submit(until_file, 'go') for _ in range(3000)]
        input()
        print(futures[0].cancel(), futures[1].cancel(), futures[-1].cancel())
        concurrent.futures.wait([futures[1], futures[-1]])
        input()
        pool.shutdown(wait=False, cancel_futures=True)
        open('go', 'w').close()
        pool.shutdown()
        print(futures[0].result(), sum(future.cancelled() for future in futures), gpurun.status()['jobs'])
        try: pool.submit(print)
        except RuntimeError: print('closed')
    """
    program = one.spawn(*script(code))
    until_queue_is_full(one)
    assert (list(one.jobs()), len(calls_of(program.pid))) == ([1, 2, 3, 4], 4)
    os.write(program.stdin.fileno(), b"\n")
    assert program.line() == "False True True"
    assert one.record(2)["cause"] == "left"
    os.write(program.stdin.fileno(), b"\n")
    assert (program.line(), program.line(), program.finish(), program.said) == ("None 2999 []", "closed", 0, "")


def test_killing_the_program_leaves_no_process_and_no_lease(one):
    program = one.spawn(*script(TRAIN + "        list(gpurun.Executor().map(train, range(9)))"))
    pids = list(map(int, program.line().split()))
    until_queue_is_full(one)
    pids += calls_of(program.pid)
    program.kill()
    one.until(lambda: not any(map(is_alive, pids)) and not one.jobs(), "all processes and jobs to end")
    assert not program.has_output or program.stdout.read() == b""


@pytest.mark.slow
@pytest.mark.parametrize(
    "usage",
    [
        "with gpurun.Executor() as pool: list(pool.map(train, range(9)))",
        "with gpurun.Executor() as pool: [pool.submit(train) for _ in range(9)]",
        "pool = gpurun.Executor(); [pool.submit(train) for _ in range(9)]; input()",
    ],
    ids=["in the block", "in shutdown", "with no block"],
)
def test_an_interrupt_of_the_program_lets_the_calls_clean_up_and_leaves_nothing(one, usage):
    program = one.spawn(*script(f"{TRAIN}        {usage}"))
    pids = list(map(int, program.line().split()))
    until_queue_is_full(one)
    pids += calls_of(program.pid)
    program.send_signal(signal.SIGINT)
    assert program.wait(60) == -signal.SIGINT
    assert (list(filter(is_alive, pids)), one.jobs(), (one.work / "cleaned").exists()) == ([], {}, True)
    assert (program.said.count("Traceback"), program.stdout.read()) == (1, b"")


@pytest.mark.slow
def test_ctrl_c_ends_the_calls_while_the_program_waits_for_its_own_threads(one):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with gpurun.Executor() as pool, ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda _: pool.submit(train).result(), range(8)))
    """
    terminal = Terminal(one, *script(TRAIN + code))
    pids = list(map(int, terminal.expect(" ").split()))
    until_queue_is_full(one)
    terminal.type("\x03")
    assert (terminal.process.wait(60), one.jobs()) == (-signal.SIGINT, {})
    assert (list(filter(is_alive, pids)), (one.work / "cleaned").exists()) == ([], True)
    terminal.hang_up()


@pytest.mark.slow
@pytest.mark.parametrize("again", [True, False], ids=["at the next interrupt", "after a while"])
def test_a_call_that_goes_on_after_an_interrupt_is_killed(one, again):
    code = """
        def train():
            try: say(os.getpid()); time.sleep(600)
            except KeyboardInterrupt: say('going on'); time.sleep(600)
        with gpurun.Executor() as pool: pool.submit(train).result()
    """
    program = one.spawn(*script(code))
    pid = int(program.line())
    program.send_signal(signal.SIGINT)
    assert program.line() == "going on"
    if again:
        program.send_signal(signal.SIGINT)
    assert (program.wait(60), is_alive(pid), one.record(1)["signal"]) == (-signal.SIGINT, False, 9)


@pytest.mark.slow
def test_gpuctl_cancels_one_call_whether_it_waits_or_runs(one):
    code = """
        with gpurun.Executor() as pool: futures = [pool.submit(time.sleep, seconds) for seconds in (600, 600, 0)]
        print(*(type(future.exception()).__name__ for future in futures))
    """
    program = one.spawn(*script(code))
    one.until_state(2, "waiting")
    one.run("gpuctl", "cancel", 2)
    one.run("gpuctl", "cancel", 1)
    assert (program.line(), program.finish()) == ("Cancelled Cancelled NoneType", 0)


@pytest.mark.slow
def test_a_program_that_ends_without_shutdown_waits_for_its_calls_and_says_why(one):
    holder = one.hold()
    program = one.spawn(*script("pool = gpurun.Executor(); pool.submit(say, 'first'); pool.submit(say, 'second')"))
    one.until_said(program, "job 2 is waiting, 1st in line")
    holder.finish()
    assert (program.line(), program.line(), program.finish()) == ("first", "second", 0)
