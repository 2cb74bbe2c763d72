"""Waiting in the queue."""

import json
import re
import signal
from itertools import pairwise

import pytest
from harness import HOLD, Terminal


def test_a_refusal_says_who_holds_what_and_how_to_queue(one):
    one.hold("-n", "resnet")
    said = one.run("gpurun", "--no-wait", "-n", "a b", "echo", "hi", status=75).stderr
    assert re.search(r'GPU 0: job 1 \(\w+, "resnet"\)', said)
    assert said.endswith("gpurun -n 'a b' -w echo hi\n")


def test_waiters_start_in_order_of_arrival(one):
    jobs = [one.hold(), *(one.queue() for _ in range(3))]
    assert "3rd in line" in jobs[3].said
    for ahead, behind in pairwise(jobs):
        assert not behind.has_output
        ahead.finish()
        behind.started()


def test_nobody_overtakes_a_waiter_on_a_gpu_that_it_could_use(machine):
    box = machine(3)
    holder, wide = box.hold("--devices", "0"), box.queue("-g", "2", "--among", "0,1")
    assert box.hold().mask == "2"
    assert f"kept for job {wide.id}" in box.refusal(status=75)
    late = box.queue()
    holder.finish()
    assert wide.started().mask == "0,1"
    assert not late.has_output


def without_polling(box):
    """An environment in which only an event can start a waiter."""
    (box.work / "sitecustomize.py").write_text(
        "from gpurun.keeper import wakeups\nwakeups._POLL = wakeups._FRONT_POLL = wakeups._SLOWEST_POLL = 1e6\n"
    )
    return {"PYTHONPATH": str(box.work)}


def test_a_waiter_that_leaves_wakes_those_that_it_kept_off_a_gpu(machine):
    box = machine(3)
    env = without_polling(box)
    box.hold("--devices", "0,2")
    leaver, _, last = (box.queue("--devices", devices, env=env) for devices in ("0,1", "2", "1"))
    leaver.kill()
    last.started()


@pytest.mark.parametrize("own_agents", [False, True], ids=["one agent", "an agent each"])
def test_the_end_of_a_job_wakes_the_next_with_no_timer(one, own_agents):
    env = without_polling(one)
    holder = one.hold(env=env | {"JOB_ID": "9" if own_agents else "0"})  # That is a part of the context.
    first, second, third = (one.queue(env=env | {"JOB_ID": str(number * own_agents)}) for number in range(3))
    holder.finish()
    first.started()
    second.kill()
    one.kill_keeper(first.id)
    first.kill()
    third.started()


def test_an_orphan_that_ends_just_as_a_waiter_turns_to_watch_it_is_not_missed(one):
    env = without_polling(one)
    holder = one.hold()
    one.kill_keeper(holder.id)
    (one.ledger / "1.json").write_text(json.dumps(one.ticket(1) | {"protocol": 1}))  # No keeper then takes it over.
    with (one.work / "sitecustomize.py").open("a") as file:
        file.write(
            "watch = wakeups.Wakeups._watch\n"
            "def late(*arguments):\n"
            f"    orphan = wakeups.ProcessHandle({holder.pid})\n"
            "    orphan.send(9)\n"
            "    while orphan.alive: pass\n"
            "    return watch(*arguments)\n"
            "wakeups.Wakeups._watch = late\n"
        )
    assert one.mask("-w", env=env) == "0"


def test_a_wait_can_time_out(one):
    one.hold()
    assert "gave up after 1s" in one.refusal("--wait-timeout", "1s", status=75)
    assert one.record(2)["cause"] == "wait-timeout"
    assert list(one.jobs()) == [1]


def test_a_stopped_waiter_is_passed_over_and_keeps_its_place(one):
    holder, stopped, second, third = one.hold(), one.queue(), one.queue(), one.queue()
    stopped.send_signal(signal.SIGSTOP)
    holder.finish()
    second.started()
    stopped.send_signal(signal.SIGCONT)
    one.until(lambda: "stopped" not in one.jobs()[stopped.id]["reason"], "it to be back in line")
    second.finish()
    stopped.started()
    assert not third.has_output


def test_a_stopped_waiter_without_a_keeper_is_shown_as_stopped(one):
    holder, stopped = one.hold(), one.queue()
    number = stopped.id
    stopped.send_signal(signal.SIGSTOP)
    one.kill_keeper(number)
    holder.finish()
    one.until(lambda: "it is stopped" in one.jobs()[number]["reason"], "the status to say so")
    stopped.send_signal(signal.SIGCONT)
    assert stopped.started().id == number


@pytest.mark.slow
def test_a_waiter_whose_keeper_is_stopped_blocks_nobody(one):
    holder, frozen = one.hold(), one.queue()
    keeper = one.ticket(frozen.id)["keeper"]
    one.until(lambda: one.jobs()[frozen.id]["state"] == "waiting", "the queue to settle")
    one.signal(keeper, signal.SIGSTOP)
    holder.finish()
    overtaker = one.hold()
    one.signal(keeper, signal.SIGCONT)
    overtaker.finish()
    frozen.started()


def test_a_waiter_whose_keeper_is_killed_keeps_its_id_and_place(one):
    holder, first, second = one.hold(), one.queue(), one.queue()
    number = first.id
    one.kill_keeper(number)
    holder.finish()
    assert first.started().id == number
    assert not second.has_output


def test_on_a_terminal_the_wait_is_one_live_line_that_ctrl_c_ends(one):
    one.hold()
    terminal = Terminal(one, "gpurun", "-w", *HOLD, columns=70)
    terminal.expect("waited 0s")
    screen = terminal.expect("waited 2s")
    assert screen.count("in line") == 1
    assert re.search(r"1st in line, waited 2s; \w+ on GPU 0$", screen)
    terminal.type("\x03")
    assert terminal.process.wait(30) == -signal.SIGINT
    assert "Traceback" not in terminal.text
    assert one.record(2)["cause"] == "left"


def test_elsewhere_the_wait_is_plain_text_and_quiet_is_silent(one):
    holder, loud = one.hold(), one.queue()
    quiet = one.spawn("gpurun", "-q", "-w", "true")
    one.until_state(3, "waiting")
    holder.finish()
    loud.started().finish()
    assert quiet.wait(30) == 0
    assert quiet.said == ""
    assert [line.isprintable() for line in loud.said.split("\n")] == [True] * 3


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_launches_in_a_row_on_one_gpu_are_never_refused(one, count):
    one.shell(f"for _ in $(seq {count}); do gpurun true || exit; done")
    one.record(count)
